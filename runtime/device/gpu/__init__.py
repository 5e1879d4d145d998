"""Running a bundle on a CUDA or Metal device."""
