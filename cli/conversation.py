"""A chat in the terminal. Answers go to standard output, and everything else to standard error."""

import contextlib
import re
import sys
import time
from pathlib import Path
from typing import Any

import click

from precast.runtime.errors import ContextLengthError, GenerationError, RequestError
from precast.runtime.model import Model
from precast.runtime.options import Options
from precast.runtime.results import Completion, Stream

_ROOM_FOR_ANSWER = 1024
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FENCE = '"""'
_HELP = f"""\
/clear   Forget the conversation.
/image   Show a file with the next message, as in /image photo.jpg.
/exit    Leave. So does Ctrl-D.
{_FENCE}      Begin or end a message of several lines.
Ctrl-C   Stop an answer."""


class Conversation:
    """With `raw`, each message is continued on its own, and there is no history."""

    def __init__(self, model: Model, options: Options, *, system: str | None, raw: bool, verbose: bool) -> None:
        self._model = model
        self._options = options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._raw = raw
        self._verbose = verbose
        self._history: list[dict[str, Any]] = []
        self.images: list[Path] = []
        """To be shown with the next message."""

    def clear(self) -> None:
        self._history, self.images = [], []

    def add_image(self, name: str) -> None:
        # A terminal quotes a file that is dropped on it, or escapes its spaces.
        path = Path(name.strip("'\"").replace("\\ ", " ")).expanduser()
        if self._raw:
            raise RequestError("An image needs the chat template.")
        self._model.encode([{"role": "user", "content": [{"type": "image", "image": path}]}])
        self.images.append(path)

    def answer(self, text: str) -> None:
        """Print the answer to a message. What was said before an interruption stays in the history."""
        if self._raw:
            self._show(self._model.stream(text, **self._options))
            return
        parts, self.images = [{"type": "image", "image": path} for path in self.images], []
        message = {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
        kept = self._fitting_history(message)
        # A message that cannot fit by itself is refused here, before any turn is dropped for it.
        stream = self._model.stream_chat([*self._system, *kept, message], **self._options)
        if dropped := (len(self._history) - len(kept)) // 2:
            turns = f"{dropped} oldest turns" if dropped > 1 else "oldest turn"
            _note(f"The context of {self._model.context} tokens is full: dropped the {turns}.")
        self._history = kept
        try:
            self._show(stream)
        finally:
            if (reply := stream.completion).text:
                turn = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning}
                self._history += [message, turn]

    def _fitting_history(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        context = self._model.context
        room = min(self._options.get("max_tokens") or _ROOM_FOR_ANSWER, context // 4)
        kept = self._history
        while kept:
            # Images are refused as soon as they alone fill the context.
            with contextlib.suppress(ContextLengthError):
                if len(self._model.encode([*self._system, *kept, message])) <= context - max(1, room):
                    break
            kept = kept[2:]
        return kept

    def _show(self, stream: Stream) -> None:
        started, first, piece = time.perf_counter(), None, ""
        on_terminal = sys.stdout.isatty()
        try:
            with stream:
                for piece in stream:
                    first = first or time.perf_counter()
                    # A model's text must not move the cursor or retitle the window.
                    sys.stdout.write(_CONTROLS.sub(_spell_out, piece) if on_terminal else piece)
                    sys.stdout.flush()
        finally:
            if not piece.endswith("\n"):
                print(flush=True)
        ended, completion = time.perf_counter(), stream.completion
        if completion.finish_reason == "length" and len(completion.tokens) != self._options.get("max_tokens"):
            _note(f"The answer was cut off at the end of the context, {self._model.context} tokens.")
        if self._verbose:
            _note(_timings(completion, (first or ended) - started, ended - (first or ended)))


def repl(conversation: Conversation) -> None:
    """Answer each line of standard input until it ends."""
    interactive = sys.stdin.isatty()
    if interactive:
        _enable_line_editing()
        _note("Type a message, or /help.")
    while True:
        try:
            text = _read_message(interactive)
            match text.strip():
                case "":
                    pass
                case "/exit" | "/quit" | "/bye":
                    return
                case "/clear":
                    conversation.clear()
                    _note("Forgot the conversation.")
                case command if command.startswith("/image "):
                    conversation.add_image(command.removeprefix("/image ").strip())
                case command if re.fullmatch(r"/([a-z]+|\?)", command):
                    _note(_HELP)
                case _:
                    conversation.answer(text)
        except EOFError:
            click.echo(err=True, nl=interactive)
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            click.echo(err=True)
        except (RequestError, GenerationError) as error:
            if not interactive:
                raise
            click.echo(f"Error: {error}", err=True)


def _read_message(interactive: bool) -> str:
    click.echo(err=True, nl=interactive)
    line = _read_line("> " if interactive else "")
    if not line.startswith(_FENCE):
        return line
    text = line.removeprefix(_FENCE)
    with contextlib.suppress(EOFError):
        while not text.endswith(_FENCE):
            text += "\n" + _read_line(". " if interactive else "")
    return text.removesuffix(_FENCE).strip("\n")


def _read_line(prompt: str) -> str:
    if not sys.stdout.isatty():
        click.echo(prompt, err=True, nl=False)
        prompt = ""
    try:
        return input(prompt).removeprefix("\ufeff").removesuffix("\r")
    except UnicodeDecodeError:
        raise RequestError(f"The input is not {sys.stdin.encoding} text.") from None


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            # Pasted lines then make one message.
            readline.parse_and_bind("set enable-bracketed-paste on")


def _spell_out(match: re.Match[str]) -> str:
    return "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}"


def _timings(completion: Completion, waiting: float, streaming: float) -> str:
    count = len(completion.tokens)
    speed = f" at {(count - 1) / streaming:.1f} a second" if count > 1 and streaming else ""
    return (
        f"Read {completion.prompt_tokens} tokens ({completion.cached_tokens} cached) in {waiting:.2f} s. "
        f"Wrote {count}{speed}. Seed {completion.seed}."
    )


def _note(text: str) -> None:
    click.secho(text, err=True, dim=True)
