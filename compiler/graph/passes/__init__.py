"""Named steps from a traced model to kernels and planned memory. `pipeline.py` lists them in order."""
