"""All that an export knows of text, as the `pc_tables` of `c/tables.h`."""

import numpy as np
from numpy.typing import NDArray

from precast.compiler.export.text.characters import characters, ranges
from precast.compiler.export.text.tables import Array, Field, Tables
from precast.compiler.export.text.tokenizer import compile_tokenizer
from precast.compiler.export.text.turns import REASONING, Turns
from precast.runtime.bundle.manifest import Text
from precast.runtime.chat.prompts import Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer

_SPECIAL, _LSTRIP, _RSTRIP, _SINGLE_WORD, _CONTROL, _FRAMING, _FORGED, _STOP, _CHAT_STOP = (
    1 << bit for bit in range(9)
)
_SHOWN_IN_TEXT, _SHOWN_IN_REASONING, _SPELLING = 1 << 9, 1 << 10, 1 << 11


def compile_text(tokenizer_json: str, chat_template: str | None, text: Text, *, lowercase: bool = False) -> bytes:
    """Return the tables that `c/text.h` takes, or raise a `CompileError` that names what they cannot reproduce."""
    tables, tokenizer = Tables(), Tokenizer(tokenizer_json)
    encoder = compile_tokenizer(tables, tokenizer, lowercase)
    size = max(tokenizer.size, max(text.stop_tokens, default=0) + 1)
    flags = np.zeros(size, np.uint32)
    for token, added in tokenizer.compiled.added_tokens.items():
        flags[token] = _LSTRIP * added.lstrip | _RSTRIP * added.rstrip | _SINGLE_WORD * added.single_word
    flags[list(tokenizer.special)] |= _SPECIAL
    flags[list(text.stop_tokens)] |= _STOP
    chat: Field = ()
    if chat_template is not None:
        prompter = Prompter(ChatTemplate(chat_template, text.special_tokens), tokenizer)
        chat = _template(
            tables, prompter, Turns(prompter, chat_template), _flag_chat_tokens(prompter, tokenizer, flags)
        )
    pieces = tokenizer.vocabulary() + [b""] * (size - tokenizer.size)
    tokens = tables.array(np.column_stack([np.array(list(map(tables.text, pieces))), flags]))
    # A token may also break off the character before it.
    longest = max(len(piece) * (1 if piece.isascii() else 3) for piece in pieces) + 3
    return tables.finish((tokens, longest, encoder, chat))


def _flag_chat_tokens(prompter: Prompter, tokenizer: Tokenizer, flags: NDArray[np.uint32]) -> list[list[int]]:
    """Set the flags that a template gives tokens, and return the spellings that those refer to."""
    encoder, dialect = prompter.encoder, prompter.dialect
    flags[list(encoder.control.values())] |= _CONTROL
    flags[[encoder.control[name] for name in encoder.framing]] |= _FRAMING
    flags[list(prompter.stop_tokens)] |= _CHAT_STOP
    flags[list(tokenizer.special_tokens([*dialect.layout.text_openings, dialect.layout.text_closing]))] |= (
        _SHOWN_IN_TEXT
    )
    if reasoning := dialect.reasoning:
        flags[list(tokenizer.special_tokens([reasoning.opening, reasoning.closing]))] |= _SHOWN_IN_REASONING
    forged = sorted(encoder.parts.forged)
    flags[forged] |= _FORGED + _SPELLING * np.arange(len(forged), dtype=np.uint32)
    return list(map(encoder.parts.by_character, forged))


def _template(tables: Tables, prompter: Prompter, turns: Turns, spellings: list[list[int]]) -> Field:
    dialect, forms = prompter.dialect, turns.forms()
    opening, closing = (dialect.reasoning.opening, dialect.reasoning.closing) if dialect.reasoning else ("", "")
    stored = {
        form: Array() if form is None else tables.array([(*part[:-1], tables.text(part.text)) for part in form])
        for form in dict.fromkeys(forms)
    }
    return (
        tables.array([stored[form] for form in forms]),
        tables.array([(*rule[:-1], tables.text(rule.literal)) for rule in turns.rules]),
        turns.joins_unanswered,
        any(part.kind == REASONING for form in stored for part in form or ()),
        tables.lexicon({name.encode(): token for name, token in prompter.encoder.control.items()}),
        tables.array(list(map(tables.array, spellings))),
        ranges(tables, np.array(list(map(str.isspace, characters())))),
        tables.text(opening),
        tables.text(closing),
        dialect.reasoning_after(closing) is None,
        tables.array(list(map(tables.text, dialect.layout.text_openings))),
        tables.text(dialect.layout.text_closing),
    )
