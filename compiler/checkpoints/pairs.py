"""The prompt of a decoder that reranks, as a chat template over the roles `query` and `document`."""

import json
import re

_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    f"<Instruct>: {_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""What Qwen3's rerankers were trained on."""

_ROLES = {"{query}": "query", "{document}": "document", _INSTRUCTION: "system"}


def reads_pairs(template: str | None) -> bool:
    return all(re.search(f"[\"']{role}[\"']", template or "") for role in ("query", "document"))


def pair_template(prompt: str) -> str:
    """Return the template for a text with `{query}` and `{document}`. A system message replaces Qwen3's instruction."""

    def written(piece: str) -> str:
        if piece not in _ROLES:
            return json.dumps(piece, ensure_ascii=False)
        default = json.dumps(piece if piece == _INSTRUCTION else "")
        return f'messages | selectattr("role", "eq", "{_ROLES[piece]}") | map(attribute="content") | join or {default}'

    pieces = re.split(f"({'|'.join(map(re.escape, _ROLES))})", prompt)
    return "".join(f"{{{{ {written(piece)} }}}}" for piece in pieces)
