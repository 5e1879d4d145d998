"""Quantize small matrices with each format's own package, and record its tensors beside what it decodes them to.

    python build_scripts/record_quantized.py

It needs torch, transformers, autoawq, auto-gptq, compressed-tensors, nvidia-modelopt and mlx, all on the CPU.
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

OUTPUT = Path(__file__).parent.parent / "tests" / "fixtures" / "quantized"
ROWS, COLUMNS = 32, 128


def skip_init(*packages):
    """Leave out these packages' own `__init__`, which needs an older transformers than their layers do."""
    for name in packages:
        sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))


def ranges(weight, groups, bits, symmetric):
    """Return scales and zero points [rows, groups], given the group of each column."""
    parts = torch.stack([weight[:, groups == group] for group in range(groups.max() + 1)], 1)
    low, high = (-parts.abs().amax(2), parts.abs().amax(2)) if symmetric else (parts.amin(2), parts.amax(2))
    scales = ((high - low) / (2**bits - 3)).half().float()
    return scales, torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (1 - low / scales).round()


def as_linear(weight):
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = weight
    return linear


def awq(weight):
    skip_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    scales, zeros = ranges(weight, torch.arange(COLUMNS) // 64, 4, symmetric=False)
    layer = WQLinear_GEMM.from_linear(as_linear(weight), 4, 64, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    return config, layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64).T


def gptq(weight, bits, group, symmetric, act_order=False):
    skip_init("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    layer = QuantLinear(bits, group, COLUMNS, ROWS, False)
    groups = layer.g_idx[torch.randperm(COLUMNS)] if act_order else layer.g_idx
    layer.pack(as_linear(weight), *ranges(weight, groups, bits, symmetric), groups)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    return config, layer.state_dict() | {"scales": layer.scales.half()}, layer(torch.eye(COLUMNS)).T


def compressed(weight, format, preset, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    whole = (ROWS, COLUMNS) if arguments.strategy == "tensor" else (1, arguments.group_size or COLUMNS)
    height, width = arguments.block_structure or whole
    blocks = weight.reshape(ROWS // height, height, -1, width)
    state = {"weight": weight}
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(format)
    saved = compressor.compress(state, scheme)
    groups = {"group_0": json.loads(scheme.model_dump_json()) | {"format": format}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]}
    return config, saved, compressor.decompress(saved, scheme)["weight"]


def fp8_blocks(weight):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, 32)))
    saved = Fp8Quantize(quantizer).convert({"m.weight": [weight]})
    saved = {name.removeprefix("m."): tensor for name, tensor in saved.items()}
    decoded = Fp8Dequantize(quantizer)._dequantize_one(saved["weight"], saved["weight_scale_inv"], torch.float32)
    return {"quant_method": "fp8", "weight_block_size": [16, 32]}, saved, decoded


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, factor = NVFP4QTensor.quantize(weight, 16)
    decoded = codes.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
    saved = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, saved | {"input_scale": torch.ones(())}, decoded


def modelopt_fp8(weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    codes, scale = FP8QTensor.quantize(weight)
    saved = {"weight": codes._quantized_data, "weight_scale": scale}
    return {"quant_algo": "FP8"}, saved, codes.dequantize(torch.float32, scale=scale)


def gpt_oss(weight):
    """Two experts. transformers quantizes only on a GPU, and any bytes are valid codes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (2, ROWS // 2, COLUMNS // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    return {"quant_method": "mxfp4"}, {"weight_blocks": blocks, "weight_scales": scales}, decoded


def mlx(weight, bits, group, mode="affine"):
    import mlx.core as mx
    import numpy as np

    config = {"group_size": group, "bits": bits, "mode": mode}
    parts = mx.quantize(mx.array(weight.half().numpy()), **config)
    exact = [part.astype(mx.float32) if part.dtype == mx.float16 else part for part in parts]
    *parts, decoded = (
        torch.from_numpy(np.array(each)) for each in (*parts, mx.dequantize(*exact, **config, dtype=mx.float32))
    )
    return config, dict(zip(("weight", "scales", "biases"), parts, strict=False)), decoded


CASES = {
    "awq": (awq,),
    "gptq-4": (gptq, 4, 64, True),
    "gptq-4-act-order": (gptq, 4, 32, False, True),
    "gptq-8-act-order": (gptq, 8, 64, True, True),
    "gptq-8-channel": (gptq, 8, -1, False),
    "gptq-3": (gptq, 3, 32, False),
    "gptq-2": (gptq, 2, 32, True),
    "compressed-4": (lambda weight: compressed(weight, "pack-quantized", "W4A16", group_size=64),),
    "compressed-4-zero-points": (lambda weight: compressed(weight, "pack-quantized", "W4A16_ASYM", group_size=32),),
    "compressed-5": (compressed, "pack-quantized", "W5A16"),
    "compressed-8-packed": (compressed, "pack-quantized", "W8A16"),
    "compressed-8": (compressed, "int-quantized", "W8A8"),
    "compressed-8-zero-points": (lambda weight: compressed(weight, "int-quantized", "W8A8", symmetric=False),),
    "compressed-fp8-tensor": (compressed, "float-quantized", "FP8"),
    "compressed-fp8-channel": (compressed, "float-quantized", "FP8_DYNAMIC"),
    "compressed-fp8-block": (
        lambda weight: compressed(weight, "float-quantized", "FP8_BLOCK", block_structure=[8, 64]),
    ),
    "compressed-mxfp8": (compressed, "mxfp8-quantized", "MXFP8A16"),
    "compressed-mxfp4": (compressed, "mxfp4-pack-quantized", "MXFP4A16"),
    "compressed-nvfp4": (compressed, "nvfp4-pack-quantized", "NVFP4A16"),
    "fp8-block": (fp8_blocks,),
    "modelopt-fp8": (modelopt_fp8,),
    "modelopt-nvfp4": (modelopt_nvfp4,),
    "gpt-oss-mxfp4": (gpt_oss,),
    **{f"mlx-{bits}": (mlx, bits, 64) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx-mxfp4": (mlx, 4, 32, "mxfp4"),
    "mlx-nvfp4": (mlx, 4, 16, "nvfp4"),
    "mlx-mxfp8": (mlx, 8, 32, "mxfp8"),
}


def main():
    OUTPUT.mkdir(exist_ok=True)
    for name, (quantize, *arguments) in CASES.items():
        torch.manual_seed(0)
        weight = torch.randn(ROWS, COLUMNS) * torch.rand(ROWS, 1).add(0.2) * torch.rand(COLUMNS).add(0.5) / 10
        with torch.no_grad():
            config, saved, decoded = quantize(weight, *arguments)
        # Every third row, which still meets each place in a word.
        tensors = {**saved, "decoded": decoded.reshape(ROWS, COLUMNS)[::3].float()}
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, OUTPUT / f"{name}.safetensors", {"config": json.dumps(config)})
        print(name, {key: (str(tensor.dtype), list(tensor.shape)) for key, tensor in saved.items()})


if __name__ == "__main__":
    main()
