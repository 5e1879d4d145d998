"""Save tiny random encoders with sentence-transformers, convert them with llama.cpp, and record their results.

Run this in the environment of make_gguf_fixtures.py, with sentence-transformers and protobuf added:

    build/reference/bin/python build_scripts/record_encoders.py LLAMA_CPP [NAME ...]

A name with a slash is a model on the hub, of which only the results are kept.
"""

import io
import json
import shutil
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
sys.path.insert(0, f"{sys.argv[1]}/gguf-py")

import conversion
import conversion.base
import gguf
import sentencepiece
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

ROOT = Path(__file__).resolve().parent.parent
SAVED = ROOT / "tests" / "fixtures" / "encoders"
PROSE = (ROOT / "runtime" / "engine" / "comparison.txt").read_text(encoding="utf-8")

QUERY = "Where does the river go?"
TEXTS = ["a", "The Café opens at 7:45, <pad> and  closes late.", PROSE[:150], PROSE[300:3600]]
"""The third is past every tiny window, and the last past every model's own length."""
PROMPT = "find this: "

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_hidden_layers": 2}
SIZES |= {"max_position_embeddings": 400, "initializer_range": 0.2}
MODERN = {"local_attention": 16, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2}
GEMMA = {"use_bidirectional_attention": True, "sliding_window": 16, "query_pre_attn_scalar": 16}
GEMMA |= {"num_hidden_layers": 6, "head_dim": 16, "num_key_value_heads": 1}
QWEN = {"head_dim": 24, "num_key_value_heads": 1, "tie_word_embeddings": True}
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

PAIR_TEMPLATE = """\
{% set said = dict(messages | groupby("role")) %}<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ said["system"][0].content if "system" in said else \
"Given a web search query, retrieve relevant passages that answer the query" }}
<Query>: {{ said["query"][0].content }}
<Document>: {{ said["document"][0].content }}<|im_end|>
<|im_start|>assistant
<think>

</think>

{{ "" }}"""


def wordpiece():
    special = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]"}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.train_from_iterator(
        [PROSE], trainers.WordPieceTrainer(vocab_size=200, special_tokens=[*special.values()])
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, special


def unigram(folder):
    written = io.BytesIO()
    options = {"vocab_size": 200, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PROSE.split("\n")), model_writer=written, **options)
    (folder / "sentencepiece.bpe.model").write_bytes(written.getvalue())
    trained = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    special = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    pieces = [(name, 0.0) for name in special.values()]
    pieces += [(trained.id_to_piece(at), trained.get_score(at)) for at in range(3, 200)]
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer, special


def byte_level(marks, special=None, words=()):
    special = special or {"bos": "<s>", "pad": "<pad>", "eos": "</s>"}
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": [*special.values()], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator([PROSE, PAIR_TEMPLATE, *words * 999], trainers.BpeTrainer(vocab_size=360, **options))
    tokenizer.post_processor = marks
    return tokenizer, special


def marked(single):
    return processors.TemplateProcessing(single, f"{single} $B </s>", [("<s>", 0), ("</s>", 2)])


def chatml():
    tokenizer, special = byte_level(None, {"bos": "<|im_start|>", "pad": "<pad>", "eos": "<|im_end|>"}, ("yes", "no"))
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer, special


def save(folder, architecture, tokenizer, template=None, **fields):
    """Write a model as transformers does, with weights that bfloat16 holds exactly."""
    tokenizer, special = tokenizer
    names = {f"{role}_token": name for role, name in special.items()}
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * architecture.startswith("Bert")]
    options = {"model_max_length": 300, "model_input_names": inputs, "chat_template": template}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names, **options)
    wrapped.save_pretrained(folder)
    ids = {f"{role}_token_id": getattr(wrapped, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**SIZES | ids | fields, vocab_size=len(wrapped)))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.bfloat16().save_pretrained(folder)
    return folder


def with_modules(kind, folder, *modules, **options):
    model = kind(modules=[Transformer(str(folder)), *modules], **options) if modules else kind(str(folder), **options)
    model.bfloat16().save(str(folder), create_model_card=False)


def embedder(folder, pooling, *modules):
    with_modules(SentenceTransformer, folder, Pooling(32, pooling), *modules, Normalize())


def all_modules(folder):
    modules = Pooling(32, MODES, include_prompt=False), Dense(192, 24), LayerNorm(24), Normalize()
    with_modules(SentenceTransformer, save(folder, "BertModel", wordpiece()), *modules, prompts={"query": PROMPT})


