"""What a checkpoint's settings say of its quantization. A variant that is not read is refused from them alone."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from precast.compiler import formats
from precast.compiler.checkpoints.base import plain_name
from precast.compiler.checkpoints.quantized import mlx
from precast.compiler.checkpoints.quantized.matrices import integer_format
from precast.compiler.checkpoints.repository import Repository, optional_json, refusal
from precast.models.config import ConfigFields, is_whole
from precast.runtime.bundle.manifest import TensorFormat

FP8 = formats.F16
"""It is decoded, and treated as floats are."""
LINEAR = "Linear"
"""As a pattern, every matrix of the blocks but a router."""

Rule = tuple[Sequence[str], TensorFormat | None]
"""Patterns of modules' names, and the format that those modules have, or None if they are not quantized."""

_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_FLOAT_MODES = {"mxfp4": formats.MXFP4, "nvfp4": formats.NVFP4, "mxfp8": FP8}
_MODELOPT = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"), FP8),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), formats.NVFP4),
}
_COMPRESSED = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)


@dataclass(frozen=True)
class Scheme:
    name: str
    method: str
    rules: Sequence[Rule]
    """For sizes without the weights. The first that matches counts. In a compile, the tensors themselves decide."""
    narrows_activations: bool = False
    block: tuple[int, int] = (0, 0)
    """The rows and columns that share a scale, where they are declared."""
    symmetric: bool = False
    zero_offset: int = 0
    """GPTQ's first format stores each zero point less one."""
    modes: dict[str, tuple[str, int]] = field(default_factory=dict)
    """MLX's mode and bits by module, with the general ones under the empty name."""

    @property
    def has_codes(self) -> bool:
        return any(format not in (None, FP8) for _, format in self.rules)

    def mlx_mode(self, module: str) -> tuple[str, int]:
        return self.modes.get(module) or self.modes.get("", ("affine", 4))

    def format_of(self, module: str, is_linear: bool) -> TensorFormat | None:
        for patterns, format in self.rules:
            if any(is_linear if pattern == LINEAR else _matches(pattern, module) for pattern in patterns):
                return format
        return None


def _matches(pattern: str, module: str) -> bool:
    """Tools write a name, some of its parts, a glob, or a regular expression after `re:`."""
    if pattern.startswith("re:"):
        places = (module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1))
        try:
            return any(re.match(pattern.removeprefix("re:"), place) for place in places)
        except re.error:
            return False
    parts = f".{plain_name(pattern)}."
    return fnmatchcase(f".{module}.", f"*{parts}*") if "*" in parts else parts in f".{module}."


class _Settings(ConfigFields):
    def __init__(self, values: Any, repository: Repository, method: str) -> None:
        super().__init__(values if isinstance(values, dict) else {})
        self._repository, self.method = repository, method

    def section(self, name: str) -> "_Settings":
        return _Settings(super().section(name).values, self._repository, self.method)

    def patterns(self, *names: str) -> list[str]:
        lists = (self.values.get(name) for name in names)
        return [str(pattern) for listed in lists if isinstance(listed, list) for pattern in listed]

    def one_of(self, name: str, choices: Sequence[Any], default: Any = None) -> Any:
        value = self.values[name] if name in self else default
        same = (choice for choice in choices if choice == value or str(choice).lower() == str(value).lower())
        if (choice := next(same, None)) is None:
            raise self.refuse(name, f"one of {', '.join(map(str, choices))}")
        return choice

    def group(self, name: str = "group_size") -> int:
        """The columns that share an integer scale, or 0 for all."""
        size: Any = self.values.get(name) or -1
        if not is_whole(size) or (size != -1 and (size < 0 or size % formats.GROUP)):
            raise self.refuse(name, f"a multiple of {formats.GROUP}")
        return max(int(size), 0)

    def block(self, name: str) -> tuple[int, int]:
        sizes = self.indices(name) or [0, 0]
        if len(sizes) != 2:
            raise self.refuse(name, "a number of rows and of columns")
        return sizes[0], sizes[1]

    def without_any(self, *names: str) -> None:
        for name in (name for name in names if self.values.get(name)):
            raise self.refuse(name, "a model without it")

    def refuse(self, name: str, needed: str) -> Exception:
        found = repr(self.values[name])[:80] if name in self else "missing"
        return refusal(
            self._repository,
            f"is quantized with {self.method} in a way that is not read: its {name} is {found}, and precast needs "
            f"{needed}. Choose another quantization, or the original model.",
        )


