"""A bundle in, a C library out. `c/` holds the part of that library which is written by hand."""
