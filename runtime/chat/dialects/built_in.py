"""The formats that are written by hand, because no template shows all of them."""

from precast.runtime.chat.dialects.dialect import KEY, NAME, CallFormat, Layout, Pairs, Wrapping
from precast.runtime.request import Reasoning


def _marked(opening: str, separator: str, closing: str, pairs: Pairs | None = None) -> CallFormat:
    return CallFormat(
        openings=(opening,), after_text=(opening,), separators=(separator,), closings=(closing,), pairs=pairs
    )


_OBJECT = f'{{"name": "{NAME}", "arguments": '
_KEYWORD = Wrapping(f"{KEY}=", "")

GENERIC = _marked(f"<tool_call>\n{_OBJECT}", f"}}\n</tool_call>\n<tool_call>\n{_OBJECT}", "}\n</tool_call>")
"""Hermes's format, which is taught in the prompt to a model that has no other."""

UNWRITTEN = {
    "<tool_call>": GENERIC,
    "<|tool_call|>": _marked(f"<|tool_call|>[{_OBJECT}", f"}}, {_OBJECT}", "}]"),
    "<|tool_call_start|>": _marked(
        f"<|tool_call_start|>[{NAME}(",
        f"), {NAME}(",
        ")]<|tool_call_end|>",
        Pairs(string=_KEYWORD, other=_KEYWORD, separator=", ", notation="python"),
    ),
}
"""By their marker, the formats of SmolLM3, Granite 3 and LFM2, whose templates declare tools but never write a call."""

OPTIONAL_TAG = "<|python_tag|>"
"""Llama 3 may put this token before a call that has no marker."""

# gpt-oss names a call's recipient after the channel, but its template writes it before.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_HEADERS = tuple(
    f"{route}{kind}<|message|>"
    for channel in ("commentary", "analysis")
    for route in (f"<|channel|>{channel} to=functions.{NAME}", f" to=functions.{NAME}<|channel|>{channel}")
    for kind in (" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json", "")
)
_LATER_HEADERS = tuple(_NEXT_MESSAGE + header for header in _HEADERS)
HARMONY_REASONING = Reasoning(opening="<|channel|>analysis<|message|>", closing=_NEXT_MESSAGE)
HARMONY = Layout(
    calls=CallFormat(openings=_HEADERS, after_text=_LATER_HEADERS, separators=_LATER_HEADERS, closings=("<|call|>",)),
    text_openings=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    text_closing=_NEXT_MESSAGE,
    endings=("<|return|>",),
)