def _fp8(settings: _Settings) -> Scheme:
    rules = [(settings.patterns("modules_to_not_convert", "ignored_layers"), None), ([LINEAR], FP8)]
    settings.one_of("expert_dtype", ["fp8"], "fp8")
    return Scheme("FP8", "fp8", rules, narrows_activations=True, block=settings.block("weight_block_size"))


def _mxfp4(settings: _Settings) -> Scheme:
    return Scheme("MXFP4", "mxfp4", [(settings.patterns("modules_to_not_convert"), None), (["experts"], formats.MXFP4)])


def _awq(settings: _Settings) -> Scheme:
    settings.one_of(settings.first_of("w_bit", "bits"), [4], 4)
    settings.one_of(settings.first_of("version", "format"), ["gemm"], "gemm")
    settings.one_of("zero_point", [True], True)
    if str(settings.values.get("backend")).lower() == "llm-awq":
        raise settings.refuse("backend", "AutoAWQ's layout")
    rules = [(settings.patterns("modules_to_not_convert"), None), ([LINEAR], formats.Q4_1)]
    return Scheme("AWQ", "awq", rules, block=(0, settings.group(settings.first_of("q_group_size", "group_size"))))


def _gptq(settings: _Settings) -> Scheme:
    settings.without_any("is_marlin_format", "adapter", "rotation")
    settings.one_of("pack_dtype", ["int32"], "int32")
    version = settings.one_of(settings.first_of("checkpoint_format", "format"), ["gptq", "gptq_v2"], "gptq")
    # GPTQModel's `dynamic` gives some modules other settings, or after `-:` none.
    dynamic, bits = settings.section("dynamic"), (2, 3, 4, 8)
    others = {pattern: dynamic.section(pattern) for pattern in dynamic.values if not pattern.startswith("-:")}
    symmetric = settings.flag("sym", True) and all(other.flag("sym", True) for other in others.values())
    general = settings.one_of("bits", bits)
    rules: list[Rule] = [([f"re:{pattern[2:]}" for pattern in dynamic.values if pattern not in others], None)]
    for pattern, other in others.items():
        other.group()
        rules.append(
            ([f"re:{pattern.removeprefix('+:')}"], integer_format(other.one_of("bits", bits, general), symmetric))
        )
    rules.append(([LINEAR, *["lm_head"] * settings.flag("lm_head", False)], integer_format(general, symmetric)))
    return Scheme(
        "GPTQ", "gptq", rules, block=(0, settings.group()), symmetric=symmetric, zero_offset=version == "gptq"
    )


def _compressed_tensors(settings: _Settings) -> Scheme:
    settings.without_any("transform_config")
    settings.section("sparsity_config").one_of("format", ["dense"], "dense")
    groups, block = settings.section("config_groups"), (0, 0)
    rules: list[Rule] = [(settings.patterns("ignore"), None)]
    narrows = "kv_cache_scheme" in settings
    for group in map(groups.section, groups.values):
        narrows |= "input_activations" in group or "output_activations" in group
        if weights := group.section("weights"):
            (group if "format" in group else settings).one_of("format", _COMPRESSED)
            rules.append((group.patterns("targets"), _compressed_format(weights)))
            block = max(block, weights.block("block_structure"))
    # A group that names its modules comes before one for every matrix.
    rules.sort(key=lambda rule: LINEAR in rule[0])
    return Scheme("compressed-tensors", "compressed-tensors", rules, narrows, block)


