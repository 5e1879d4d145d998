"""Rounding weights to codes and scales, and packing those into the layouts of `compiler/formats.py`."""
