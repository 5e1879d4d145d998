"""Tools that a provider runs or defines itself, such as web search. Clients offer them unasked, so they pass."""

import re
from collections.abc import Iterable

from precast.server.errors import logger

_MOST_LOGGED = 8


def log_left_out(kinds: Iterable[str]) -> None:
    names = sorted({kind if re.fullmatch(r"\w{1,64}", kind, re.ASCII) else "..." for kind in kinds})
    if names:
        logger.info(
            "Built-in tools are left out, and the model is not told of them: %s", ", ".join(names[:_MOST_LOGGED])
        )
