"""Loading a compiled library and calling it, on a CPU or a GPU."""
