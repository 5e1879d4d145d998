"""Jinja's sandbox, with a budget of time and text. A template is a program, and may not end or may write gigabytes."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jinja2
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

SECONDS = 1.0
CHARACTERS = 2**20
"""What any rendering may use. A long conversation gets more, in proportion, up to the next two."""
MOST_SECONDS = 10.0
MOST_CHARACTERS = 2**24

_SECONDS_A_CHARACTER = 1e-5
_CHARACTERS_A_CHARACTER = 8
_REWRITINGS = 4
"""What a macro or a block writes is written again by its caller, and counted each time."""
_INTEGER_BITS = 2**14
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice"}


class OverBudget(Exception):
    """Says what a template did."""


class _Budget:
    """That of one rendering. Its time is the thread's on a processor, so a busy machine does not use it up."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._started = time.thread_time()
        self._next_check = time.monotonic() + SECONDS
        self._kept = 0

    @functools.cached_property
    def _input_size(self) -> int:
        return len(repr(self._variables))

    def check_time(self) -> None:
        if time.monotonic() > self._next_check:
            seconds = min(SECONDS + _SECONDS_A_CHARACTER * self._input_size, MOST_SECONDS)
            if (left := seconds - (time.thread_time() - self._started)) < 0:
                raise OverBudget(f"runs past its limit of {seconds:.1f} seconds")
            self._next_check = time.monotonic() + left

    def check_size(self, size: int) -> None:
        if size > CHARACTERS:
            most = min(CHARACTERS + _CHARACTERS_A_CHARACTER * self._input_size, MOST_CHARACTERS)
            if size > most:
                raise OverBudget(f"writes past its limit of {most:,} characters")

    def keep(self, size: int) -> None:
        self._kept += size
        self.check_size(self._kept // _REWRITINGS)


_budget: ContextVar[_Budget] = ContextVar("budget")


# Filters that take the context are never run by Jinja's compiler, which has no budget.
@jinja2.pass_context
def _looped(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.check_time()
        yield item


@jinja2.pass_context
def _made(context: Context, value: Any) -> Any:
    budget = _budget.get()
    budget.check_time()
    if isinstance(value, str | list | tuple):
        budget.check_size(len(value))
    return value


@jinja2.pass_context
def _kept(context: Context, value: Any) -> Any:
    _budget.get().keep(len(str(value)))
    return value


class _Metering(NodeTransformer):
    """Passes through one of the three filters above whatever is looped over, computed, or written or collected."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("_looped", node.iter)
            case nodes.Output():
                node.nodes = [_through("_kept", each) for each in node.nodes]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") if any(node.find_all(nodes.Name)):
                return _through("_kept", node)
            case nodes.Filter() if not _filters_a_block(node):
                return _through("_made", node)
            case nodes.Add() | nodes.Concat() | nodes.Mod():
                return _through("_made", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _filters_a_block(node: nodes.Node | None) -> bool:
    return node is None or (isinstance(node, nodes.Filter) and _filters_a_block(node.node))


def _check_result(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    """Refuse beforehand a filter or a string's method that would multiply its input in one call."""
    match name, list(arguments):
        case "replace", [str(old), str(new), *_] if isinstance(subject, str):
            _budget.get().check_size(subject.count(old) * len(new))
        case "indent", [int(width), *_]:
            _budget.get().check_size((str(subject).count("\n") + 1) * width)
        case _, [int(width), *_] if name in _PADDING:
            _budget.get().check_size(width)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]
        self.filters |= {"_looped": _looped, "_made": _made, "_kept": _kept}
        for name in ("replace", "indent", *_PADDING & self.filters.keys()):
            self.filters[name] = self._checked_filter(name, self.filters[name])

    def load(self, source: str) -> Callable[[Mapping[str, Any]], str]:
        """Return a function that renders a template with some variables, or raises `OverBudget`."""
        template = self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

        def render(variables: Mapping[str, Any]) -> str:
            token = _budget.set(budget := _Budget(variables))
            try:
                budget.check_size(len(text := template.render(variables)))
                return text
            finally:
                _budget.reset(token)

        return render

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(subject := getattr(function, "__self__", None), str):
            _check_result(function.__name__, subject, args)
        return _made(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length() if operator == "*" else math.log2(abs(left) or 1) * right
            if bits > _INTEGER_BITS:
                raise OverBudget(f"makes a number past its limit of {_INTEGER_BITS:,} bits")
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(count, int):
                _budget.get().check_size(len(str(repeated)) * count)
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @jinja2.pass_context
        def checked(context: Context, subject: Any, *args: Any, **kwargs: Any) -> Any:
            _check_result(name, subject, (*args, *kwargs.values()))
            # `replace` is one that Jinja hands its evaluation context.
            first = (context.eval_ctx,) if name == "replace" else ()
            return function(*first, subject, *args, **kwargs)

        return checked
