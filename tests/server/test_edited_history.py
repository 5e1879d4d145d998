"""A hybrid model behind a real server, in the setting where shifting a cache has aborted other servers."""

from precast.runtime.cache.recurrent import SPACING
from support.reference import PROSE
from support.serving import serve_process
from support.split_ling import write_split_ling

REUSE, BUDGET, THINK_END = 256, 12, 302


def answer(server, messages):
    return server.openai.chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=40,
        seed=7,
        logprobs=True,
        top_logprobs=3,
        # Only the budget ends the reasoning, and only the limit the answer.
        logit_bias={THINK_END: -100},
        extra_body={"reasoning_budget": BUDGET, "ignore_eos": True},
    )


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def tokens_of(server, messages):
    return server.post("/tokenize", content=server.post("/apply-template", messages=messages)["prompt"])["tokens"]


def common_length(first, second):
    return next(index for index, token in enumerate(first) if token != second[index])


def test_an_edit_in_the_middle_gets_the_bits_of_a_cold_run_from_the_last_checkpoint_before_it(tmp_path):
    model, text = write_split_ling(tmp_path), PROSE.read_text()
    flags = ("--kv-dtype=bf16", "--threads=2", "--max-batch-tokens=128")
    with serve_process(tmp_path, model, *flags, f"--cache-reuse={REUSE}") as server:
        said = server.log.read_text()
        assert "IQ4_XS weights" in said and "cached tokens in bf16" in said
        assert "this model's cache cannot shift, so moved text is recomputed" in said

        history, replies = [], []
        for question in (text[:400], text[400:1200], text[1200:1700]):
            history.append({"role": "user", "content": question})
            replies.append(answer(server, history))
            history.append({"role": "assistant", "content": replies[-1].choices[0].message.content})
        history.append({"role": "user", "content": "And then?"})
        edited = [*history[:2], {"role": "user", "content": text[400:900] + text[950:1200]}, *history[3:]]
        warm = answer(server, edited)

        before, after = tokens_of(server, history), tokens_of(server, edited)
        assert server.http.get("/health").status_code == 200
    with serve_process(tmp_path, model, *flags) as server:
        cold = answer(server, edited)

    assert cached(cold) == 0
    assert warm.choices == cold.choices
    assert warm.choices[0].message.reasoning_content and warm.choices[0].message.content
    assert [entry.token for entry in warm.choices[0].logprobs.content].index("</think>") == BUDGET

    # What follows the edit has moved, and is long enough that a cache which could shift would reuse it.
    assert common_length(before[::-1], after[::-1]) > 2 * REUSE
    # The second turn resumed near the end of the first prompt, and left checkpoints at even spaces from there.
    resumed, edit = cached(replies[1]), common_length(before, after)
    assert 0 < replies[0].usage.prompt_tokens - resumed < 24
    assert cached(warm) == resumed + SPACING <= edit < resumed + 2 * SPACING
