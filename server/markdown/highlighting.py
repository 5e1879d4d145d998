"""Highlights code."""

from functools import cache, lru_cache
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

from precast.server.markdown.tree import Node

_STYLES = {
    Token.Comment.Preproc: "keyword",
    Token.Comment: "comment",
    Token.Keyword.Constant: "number",
    Token.Keyword.Type: "type",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.String: "string",
    Token.Number: "number",
    Token.Name.Attribute: "function",
    Token.Name.Builtin: "type",
    Token.Name.Class: "type",
    Token.Name.Decorator: "function",
    Token.Name.Function: "function",
    Token.Name.Tag: "function",
    Token.Generic.Deleted: "deleted",
    Token.Generic.Heading: "function",
    Token.Generic.Inserted: "string",
    Token.Generic.Prompt: "comment",
    Token.Generic.Subheading: "function",
}
"""The page's class for each kind of token. The first that covers a token counts."""


def highlighted(code: str, language: str) -> list[Node]:
    """Return pieces that spell exactly `code`."""
    if (lexer := _lexer(language)) is None:
        return [code]
    runs: list[tuple[str | None, list[str]]] = []
    # Unlike `get_tokens`, this strips and expands nothing. Many rules match only up to a newline.
    for _, kind, text in lexer.get_tokens_unprocessed(code + "\n"):
        style = _style(kind)
        if runs and runs[-1][0] == style:
            runs[-1][1].append(text)
        elif text:
            runs.append((style, [text]))
    pieces = [(style, "".join(texts)) for style, texts in runs]
    if "".join(text for _, text in pieces) != code + "\n":
        return [code]
    pieces[-1] = (pieces[-1][0], pieces[-1][1][:-1])
    return [["span", {"class": style}, text] if style else text for style, text in pieces if text]


# For a name that it does not know, Pygments reads every installed package's metadata.
@lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        return None


@cache
def _style(kind: Any) -> str | None:
    return next((style for parent, style in _STYLES.items() if kind in parent), None)
