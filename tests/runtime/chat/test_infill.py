import pytest

from precast.runtime.chat.infill import Infiller, SourceFile
from precast.runtime.errors import RequestError
from precast.runtime.model import Model
from support.checkpoints import SPECIAL_TOKENS
from support.vocabularies import byte_level, sentencepiece

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
DEEPSEEK = [f"<\uff5cfim▁{word}\uff5c>" for word in ("begin", "hole", "end")]
FILES = [SourceFile("a.py", "x" * 50), SourceFile("b.py", "y\n")]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("names", [QWEN, DEEPSEEK, ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]])
def test_prompt_is_the_model_cards_and_code_stays_text(make, names):
    tokenizer = make(plain=names)
    infiller = Infiller(tokenizer, "coder")
    assert infiller.encode("the a(", ")") == tokenizer.encode("{}the a({}){}".format(*names))
    code = "".join(tokenizer.added.values())
    markup = [token for token in infiller.encode(code, code) if token in tokenizer.added]
    assert markup == infiller.encode("", "")


def test_other_files_come_first_and_the_earliest_give_way():
    tokenizer = byte_level(plain=[*QWEN, "<|repo_name|>", "<|file_sep|>"])
    infiller = Infiller(tokenizer, "coder")
    own = "<|file_sep|>b.py\ny\n<|file_sep|>current\n<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    whole = tokenizer.encode(f"<|repo_name|>project\n<|file_sep|>a.py\n{'x' * 50}{own}")
    assert infiller.encode_among(FILES, "a", "b", len(whole)) == (whole, 2)
    assert infiller.encode_among(FILES, "a", "b", len(whole) - 1) == (
        tokenizer.encode(f"<|repo_name|>project\n{own}"),
        1,
    )
    assert infiller.encode_among(FILES, "a", "b", 0) == (infiller.encode("a", "b"), 0)


def test_python_takes_a_suffix(tiny_bundle, monkeypatch):
    with Model(tiny_bundle()) as model, pytest.raises(RequestError, match="tiny has no fill-in-the-middle"):
        model.generate("a", suffix="b")
    # Its three special tokens stand in for a code model's.
    monkeypatch.setattr("precast.runtime.chat.infill._SPELLINGS", [SPECIAL_TOKENS])
    with Model(tiny_bundle()) as model:
        ids = model.encode("a", suffix="b")
        assert ids == [0, 3 + ord("a"), 1, 3 + ord("b"), 2]
        options = {"max_tokens": 4, "seed": 1}
        assert model.generate("a", suffix="b", **options).tokens == model.generate(ids, **options).tokens
        assert model.generate("a", suffix="b", logit_bias={1: 100}, **options).finish_reason == "stop"
        with pytest.raises(TypeError, match="suffix"):
            model.chat([{"role": "user", "content": "a"}], suffix="b")
        with pytest.raises(RequestError, match="suffix"):
            model.generate([1, 2], suffix="b")
