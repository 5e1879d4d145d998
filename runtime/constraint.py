"""Moved to `request.py`."""

from precast.runtime.request import Constraint, Reasoning

__all__ = ["Constraint", "Reasoning"]
