"""Time the first token about a picture on running servers, by turns, or the longest pause that it gives a stream.

    python build_scripts/measure_images.py URL... [--stall] [--size 1024 768] [--rounds N]

Each round has a new picture, so nothing comes from a cache.
"""

import argparse
import base64
import io
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from PIL import Image


def new_question(width, height):
    colours = np.random.default_rng().integers(0, 256, (height // 16 + 1, width // 16 + 1, 3), np.uint8)
    Image.fromarray(colours).resize((width, height)).save(file := io.BytesIO(), "JPEG")
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is in this picture?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def first_token(url, question):
    """Return the seconds to it, and the prompt's tokens."""
    started = time.perf_counter()
    reply = httpx.post(f"{url}/v1/chat/completions", json=question, timeout=None).raise_for_status()
    return time.perf_counter() - started, reply.json()["usage"]["prompt_tokens"]


def longest_pause(url, question):
    """Return the most seconds between two events of another answer meanwhile, and the prompt's tokens."""
    story = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with (
        httpx.stream("POST", f"{url}/v1/completions", json=story, timeout=None) as stream,
        ThreadPoolExecutor() as pool,
    ):
        events = filter(None, stream.raise_for_status().iter_lines())
        next(events)
        times, asked = [time.perf_counter()], pool.submit(first_token, url, question)
        for _ in events:
            times.append(time.perf_counter())
            if asked.done():
                return max(later - earlier for earlier, later in itertools.pairwise(times)), asked.result()[1]
    raise SystemExit("The other answer ended before the picture was read.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--stall", action="store_true")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    measure, found = longest_pause if arguments.stall else first_token, {url: [] for url in arguments.urls}
    for _ in range(arguments.rounds):
        question = new_question(*arguments.size)
        for url, results in found.items():
            seconds, tokens = measure(url, question)
            results.append(seconds)
            print(f"{url}: {seconds:.2f} s, with a prompt of {tokens} tokens", flush=True)
    for url, results in found.items():
        print(f"{url}: median {statistics.median(results):.2f} s, longest {max(results):.2f} s")


if __name__ == "__main__":
    main()
