"""The description of a dialect, the call formats that are known, and which of them a template teaches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from precast.runtime.chat.messages import Message, Text, Tool, ToolCall
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import RequestError
from precast.runtime.request import Reasoning


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """Tool calls, written `marker opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing`.

    A string that may be a special token stands alone. With no marker, calls can only begin an answer.
    """

    marker: str
    openings: tuple[str, ...]
    middle: str
    separator: tuple[str, ...]
    closing: tuple[str, ...]
    optional_tag: str = ""
    """A special token that may come before calls that have no marker."""
    one_per_message: bool = False
    """Whether the template refuses a message with several calls."""
    id_length: int | None = None
    """The number of letters and digits that the template demands of a call's id."""

    def heads(self, tools: Sequence[Tool]) -> list[str]:
        """Return every way to go from the marker to the first arguments."""
        return [opening + tool.name + self.middle for opening in self.openings for tool in tools]


HERMES = CallFormat(
    marker="<tool_call>",
    openings=('\n{"name": "',),
    middle='", "arguments": ',
    separator=("}\n", "</tool_call>", "\n", "<tool_call>", '\n{"name": "'),
    closing=("}\n", "</tool_call>"),
)
LLAMA = CallFormat(
    marker="",
    openings=('{"name": "', '{"type": "function", "name": "'),
    middle='", "parameters": ',
    separator=('}; {"name": "',),
    closing=("}",),
    optional_tag="<|python_tag|>",
    one_per_message=True,
)
MISTRAL_LIST = CallFormat(
    marker="[TOOL_CALLS]",
    openings=('[{"name": "', ' [{"name": "'),
    middle='", "arguments": ',
    separator=('}, {"name": "',),
    closing=("}]",),
    id_length=9,
)
MISTRAL_ARGS = CallFormat(
    marker="[TOOL_CALLS]", openings=("",), middle="[ARGS]", separator=("[TOOL_CALLS]",), closing=(), id_length=9
)

# How each format writes a call of `probe`, with whitespace removed.
_SIGNATURES = {
    '<tool_call>{"name":"probe","arguments":{"a":1}}</tool_call>': HERMES,
    '[TOOL_CALLS][{"name":"probe","arguments":{"a":1}': MISTRAL_LIST,
    "[TOOL_CALLS]probe[": MISTRAL_ARGS,
    '<|end_header_id|>{"name":"probe","parameters":{"a":1}}': LLAMA,
}
_REASONING_MARKERS = (
    Reasoning(opening="<think>", closing="</think>"),
    Reasoning(opening="[THINK]", closing="[/THINK]"),
    Reasoning(opening="<seed:think>", closing="</seed:think>"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """How one model writes reasoning and tool calls, and what its template can show it."""

    reasoning: Reasoning | None
    calls: CallFormat
    native_tools: bool
    """Whether the template itself declares tools and writes calls. If not, both go into the messages' text."""
    takes_system: bool

    def reasoning_after(self, prompt: str, budget: int | None = None) -> Reasoning | None:
        """Return how the answer to a prompt may reason, or None if it has no markers or the prompt has closed them."""
        end = prompt.rstrip()
        if self.reasoning is None or end.endswith(self.reasoning.closing):
            return None
        return replace(self.reasoning, opened=end.endswith(self.reasoning.opening), budget=budget)


def detect_dialect(template: ChatTemplate) -> Dialect:
    """Find a template's dialect by having it render probe conversations."""

    def probe(*messages: Message, tools: Sequence[Tool] = ()) -> str:
        try:
            return "".join(template.render(messages, tools=tools).split())
        except RequestError:
            return ""

    tool = Tool("probe", "Declared.", {"type": "object", "properties": {"a": {"type": "integer"}}})
    question = Message("user", (Text("?"),))
    call = Message("assistant", tool_calls=(ToolCall("123456789", "probe", {"a": 1}),))
    result = Message("tool", (Text("!"),), tool_call_id="123456789", extra={"name": "probe"})
    text, source = probe(question, call, result, tools=[tool]), template.source
    calls = next((form for signature, form in _SIGNATURES.items() if signature in text and "Declared." in text), None)
    return Dialect(
        reasoning=next((each for each in _REASONING_MARKERS if each.opening in source or each.closing in source), None),
        calls=calls or HERMES,
        native_tools=calls is not None,
        takes_system="Instructed." in probe(Message("system", (Text("Instructed."),)), question),
    )
