"""From Markdown to a tree of elements. There is no HTML in it, so no text can become markup in a page."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

Node = str | list[Any]
"""A text, or an element as JsonML has it: a tag, its attributes, and then its children."""
Highlight = Callable[[str, str], list[Node]]
"""Takes code and the name of its language."""

_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"linkify": True})
        # Or README.md would be taken for a site in Moldova.
        self.linkify.set({"fuzzy_link": False})  # type: ignore[union-attr]

    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))


_PARSER = _Parser()


def parse(text: str) -> list[SyntaxTreeNode]:
    return SyntaxTreeNode(_PARSER.parse(text)).children


def elements(nodes: Iterable[SyntaxTreeNode], highlight: Highlight) -> Iterator[Node]:
    for node in nodes:
        match node.type:
            case "text" | "text_special":
                yield from [node.content] if node.content else []
            case "softbreak" | "hardbreak":
                yield ["br", {}]
            case "code_inline":
                yield ["code", {}, node.content]
            case "fence" | "code_block":
                language = next(iter(node.info.split()), "")
                yield ["pre", {"language": language}, *highlight(node.content.removesuffix("\n"), language)]
            case "image" | "link" if not (node.attrs.get("src") or node.attrs.get("href")):
                # The parser has no address to validate in `[text]()`.
                yield from elements(node.children, highlight)
            case "image":
                # A link, since loading it would tell its host whatever the model put in the address.
                label = "".join(each.content for each in node.walk(include_self=False) if each.type == "text")
                yield ["a", {"href": node.attrs["src"], "class": "image"}, label or node.attrs["src"]]
            case _ if node.type == "inline" or node.hidden:
                yield from elements(node.children, highlight)
            case _:
                attributes = {name: value for name, value in node.attrs.items() if name in ("href", "title", "start")}
                if "style" in node.attrs:
                    attributes["class"] = str(node.attrs["style"]).removeprefix("text-align:")
                yield [node.tag, attributes, *elements(node.children, highlight)]
