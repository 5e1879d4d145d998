"""Between text and tokens, whole or as a stream."""

import codecs
import json
import pickle
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import tokenizers

from precast.runtime.errors import BundleError, RequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LARGE_TEXT_BYTES = 2**20
"""A compiled tokenizer never frees its scratch memory, which can be 45 times a text. A larger one gets a copy."""
_SLICE = 2**16


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2 spells a printable byte as itself, and the others, in order, from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}


BYTE_LEVEL = _byte_level_alphabet()


def _decoder_steps(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        yield decoder
        return
    for step in decoder["decoders"]:
        yield from _decoder_steps(step)


class _Spelling:
    """How a vocabulary writes bytes, as told by the `decoder` of its tokenizer.json."""

    def __init__(self, steps: Iterable[dict[str, Any]]) -> None:
        self.strips_space = False
        self._byte_level = False
        self._byte_fallback = False
        self._replacements: list[tuple[str, str]] = []
        self._subword_prefix: str | None = None
        for step in steps:
            match step:
                case {"type": "ByteLevel"}:
                    self._byte_level = True
                case {"type": "ByteFallback"}:
                    self._byte_fallback = True
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    self._replacements.append((old, new))
                case {"type": "Metaspace", "replacement": old}:
                    self._replacements.append((old, " "))
                    self.strips_space = step.get("prepend_scheme") != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
                    self.strips_space = start == 1
                case {"type": "WordPiece", "prefix": prefix}:
                    self._subword_prefix, self.strips_space = prefix, True
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise BundleError(f"The tokenizer's decoder step {json.dumps(step)} is not supported.")

    def read(self, piece: str, added: bool) -> bytes:
        if self._byte_level and not added and all(character in BYTE_LEVEL for character in piece):
            return bytes(BYTE_LEVEL[character] for character in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        if prefix := self._subword_prefix:
            piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
        return piece.encode()


class Tokenizer:
    """A model's tokenizer.json. It may be shared between threads, and releases the GIL while it encodes."""

    def __init__(self, tokenizer_json: str) -> None:
        try:
            editable = tokenizers.Tokenizer.from_str(tokenizer_json)
            editable.padding = editable.truncation = None
            self.compiled = editable.compile()
        except ValueError as error:
            raise BundleError(f"The model's tokenizer.json cannot be read: {error}") from None
        self.json = tokenizer_json
        decoder = editable.decoder
        self._spelling = _Spelling(_decoder_steps(json.loads(decoder.__getstate__())) if decoder else ())
        self._added = self.compiled.added_tokens
        self._bytes: dict[int, bytes] = {}

        self.size: int = max(self.compiled.get_vocab_size(), max(self._added, default=0) + 1)
        self.added: dict[int, str] = {token: added.content for token, added in self._added.items()}
        """The names of the tokens that are looked for in a text before the rest of it is divided."""
        self.special: frozenset[int] = frozenset(
            token for token, added in self._added.items() if added.special and not _BYTE_TOKEN.fullmatch(added.content)
        )
        """Tokens that are markup rather than text."""
        self.strips_space: bool = self._spelling.strips_space
        """Whether a space before a text's first word is the tokenizer's own, as in SentencePiece."""
        self.check_large: Callable[[str, int], None] | None = None
        """If set, it gets each large text with about its number of tokens, and may refuse it before memory is taken."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of a text. One that spells out its own BOS does not get a second."""
        ids = self._encode(self.compiled, text, add_special_tokens=add_special_tokens)
        if add_special_tokens and len(ids) > 1 and ids[0] == ids[1] and ids[0] in self.special:
            opens_every_text = self.compiled.encode("").ids[:1] == ids[:1]
            return ids[opens_every_text:]
        return ids

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Return the ids of two short texts as the tokenizer joins them, and each token's type."""
        encoding = self.compiled.encode((first, second))
        return encoding.ids, encoding.type_ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Return the text that some ids make on their own. Bytes that are not UTF-8 become U+FFFD."""
        detokenizer = Detokenizer(self, continues=False, shown=() if skip_special_tokens else self.special)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text, or a special token's name. An id with no token has no bytes."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def vocabulary(self) -> list[bytes]:
        """Return the bytes of every token, by id."""
        return [self._spell(token) for token in range(self.size)]

    def special_token(self, name: str) -> int | None:
        """Return the id of the special token of this name, if there is one."""
        token = self.compiled.token_to_id(name)
        return token if token in self.special else None

    def special_tokens(self, texts: Iterable[str]) -> set[int]:
        """Return the ids of the special tokens that some strings spell, whole or as a part."""
        joined = "\n".join(texts)
        return {token for token in self.special if self.added[token] in joined} if joined else set()

    def _encode(self, compiled: tokenizers.CompiledTokenizer, text: str, **options: Any) -> list[int]:
        try:
            if len(text) * (1 if text.isascii() else 3) > _LARGE_TEXT_BYTES:
                if self.check_large:
                    slices = (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))
                    # Less one for each cut, which may have divided a token.
                    self.check_large(text, sum(len(compiled.encode(each, **options)) - 1 for each in slices))
                compiled = pickle.loads(pickle.dumps(compiled))
            encoding = compiled.encode(text, **options)
        except TypeError:
            raise RequestError("The text is not valid Unicode. Save it as UTF-8.") from None
        # So that a copy is freed before the list is made.
        del compiled
        return encoding.ids

    def _spell(self, token: int) -> bytes:
        piece = self.compiled.id_to_token(token) or ""
        return piece.encode() if token in self.special else self._spelling.read(piece, token in self._added)


class PartsEncoder:
    """Encodes a text whose `control` tokens are given by id, and in which their names are ordinary text.

    Encoding each stretch by itself would lose what depends on its neighbours, such as SentencePiece's first space or
    the spaces that a token strips. So a copy of the tokenizer, made at first need, knows each token by a secret name.
    """

    def __init__(self, tokenizer: Tokenizer, control: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        secret = secrets.token_hex(12)
        self._names = {token: f"\x01{secret}{token}\x01" for token in control}
        self.forged = self._names.keys() - tokenizer.encode("\U0010fffd", add_special_tokens=False)
        """The tokens that no text may give. The one that stands for an unknown character is not among them."""
        self._lock = threading.Lock()
        self._copy: tuple[tokenizers.CompiledTokenizer, dict[int | None, int]] | None = None

    def encode(self, parts: Iterable[str | int]) -> list[int]:
        with self._lock:
            compiled, originals = self._copy = self._copy or self._make_copy()
        text = "".join(part if isinstance(part, str) else self._names[part] for part in parts)
        ids: list[int] = []
        for token in self._tokenizer._encode(compiled, text, add_special_tokens=False, encode_special_tokens=True):
            # A vocabulary may hold a control token as one of its ordinary pieces too, as Unigram's do.
            ids += self.by_character(token) if token in self.forged else [originals.get(token, token)]
        return ids

    def _make_copy(self) -> tuple[tokenizers.CompiledTokenizer, dict[int | None, int]]:
        editable = tokenizers.Tokenizer.from_str(self._tokenizer.json)
        editable.padding = editable.truncation = None
        added = {name: self._tokenizer._added[token] for token, name in self._names.items()}
        # The real names become special, which `encode_special_tokens` then passes over.
        editable.add_special_tokens([each.content for each in added.values() if not each.special])
        editable.add_tokens(
            [
                tokenizers.AddedToken(name, lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
                for name, each in added.items()
            ]
        )
        compiled = editable.compile()
        return compiled, {compiled.token_to_id(name): token for token, name in self._names.items()}

    def by_character(self, token: int) -> list[int]:
        """Spell a token's name with the pieces for its characters, or else for their bytes."""
        find, ids = self._tokenizer.compiled.token_to_id, []
        for character in self._tokenizer.added[token]:
            piece = find(character)
            whole = piece is not None and piece not in self.forged
            ids += [piece] if whole else [find(f"<0x{byte:02X}>") for byte in character.encode()]
        return [each for each in ids if each is not None]


class Detokenizer:
    """Turns tokens into text one at a time, holding back a character until its last byte has come.

    A text that `continues` a prompt keeps its leading space. Special tokens are left out unless `shown`.
    """

    def __init__(self, tokenizer: Tokenizer, *, continues: bool = True, shown: Collection[int] = ()) -> None:
        self._token_bytes: Callable[[int], bytes] = tokenizer.token_bytes
        self._special = tokenizer.special
        self._shown = shown
        self._strip_space = tokenizer.strips_space and not continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        if token in self._special and token not in self._shown:
            return ""
        data = self._token_bytes(token)
        if self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    @property
    def inside_character(self) -> bool:
        return bool(self._utf8.getstate()[0])


class Scanner:
    """Passes on a stream of text up to the first of some strings, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = tuple(string for string in strings if string)
        self._initials = {string[0] for string in self._strings}
        self.found: str | None = None
        self.held = ""
        """What has not been passed on. Once a string is found, the text after it."""

    def push(self, text: str) -> str:
        if self.found is not None:
            self.held += text
            return ""
        if not self.held and self._initials.isdisjoint(text):
            return text
        text = self.held + text
        # The string that ends first wins, so that the result does not depend on where the pieces were cut.
        if matches := [(at + len(string), at) for string in self._strings if (at := text.find(string)) >= 0]:
            end, start = min(matches)
            self.found, self.held = text[start:end], text[end:]
            return text[:start]
        start = next((at for at in range(len(text)) if self._may_start(text, at)), len(text))
        self.held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Return what was held back in vain."""
        if self.found is not None:
            return ""
        held, self.held = self.held, ""
        return held

    def _may_start(self, text: str, at: int) -> bool:
        return text[at] in self._initials and any(string.startswith(text[at:]) for string in self._strings)
