"""The memory fit."""

from precast.runtime.settings import fit

__all__ = ["fit"]
