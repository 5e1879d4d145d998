"""The choices that shape a bundle, checked before any work is done."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Literal, get_args

from precast.runtime.bundle.manifest import KVType, Quantization
from precast.runtime.errors import CompileError

DEFAULT_QUANT: dict[str, Quantization] = {"decoder": "q8", "text_encoder": "none"}
"""By component. An encoder's vectors are stored beside those of other runtimes, which 8 bits would stray from."""
DEFAULT_KV_DTYPE: KVType = "f16"
GPU_TARGETS = ("cuda", "metal")

Calibration = Path | Literal["built-in", "none"]


def require_choices(quant: str | None, kv_dtype: str | None) -> None:
    for name, value, choices in (("quant", quant, get_args(Quantization)), ("kv_dtype", kv_dtype, get_args(KVType))):
        if value not in (None, *choices):
            raise CompileError(f"{name} is {value!r}. Choose one of {', '.join(choices)}.")


def require_split(target: str, gpu_layers: int | None) -> None:
    if not target.startswith(GPU_TARGETS):
        raise CompileError("--gpu-layers and --cpu-experts split a model between GPU and CPU. Add --target cuda.")
    if gpu_layers is not None and not (type(gpu_layers) is int and gpu_layers >= 0):
        raise CompileError(f"--gpu-layers must be a whole number of at least 0, not {gpu_layers!r}.")


def require_cache_type(kv_dtype: str | None, on_gpu: bool) -> None:
    if kv_dtype == "q12" and on_gpu:
        raise CompileError("Only a CPU has kernels for a q12 cache. Leave out --kv-dtype, or choose f16.")


def read_size(size: int | str | None) -> int | None:
    """Return the bytes of a `--max-size`."""
    if size is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())):
        raise CompileError(f"--max-size is {size!r}. Give a size such as 700MB, 4.5GB or 6GiB.")
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def choose_calibration(
    quant: Quantization | None, calibration: str | os.PathLike[str] | None, sized: bool = False
) -> Calibration:
    """`sized` is whether there is a `--max-size`."""
    if sized and quant:
        raise CompileError("--max-size chooses the format of each matrix. Leave out --quant.")
    if sized and calibration == "none":
        raise CompileError("--max-size measures the model on some text. Leave out --calibration none, or give a file.")
    if calibration is None:
        return "built-in" if quant == "q4" or sized else "none"
    if calibration == "none":
        return "none"
    if quant != "q4" and not sized:
        raise CompileError(
            "Only q4 weights are calibrated, and those of --max-size. Add --quant q4, or leave out --calibration."
        )
    if not Path(calibration).is_file():
        raise CompileError(f"There is no file named '{calibration}'. Give --calibration a text file, or 'none'.")
    return Path(calibration)
