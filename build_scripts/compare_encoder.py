"""Measure bundles of an encoder beside onnxruntime: the cosine of their vectors, and tokens a second.

    python build_scripts/compare_encoder.py MODEL.onnx BUNDLE... [--threads N]

The encoder must use mean pooling. onnxruntime is timed on one input at a time and on a batch of them, and the faster
counts. All inputs of a batch have one length, so it pads nothing.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import onnxruntime

from precast.runtime import Model

PROSE = (Path(__file__).parent.parent / "runtime" / "engine" / "comparison.txt").read_text(encoding="utf-8")
WORKLOADS = [(1, 16), (64, 16), (16, 128), (4, 512)]
"""Inputs, and the tokens of each."""
ROUNDS = 7
LEAST_TOKENS = 1024
"""Of one timing. A smaller workload is repeated, since waking the threads could take as long as it does."""


def reference(session, batch):
    ids = np.array(batch, np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    means = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})[0].mean(axis=1)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def seconds(run, batch):
    # Both runtimes leave threads spinning for a moment, which must not count against the other.
    time.sleep(0.1)
    run(batch[:1])
    calls, start = -(-LEAST_TOKENS // sum(map(len, batch))), time.perf_counter()
    for _ in range(calls):
        run(batch)
    return (time.perf_counter() - start) / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph")
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(arguments.graph, options)
    models = {Path(path).name: Model(path, threads=arguments.threads) for path in arguments.bundles}
    encode = next(iter(models.values())).encode

    texts = [*PROSE.split()[:40], *re.split(r"(?<=\.)\s", PROSE.strip()), *PROSE.strip().split("\n\n")]
    expected = np.concatenate([reference(session, [encode(text)]) for text in texts])
    for name, model in models.items():
        found = model.embed(texts).astype(np.float64)
        cosines = (found * expected).sum(axis=1) / np.linalg.norm(found, axis=1)
        print(f"{name}: cosine on {len(texts)} texts, mean {cosines.mean():.6f}, lowest {cosines.min():.6f}")

    runs = [
        lambda batch: reference(session, batch),
        lambda batch: [reference(session, [ids]) for ids in batch],
        *(model.embed for model in models.values()),
    ]
    opening, *tokens, closing = encode(PROSE * 3)
    print(f"Tokens a second, median of {ROUNDS} rounds\n| Inputs | onnxruntime | {' | '.join(models)} |")
    for count, length in WORKLOADS:
        batch = [[opening, *tokens[9 * at :][: length - 2], closing] for at in range(count)]
        speeds = count * length / np.median([[seconds(run, batch) for run in runs] for _ in range(ROUNDS)], axis=0)
        cells = " | ".join(f"{speed:,.0f}" for speed in (max(speeds[:2]), *speeds[2:]))
        print(f"| {count} of {length} tokens | {cells} |")


if __name__ == "__main__":
    main()
