"""Every family on every target and in the determinism test, of which CI runs a few that differ most."""

import pytest

from support.families import CASES
from support.seeing import MODELS

SEEING = [
    pytest.param(name, marks=() if name in ("smolvlm", "qwen3-vl", "gemma4-two-way") else pytest.mark.matrix)
    for name in MODELS
]
"""The models with a vision tower."""


def cases_on(target):
    return [
        pytest.param(name, marks=() if target in case.in_ci else pytest.mark.matrix) for name, case in CASES.items()
    ]


def sparing(values, *spared):
    """Parameters of which CI leaves out some that others nearly repeat."""
    return [pytest.param(each, marks=pytest.mark.matrix if each in spared else ()) for each in values]
