"""Running one CPU kernel on every instruction set that this machine can run or imitate."""

from dataclasses import asdict, replace

import ml_dtypes
import numpy as np

from precast.compiler.codegen.jit import host_variant, load_kernels
from precast.compiler.kernels.cpu import instructions
from precast.compiler.kernels.cpu.primitives import bits_as, convert, shuffle
from precast.compiler.targets import TARGETS
from precast.runtime.host import processor

GUARD = 0xA5


class ImitatedVnni(instructions.Vnni):
    """The VNNI tiles, with `vpdpbusd` spelled out from its definition."""

    def vpdpbusd(self, total, unsigned, signed):
        products = convert(bits_as(unsigned, "uint8"), "int32") * convert(signed, "int32")
        for byte in range(4):
            total = total + shuffle([products], range(byte, 4 * self.lanes, 4))
        return total

    look_up = instructions.InstructionSet.look_up
    pair_products = instructions.InstructionSet.pair_products


def runnable_variants(vnni=instructions.AVX512_VNNI):
    """Of the two widths of VNNI, which share their code, only the one given."""
    host = host_variant()
    real = [
        variant
        for target in TARGETS.values()
        for variant in target.variants
        if target.is_host and processor.features().issuperset(variant.features)
        if variant.instructions == vnni or not isinstance(variant.instructions, instructions.Vnni)
    ]
    imitated = [replace(host, name="portable", instructions=instructions.PORTABLE)]
    if all(variant.instructions != vnni for variant in real):
        imitated.append(replace(host, name="imitated", instructions=ImitatedVnni(**asdict(vnni))))
    return real + imitated


class Kernel:
    """`generate(instructions)` built for several variants. A call checks that they all write the same bits."""

    def __init__(self, generate, tiled=False, vnni=instructions.AVX512_VNNI):
        variants = [
            variant for variant in runnable_variants(vnni) if tiled or variant.name not in ("portable", "imitated")
        ]
        self._calls = {
            variant.name: load_kernels({"main": generate(variant.instructions)}, variant, threads).kernel("main")
            for threads, variant in enumerate(variants, start=1)
        }

    def __call__(self, *inputs, outputs=(), updated=None):
        """`outputs` lists shapes and types. With none, the first input is updated in place and returned.

        `updated` is an input that the kernel writes beside its outputs.
        """
        results, original = {}, None if updated is None else updated.copy()
        for name, call in self._calls.items():
            if updated is not None:
                updated[:] = original
            buffers = [_guarded(shape, dtype) for shape, dtype in outputs]
            written = [array for array, _ in buffers] or [inputs[0].copy()]
            call(*inputs, *written) if outputs else call(written[0], *inputs[1:])
            assert all((guard == GUARD).all() for _, guard in buffers), f"{name} wrote past its output"
            results[name] = [_bits(array) for array in (*written, updated) if array is not None]
        first, *_ = results.values()
        for name, bits in results.items():
            assert bits == first, f"{name} differs"
        return written[0] if len(written) == 1 else written


def _bits(array):
    """Where two NaNs meet, the order of an instruction's operands decides which sign survives."""
    return (np.where(np.isnan(array), np.nan, array) if array.dtype == np.float32 else array).tobytes()


def _guarded(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.full(size + 256, GUARD, np.uint8)
    return raw[:size].view(dtype).reshape(shape), raw[size:]


def floats(*shape):
    return [(shape, np.float32)]


def decode_activations(rows, width):
    """Read quantized rows back as float64."""
    records = rows.reshape(len(rows), -1, 48)
    values = records[..., :32].view(np.int8) * records[..., 32:36].view(np.float32).astype(np.float64)
    return values.reshape(len(rows), -1)[:, :width]


def rotated(heads, angles):
    first, second = np.split(heads.astype(np.float64), 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * angles.astype(np.float64))
    return np.concatenate([turned.real, turned.imag], axis=-1)


def as_stored(heads, dtype, values=False):
    if dtype == "q12" and not values:
        return heads.astype(float)
    if dtype not in ("q8", "q12"):
        return heads.astype({"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}[dtype]).astype(float)
    groups = np.split(heads, range(32, heads.shape[-1], 32) if dtype == "q8" else [], axis=-1)
    largest = [np.abs(group).max(-1, keepdims=True) for group in groups]
    codes = [np.rint(group.astype(float) * (np.float32(127) / top)) for group, top in zip(groups, largest, strict=True)]
    return np.concatenate([code * top / 127 for code, top in zip(codes, largest, strict=True)], axis=-1)
