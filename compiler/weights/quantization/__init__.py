"""Weight formats: their layout, their encoders, and a NumPy decoder that tests use as the oracle."""