def pooled_reranker(folder):
    biases = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), True)
    save(folder, "ModernBertModel", byte_level(marked("<s> $A </s>")), **MODERN, **biases)
    last = Dense(32, 1, activation_function=None, module_output_name="scores")
    modules = Pooling(32, "cls"), Dense(32, 32, False, torch.nn.GELU()), LayerNorm(32), last
    with_modules(CrossEncoder, folder, *modules, activation_fn=torch.nn.Identity())


def embedding_gemma(folder):
    save(folder, "Gemma3TextModel", byte_level(marked("<s> $A </s>")), **GEMMA)
    embedder(folder, "mean", Dense(32, 64, False, None), Dense(64, 32, False, None))


ROBERTA = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
CHAT = "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>{% endfor %}"
WRITERS = {
    "bert": lambda at: embedder(save(at, "BertModel", wordpiece()), "cls"),
    "bert-modules": all_modules,
    "bert-masked": lambda at: save(at, "BertForMaskedLM", wordpiece()),
    "bert-reranker": lambda at: save(at, "BertForSequenceClassification", wordpiece(), num_labels=1),
    "roberta": lambda at: embedder(save(at, "RobertaModel", byte_level(ROBERTA), type_vocab_size=1), "mean"),
    "xlm-roberta-reranker": lambda at: save(at, "XLMRobertaForSequenceClassification", unigram(at), num_labels=1),
    "mpnet": lambda at: embedder(save(at, "MPNetModel", byte_level(ROBERTA)), "mean"),
    "modernbert-reranker": lambda at: save(
        at,
        "ModernBertForSequenceClassification",
        byte_level(marked("<s> $A </s>")),
        **MODERN,
        num_labels=1,
        classifier_pooling="mean",
    ),
    "modernbert-modules": pooled_reranker,
    "embeddinggemma": embedding_gemma,
    "qwen3": lambda at: embedder(save(at, "Qwen3Model", byte_level(marked("$A </s>")), **QWEN), "lasttoken"),
    "qwen3-chat": lambda at: embedder(save(at, "Qwen3Model", chatml(), CHAT, **QWEN), "lasttoken"),
    "qwen3-reranker": lambda at: with_modules(
        CrossEncoder, save(at, "Qwen3ForCausalLM", chatml(), PAIR_TEMPLATE, **QWEN)
    ),
    "qwen3-classifier": lambda at: save(at, "Qwen3ForSequenceClassification", byte_level(None), **QWEN, num_labels=1),
}
CONVERTED = "bert bert-reranker roberta xlm-roberta-reranker modernbert-reranker embeddinggemma qwen3 qwen3-reranker"
REAL = [
    *(f"sentence-transformers/{name}" for name in ("all-MiniLM-L6-v2", "all-mpnet-base-v2")),
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]


def convert(folder):
    # The converter knows a pre-tokenizer by the hash of some ids, and has never seen these vocabularies.
    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)
    options = {"eager": True, "sentence_transformers_dense_modules": True}
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, folder.with_suffix(".gguf"), **options).write()


def record(source, name):
    """`plain` has a result for each text, cut at the model's own length, and `prompted` one with a prompt."""
    options = {"model_kwargs": {"dtype": torch.float32, "attn_implementation": "eager"}}
    record = {"texts": TEXTS, "prompt": PROMPT}
    if any(word in name for word in ("reranker", "classifier", "modernbert", "cross-encoder")):
        model, pairs = CrossEncoder(str(source), **options), [(QUERY, text) for text in TEXTS]
        plain, prompted = model.predict(pairs, batch_size=1), model.predict(pairs[2], prompt=PROMPT)
        record |= {"query": QUERY, "long_query": float(model.predict((TEXTS[-1], TEXTS[-1][50:])))}
    else:
        model = SentenceTransformer(str(source), **options)
        plain, prompted = model.encode(TEXTS, batch_size=1), model.encode(TEXTS[2], prompt=PROMPT)
    results = {"plain": plain, "prompted": prompted}
    return record | {key: values.astype(float).round(6).tolist() for key, values in results.items()}


def main(names):
    path = SAVED / "recorded.json"
    recorded = json.loads(path.read_text()) if path.exists() else {"results": {}}
    for name in names or [*WRITERS, *REAL]:
        torch.manual_seed(0)
        if name in WRITERS:
            shutil.rmtree(folder := SAVED / name, ignore_errors=True)
            folder.mkdir()
            WRITERS[name](folder)
            if name in CONVERTED.split():
                convert(folder)
            (folder / "sentencepiece.bpe.model").unlink(missing_ok=True)
            (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))
        results = record(SAVED / name if name in WRITERS else name, name)
        recorded |= {key: results.pop(key) for key in ("texts", "prompt", "query") if key in results}
        recorded["results"][name] = results
        path.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(sys.argv[2:])
