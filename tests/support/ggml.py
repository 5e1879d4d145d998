"""Random blocks of GGML's types."""

import gguf
import numpy as np

HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
HALVES |= {"Q6_K": (208,), "TQ2_0": (64,), "MXFP4": (), "NVFP4": ()}
"""Where a block has its f16 values, if not only at its start."""


def random_blocks(name, rows, columns):
    """Return rows of random blocks, and the `gguf` package's values. The first row's codes and levels are all ones."""
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    width, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (rows, columns // width, size), np.uint8)
    blocks[0] = 0xFF
    for start in HALVES.get(name, (0,)):
        blocks[..., start : start + 2] = generator.normal(0, 0.01, (*blocks.shape[:2], 1)).astype("f2").view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = generator.integers(118, 126, blocks.shape[:2])
    if name == "NVFP4":
        blocks[..., :4] = generator.integers(0, 48, (*blocks.shape[:2], 4))
    return blocks.reshape(rows, -1), gguf.dequantize(blocks.reshape(rows, -1), kind)
