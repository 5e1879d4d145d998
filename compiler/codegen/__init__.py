"""From a lowered module to a shared library."""
