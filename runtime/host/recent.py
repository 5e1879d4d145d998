"""Keeping what was used last, within some memory."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """A least-recently-used cache with a limit in bytes. It may be shared between threads."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._lock = most_bytes, threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size: int) -> None:
        """The newest entry stays, however large it is."""
        with self._lock:
            self._entries[key] = value, size
            held = sum(size for _, size in self._entries.values())
            while held > self._most_bytes and len(self._entries) > 1:
                held -= self._entries.popitem(last=False)[1][1]
