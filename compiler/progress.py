"""What a compile says about itself, on stderr."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    shown: bool

    def say(self, message: str) -> None:
        if self.shown:
            print(message, file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        """Say that part of a source is not followed. A program that shows no progress gets that in its log."""
        if self.shown:
            self.say(message)
        else:
            logging.getLogger("precast").warning(message)

    @contextmanager
    def bar(self, description: str, total: int, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts what is done. A log gets one line, and only a terminal gets the bar."""
        self.say(description)
        if not (self.shown and sys.stderr.isatty()):
            yield lambda done: None
            return

        from rich import console, progress

        done = progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn()
        columns = progress.BarColumn(), done, progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as display:
            task = display.add_task(description, total=total)
            yield lambda count: display.advance(task, count)


SILENT = Progress(shown=False)
