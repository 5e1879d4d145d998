"""Every family on every target, of which CI runs the few that cover each op."""

import pytest

from support.families import CASES


def cases_on(target):
    return [
        pytest.param(name, marks=() if target in case.in_ci else pytest.mark.matrix) for name, case in CASES.items()
    ]
