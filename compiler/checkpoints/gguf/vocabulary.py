"""A file's tokenizer, rebuilt as the tokenizer.json that it was converted from."""

import base64
import json
import re
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType

from precast.compiler.checkpoints.gguf.metadata import REMEDY, Metadata
from precast.compiler.checkpoints.gguf.pretokenizers import GPT2, PRETOKENIZERS

Json = dict[str, Any]

SPACE = "\u2581"
LONGEST_PIECE = 256

# The format's own spelling of "separator".
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The converter keeps only one of a model's stop tokens. `</s>` is not here: to Gemma, it is an HTML tag.
_ENDS_OF_TURN = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>"),
    *("<|role_end|>", "<end_of_turn>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_FILLER = re.compile(r"\[PAD\d+\]")
_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._keys = keys = metadata.section("tokenizer.ggml")
        self._kind = keys.text("model")
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._sentencepiece}
        builders |= {"bert": self._wordpiece, "t5": self._unigram}
        self._architecture = metadata.text("general.architecture", "")
        if self._kind not in builders:
            keys.refuse_file(
                f"has a tokenizer of the kind {self._kind[:80]!r}, which is not supported: precast reads byte-level "
                "BPE ('gpt2'), SentencePiece ('llama', 't5') and WordPiece ('bert'). Use the model's safetensors."
            )
        self._read_tokens()
        self._is_phi3 = self._kind == "llama" and self._architecture == "phi3"
        self.special_tokens = {
            f"{name}_token": self._tokens[id] for name, role in _ROLES.items() if (id := self._id(role)) is not None
        }
        # In Harmony, `<|end|>` closes only one message of a turn.
        harmony = "<|return|>" in self._ids and "<|call|>" in self._ids
        named = (self._ids.get(name) for name in _ENDS_OF_TURN if not (harmony and name == "<|end|>"))
        stops = [*map(self._id, ("eos", "eot", "eom")), *(id for id in named if id is not None and self._is_added(id))]
        self.stop_tokens = tuple(dict.fromkeys(id for id in stops if id is not None))

        document = {"version": "1.0", "truncation": None, "padding": None} | builders[self._kind]()
        self.tokenizer_json = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
        try:
            tokenizers.Tokenizer.from_str(self.tokenizer_json).compile()
        except Exception as error:  # The library raises nothing narrower.
            keys.refuse_file(f"has a tokenizer that cannot be rebuilt ({str(error)[:200]}). {REMEDY}")

    def __len__(self) -> int:
        return len(self._tokens)

    def _read_tokens(self) -> None:
        tokens = self._keys.texts("tokens")
        self._listed = len(tokens)
        types = self._keys.array("token_type", len(tokens), TokenType.NORMAL)
        types = [
            TokenType.UNUSED if kind != TokenType.CONTROL and _FILLER.fullmatch(token) else kind
            for token, kind in zip(tokens, types, strict=True)
        ]
        # Fillers stand for the embedding's spare rows. With no token, those are never sampled.
        while types and types[-1] == TokenType.UNUSED:
            types.pop()
        if self._kind == "bert":
            # The converter marks the pieces that start a word, where WordPiece marks the others.
            tokens = [
                token if kind == TokenType.CONTROL else token[1:] if token.startswith(SPACE) else f"##{token}"
                for token, kind in zip(tokens, types, strict=False)
            ]
        self._ids: dict[str, int] = {}
        for id, token in enumerate(tokens[: len(types)]):
            while not token or token in self._ids:
                token, types[id] = f"[PAD{id}]{token}", TokenType.UNUSED
            self._ids[token] = id
        self._tokens, self._types = list(self._ids), types

    def _byte_level(self) -> Json:
        name = self._keys.text("pre", "default")
        if name == "default":
            self._keys.refuse_file(f"is too old to name its pre-tokenizer, so its token ids would be a guess. {REMEDY}")
        if name not in PRETOKENIZERS:
            self._keys.refuse_file(
                f"has the pre-tokenizer {name[:80]!r}, which precast does not know, so its token ids would be wrong. "
                "Use the safetensors model that it was made from."
            )
        pretokenizer = PRETOKENIZERS[name]
        patterns = list(pretokenizer.patterns)
        # The byte-level step has GPT-2's pattern built in.
        built_in = patterns[-1] == GPT2 and bool(patterns.pop())
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": built_in}
        splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
        return {
            "added_tokens": self._added_tokens(),
            "normalizer": {"type": "NFC"} if self._keys.flag("normalizer.nfc", pretokenizer.composes) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "post_processor": self._post_processor(pretokenizer.adds_bos),
            "decoder": byte_level,
            "model": self._model(self._listed_merges(), ignore_merges=pretokenizer.whole_words),
        }

    def _sentencepiece(self) -> Json:
        keys = self._keys
        merges = self._derived_merges() if self._kind == "llama" else self._listed_merges()
        prefixed = keys.flag("add_space_prefix", self._kind == "llama")
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        metaspace = None
        if "metaspace.prepend_scheme" in keys:
            scheme = keys.text("metaspace.prepend_scheme") if prefixed else "never"
            metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
            prefixed = scheme != "never"
        elif prefixed:
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *([{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if prefixed else []),
        ]
        unknown = self.special_tokens.get("unk_token")
        return {
            "added_tokens": self._added_tokens(),
            "normalizer": None if metaspace else {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": metaspace,
            "post_processor": self._post_processor(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": self._model(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True),
        }

    def _wordpiece(self) -> Json:
        lowercase = self._keys.flag("normalizer.lowercase", True)
        cases = {"lowercase": lowercase, "strip_accents": self._keys.flag("normalizer.strip_accents", lowercase)}
        pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": self._ids}
        return {
            "added_tokens": self._added_tokens(),
            "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, **cases},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": self._encoder_marks(),
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {"type": "WordPiece", "unk_token": self.special_tokens.get("unk_token", "[UNK]"), **pieces},
        }

    def _unigram(self) -> Json:
        keys, normalizers, splits = self._keys, [], []
        if isinstance(table := keys.values.get("precompiled_charsmap"), np.ndarray):
            normalizers.append(
                {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table.tobytes()).decode()}
            )
        if keys.flag("remove_extra_whitespaces", False):
            splits.append({"type": "WhitespaceSplit"})
        scheme = "always" if keys.flag("add_space_prefix", True) else "never"
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
        pieces = list(zip(self._tokens, keys.array("scores", self._listed), strict=False))
        return {
            "added_tokens": self._added_tokens(),
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, metaspace]},
            "post_processor": self._encoder_marks(),
            "decoder": metaspace,
            "model": {"type": "Unigram", "unk_id": self._id("unknown"), "vocab": pieces, "byte_fallback": False},
        }

    def _encoder_marks(self) -> Json:
        """BERT parts two texts with one separator and types the second. RoBERTa and its kin write two separators."""
        first = next((id for role in ("cls", "bos") if (id := self._id(role)) is not None), self._ids.get("[CLS]"))
        last = next((id for role in ("seperator", "eos") if (id := self._id(role)) is not None), None)
        if first is None or last is None:
            self._keys.refuse_file(f"does not name the tokens that open and close a text. {REMEDY}")
        marks = {"cls": [self._tokens[first], first], "sep": [self._tokens[last], last]}
        if self._kind == "bert" or self._architecture != "bert":
            return {"type": "BertProcessing", **marks}
        return {"type": "RobertaProcessing", **marks, "trim_offsets": False, "add_prefix_space": False}

    def _model(self, merges: list[tuple[str, str]], **options: object) -> Json:
        usual = {"dropout": None, "unk_token": None, "continuing_subword_prefix": None, "end_of_word_suffix": None}
        flags = {"fuse_unk": False, "byte_fallback": False, "ignore_merges": False}
        return {"type": "BPE", **usual, **flags, **options, "vocab": self._ids, "merges": merges}

    def _listed_merges(self) -> list[tuple[str, str]]:
        merges = []
        for merge in self._keys.texts("merges"):
            left, _, right = merge.partition(" ")
            if not (left in self._ids and right in self._ids and left + right in self._ids):
                self._keys.refuse_file(f"has the merge {merge[:80]!r}, which is not of its tokens. {REMEDY}")
            merges.append((left, right))
        return merges

    def _derived_merges(self) -> list[tuple[str, str]]:
        """SentencePiece lists no merges: it joins the two neighbours that make the piece of the best score."""
        scores = self._keys.array("scores", self._listed, 0.0)
        normal = [id for id, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        if len({scores[id] for id in normal}) == 1:
            # Converted without its tokenizer.model. Ids follow the scores, except that runs of spaces merge last.
            scores = [-id if token.strip(SPACE) else -len(scores) for id, token in enumerate(self._tokens)]
        ranked = []
        for id in normal:
            piece = self._tokens[id]
            cuts = range(1, len(piece)) if len(piece) <= LONGEST_PIECE else ()
            pairs = [
                (piece[:cut], piece[cut:]) for cut in cuts if piece[:cut] in self._ids and piece[cut:] in self._ids
            ]
            # Among equal scores the leftmost pair goes first, which in a run of spaces is the one that has grown.
            ranked += [(-scores[id], -len(left), -len(right), left, right) for left, right in pairs]
            if not pairs and _MARKER.fullmatch(piece) and not _BYTE.fullmatch(piece):
                # No merge leads to it, so it was an added token, such as [INST], whose type the converter lost.
                self._types[id] = TokenType.USER_DEFINED
        return [(left, right) for *_, left, right in sorted(ranked)]

    def _added_tokens(self) -> list[Json]:
        return [
            {
                "id": id,
                "content": token,
                "single_word": False,
                "lstrip": False,
                # The format has no place for this flag, with which Phi-3's markers swallow the newline after them.
                "rstrip": self._is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
                "normalized": False,
                "special": self._types[id] != TokenType.USER_DEFINED or id in self.stop_tokens,
            }
            for id, token in enumerate(self._tokens)
            if self._is_added(id) or id in self.stop_tokens
        ]

    def _post_processor(self, adds_bos: bool) -> Json | None:
        if self._architecture in ("bert", "modern-bert"):
            return self._encoder_marks()

        def added(role: str, default: bool) -> list[str]:
            token = self.special_tokens.get(f"{role}_token")
            return [token] if token and self._keys.flag(f"add_{role}_token", default) else []

        def template(sequence: str) -> list[Json]:
            first, last = (
                [{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after)
            )
            return [*first, {"Sequence": {"id": sequence, "type_id": 0}}, *last]

        before, after = added("bos", adds_bos), added("eos", False)
        if not before and not after:
            return None
        tokens = {token: {"id": token, "ids": [self._ids[token]], "tokens": [token]} for token in before + after}
        pair = template("A") + template("B")
        return {"type": "TemplateProcessing", "single": template("A"), "pair": pair, "special_tokens": tokens}

    def _id(self, role: str) -> int | None:
        """Converters have written -1, as it is or unsigned, for a token that a model lacks."""
        id = self._keys.values.get(f"{role}_token_id", _SENTENCEPIECE_IDS.get(role) if self._kind == "llama" else None)
        return id if type(id) is int and 0 <= id < len(self._tokens) else None

    def _is_added(self, id: int) -> bool:
        return self._types[id] in _ADDED
