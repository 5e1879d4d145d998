"""A bundle's format: reading, checking and writing it."""
