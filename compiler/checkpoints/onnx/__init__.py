"""ONNX text encoders: through TVM's front end, onto our kernels, into a bundle."""
