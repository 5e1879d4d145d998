"""How each byte-level BPE cuts text into words. A GGUF file holds only a name for this, which llama.cpp gave it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """Whether a word that is itself a token is taken without merging."""
    adds_bos: bool = False
    composes: bool = False
    """Whether text is first put in Unicode's NFC. Only newer files say so themselves."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _either_case(upper: str, lower: str, ending: str) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _cased_words(digits: str, ending: str = "") -> str:
    return rf"{_either_case(_UPPER, _LOWER, ending)}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_MARKED_WORDS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_KIMI = "|".join(
    (
        r"\p{Han}+",
        _either_case(rf"[{_UPPER}&&\P{{Han}}]", rf"[{_LOWER}&&\P{{Han}}]", f"{_CONTRACTION}?"),
        rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    )
)
_SEED_CODER = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The original spells out the cased letters of a Unicode in which Georgian had no case.
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u10c7-\u10ff]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES,
)

_FAMILIES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling roberta-bpe": Pretokenizer((GPT2,)),
    "mpt olmo modern-bert": Pretokenizer((GPT2,), composes=True),
    "smollm starcoder refact codeshell exaone minerva-7b": Pretokenizer((_DIGIT, GPT2)),
    "command-r": Pretokenizer((_DIGIT, GPT2), composes=True),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Pretokenizer((_words(_THREE_DIGITS),), True, adds_bos=True),
    "dbrx smaug-bpe": Pretokenizer((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Pretokenizer((_words(_DIGIT),), composes=True),
    "stablelm2 megrez bailingmoe bailingmoe2": Pretokenizer((_words(_DIGIT),)),
    "qwen35": Pretokenizer((_MARKED_WORDS,), composes=True),
    "seed-coder": Pretokenizer((_SEED_CODER,)),
    "tekken pixtral": Pretokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": Pretokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "glm4": Pretokenizer((_words(_THREE_DIGITS),), whole_words=True),
    "kimi-k2": Pretokenizer((_KIMI,), whole_words=True),
    "deepseek-llm": Pretokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 joyai-llm": Pretokenizer(_DEEPSEEK_V3),
}

PRETOKENIZERS = {name: pretokenizer for names, pretokenizer in _FAMILIES.items() for name in names.split()}
