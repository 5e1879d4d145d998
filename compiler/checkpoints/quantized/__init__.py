"""Safetensors that are quantized already: what a config declares, how each tool lays a matrix out, and its codes."""
