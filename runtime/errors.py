"""Failures that a user can act on. Each message names the cause and the remedy."""

from typing import Any


class PrecastError(Exception):
    """The base of every error that is reported as one message, with no traceback."""


class CompileError(PrecastError):
    """A source cannot be read or compiled."""


class BundleError(PrecastError):
    """A bundle is damaged, or cannot run on this machine."""


class SettingsError(PrecastError, ValueError):
    """The engine's settings do not fit each other, the model or the machine."""


class RequestError(PrecastError, ValueError):
    """A request cannot be served as it is. Only a grammar can prove so after its answer has begun."""

    index: int | None = None
    """Which prompt of a list is at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    """A prompt leaves no room in the context for an answer."""

    def __init__(self, prompt_tokens: int, context: int) -> None:
        super().__init__(
            f"The prompt has {prompt_tokens} tokens, but the context holds {context}, the answer included. "
            "Shorten the prompt, or raise --max-context if the model allows it."
        )
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle without the constructor, whose arguments are not the message."""
        return _restore, (type(self), self.args), self.__dict__


class InputLengthError(ContextLengthError):
    """An encoder's input is longer than its context."""

    def __init__(self, tokens: int, context: int, label: str, field: str = "input") -> None:
        super().__init__(tokens, context)
        remedy = "Split it into shorter texts, or set truncate."
        self.args, self.field = (f"{label} has {tokens} tokens, but the context holds {context}. {remedy}",), field


class GenerationError(PrecastError):
    """A request that was accepted has failed, or the engine has stopped."""


def _restore(kind: type[PrecastError], arguments: tuple[Any, ...]) -> PrecastError:
    return kind.__new__(kind, *arguments)