def _compressed_format(weights: _Settings) -> TensorFormat:
    weights.one_of("strategy", ["tensor", "channel", "group", "block", "tensor_group"], "tensor")
    if weights.one_of("type", ["int", "float"], "int") == "int":
        weights.group()
        return integer_format(weights.one_of("num_bits", range(2, 9), 8), weights.flag("symmetric", True))
    weights.one_of("symmetric", [True], True)
    if weights.one_of("num_bits", [4, 8], 8) == 8:
        return FP8
    return formats.NVFP4 if weights.one_of("group_size", [16, 32]) == 16 else formats.MXFP4


def _modelopt(settings: _Settings) -> Scheme:
    settings = settings.section("quantization") or settings
    rules: list[Rule] = [(settings.patterns("ignore", "exclude_modules"), None)]
    algorithm = settings.one_of("quant_algo", [*_MODELOPT, "MIXED_PRECISION"])
    layers = settings.section("quantized_layers")
    parts = {name: layers.section(name) for name in layers.values} if algorithm not in _MODELOPT else {LINEAR: settings}
    names: dict[TensorFormat, list[str]] = {}
    for name, part in parts.items():
        names.setdefault(format := _MODELOPT[part.one_of("quant_algo", list(_MODELOPT))], []).append(name)
        if format == formats.NVFP4:
            part.one_of("group_size", [16], 16)
    rules += [(patterns, format) for format, patterns in names.items()]
    return Scheme("NVFP4" if formats.NVFP4 in names else "FP8", "modelopt", rules, narrows_activations=True)


def _mlx(settings: _Settings) -> Scheme:
    modes, rules = {}, []
    own = {name: settings.section(name) for name, value in settings.values.items() if isinstance(value, dict)}
    for module, part in (own | {"": settings}).items():
        part.without_any("global_scale")
        mode = part.one_of("mode", ["affine", *_FLOAT_MODES], "affine")
        if mode == "affine":
            part.group()
        modes[module] = mode, (8 if mode == "mxfp8" else part.one_of("bits", [2, 3, 4, 5, 6, 8], 4))
        format = _FLOAT_MODES.get(mode) or integer_format(modes[module][1], symmetric=False)
        rules.append(
            ([module.partition(".switch_mlp")[0] + ".experts" if ".switch_mlp" in module else module or "*"], format)
        )
    skipped = [name for name, value in settings.values.items() if value is False]
    return Scheme("MLX", "mlx", [(skipped, None), *rules], modes=modes)


_METHODS: dict[str, Callable[[_Settings], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mlx": _mlx,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def read_scheme(repository: Repository, config: dict[str, Any]) -> Scheme | None:
    method, values = _find_settings(repository, config)
    if method is None:
        return None
    if method not in _METHODS:
        raise refusal(
            repository,
            f"is quantized with {method:.40}, which is not read. Choose the original model, a GGUF file, "
            f"or one of these: {', '.join(_METHODS)}.",
        )
    if method == "mlx" and not mlx.FAMILIES.fullmatch(config["model_type"]):
        problem = f"is a {config['model_type']} for MLX, which rearranges that family in a way that is not read."
        raise refusal(repository, f"{problem} Choose another quantization, or the original model.")
    return _METHODS[method](_Settings(values, repository, method))


def _find_settings(repository: Repository, config: dict[str, Any]) -> tuple[str | None, Any]:
    inner = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    if isinstance(own := config.get("quantization"), dict) and "bits" in own:
        return "mlx", own
    holders = (holder.get(name) for holder in (config, inner) for name in ("quantization_config", "compression_config"))
    if values := next(filter(None, holders), own):
        named = values if isinstance(values, dict) else {}
        guess = "bitsandbytes" if "load_in_4bit" in named or "load_in_8bit" in named else "an unnamed method"
        method = str(named.get("quant_method") or ("modelopt" if "quant_algo" in named else guess)).lower()
        return method.removesuffix("_mixed").removesuffix("_fp4"), values
    for file, method in _SIDE_FILES.items():
        if values := optional_json(repository, file):
            return str(values.get("quant_method") or method).lower(), values
    return None, None
