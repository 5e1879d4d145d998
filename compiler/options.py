"""The choices that shape a bundle, checked before any work is done."""

import os
from pathlib import Path
from typing import Literal, get_args

from precast.runtime.bundle.manifest import KVType, Quantization
from precast.runtime.errors import CompileError

DEFAULT_QUANT: dict[str, Quantization] = {"decoder": "q8", "text_encoder": "none"}
"""By component. An encoder's vectors are stored beside those of other runtimes, which 8 bits would stray from."""
DEFAULT_KV_DTYPE: KVType = "f16"

Calibration = Path | Literal["built-in", "none"]


def require_choices(quant: str | None, kv_dtype: str | None) -> None:
    for name, value, choices in (("quant", quant, get_args(Quantization)), ("kv_dtype", kv_dtype, get_args(KVType))):
        if value not in (None, *choices):
            raise CompileError(f"{name} is {value!r}. Choose one of {', '.join(choices)}.")


def require_split(target: str, gpu_layers: int | None) -> None:
    if not target.startswith(("cuda", "metal")):
        raise CompileError("--gpu-layers and --cpu-experts split a model between GPU and CPU. Add --target cuda.")
    if gpu_layers is not None and not (type(gpu_layers) is int and gpu_layers >= 0):
        raise CompileError(f"--gpu-layers must be a whole number of at least 0, not {gpu_layers!r}.")


def choose_calibration(quant: Quantization | None, calibration: str | os.PathLike[str] | None) -> Calibration:
    if calibration is None:
        return "built-in" if quant == "q4" else "none"
    if calibration == "none":
        return "none"
    if quant != "q4":
        raise CompileError("Only q4 weights are calibrated. Add --quant q4, or leave out --calibration.")
    if not Path(calibration).is_file():
        raise CompileError(f"There is no file named '{calibration}'. Give --calibration a text file, or 'none'.")
    return Path(calibration)
