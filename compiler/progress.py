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
    def bar(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts bytes done. A log gets one line, and only a terminal gets the bar."""
        self.say(description)
        if not (self.shown and sys.stderr.isatty()):
            yield lambda done: None
            return

        from rich import console, progress

        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as display:
            task = display.add_task(description, total=total)
            yield lambda done: display.advance(task, done)


SILENT = Progress(shown=False)
