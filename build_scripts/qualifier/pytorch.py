"""PyTorch's f16 matmuls and attention on the model's shapes, to set beside the table by kernel."""

import importlib.util
import json
import sys
from pathlib import Path

ROUNDS = 20


def microseconds(torch, call):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(ROUNDS):
        call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / ROUNDS


def main():
    if not importlib.util.find_spec("torch"):
        return print("PyTorch is not installed.")
    import torch
    from torch.nn.functional import linear, scaled_dot_product_attention

    if not torch.cuda.is_available():
        return print(f"PyTorch {torch.__version__} sees no GPU.")
    manifest = json.loads(Path("model", "manifest.json").read_text())
    config, limits = manifest["config"], manifest["components"]["decoder"]["limits"]
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"
    width, inner, heads, kv_heads, layers = (config[name] for name in names)
    size, step, long = width // heads, limits["step_tokens"], min(8192, limits["context"])

    def random(*shape):
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    print(f"PyTorch {torch.__version__}, f16. Milliseconds for all {layers} layers, as in the table by kernel.")
    for rows, columns in ((width + 2 * kv_heads * size, width), (width, width), (2 * inner, width), (width, inner)):
        # One matrix alone would stay in the GPU's cache, as a model's do not.
        matrices, times = [random(rows, columns) for _ in range(8)], []
        for tokens in (1, 64, step):
            x = random(tokens, columns)
            each = microseconds(torch, lambda x=x, matrices=matrices: [linear(x, matrix) for matrix in matrices])
            times.append(f"{tokens} tokens {each / len(matrices) * layers / 1000:.2f}")
        print(f"matmul {rows}x{columns}: {', '.join(times)}")
    for name, batch, queries, keys in (("a whole prompt", 1, long, long), ("a decode step of 64", 64, 1, 256)):
        inputs = random(batch, heads, queries, size), *(random(batch, kv_heads, keys, size) for _ in range(2))
        options = {"is_causal": queries > 1, "enable_gqa": True}
        each = microseconds(
            torch, lambda inputs=inputs, options=options: scaled_dot_product_attention(*inputs, **options)
        )
        print(f"attention, {name} over {keys} positions: {each * layers / 1000:.2f}")
    return None


if __name__ == "__main__":
    sys.exit(main())
