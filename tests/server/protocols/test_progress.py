"""`return_progress`, from a real engine."""

import pytest

TEXT = "x" * 900


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/v1/completions", {"prompt": TEXT}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": TEXT}]}),
    ],
)
def test_progress_comes_before_the_first_token_and_changes_no_other_chunk(tiny, path, prompt):
    body = {**prompt, "seed": 1, "max_tokens": 8}
    chunks = tiny.events(path, **body, cache_salt=path, return_progress=True)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    total, counts = chunks[-1]["timings"]["prompt_n"], [report["processed"] for report in reports]
    assert counts == sorted(set(counts))
    assert 0 < counts[0] <= counts[-1] < total
    assert {(report["total"], report["cache"]) for report in reports} == {(total, 0)}
    assert all("prompt_progress" in chunk for chunk in chunks["messages" in prompt :][: len(reports)])
    plain = tiny.events(path, **body, cache_salt=f"{path} again")
    assert [each["choices"] for each in chunks if "prompt_progress" not in each] == [each["choices"] for each in plain]


def test_openai_client_reads_past_it(tiny):
    asked = {"model": "m", "messages": [{"role": "user", "content": TEXT}], "seed": 1, "max_tokens": 8}
    extra = {"return_progress": True, "cache_salt": "client"}
    with tiny.openai.chat.completions.stream(**asked, extra_body=extra) as stream:
        events = [event.chunk for event in stream if event.type == "chunk"]
    assert any(hasattr(chunk, "prompt_progress") for chunk in events)
    whole = tiny.openai.chat.completions.create(**asked, extra_body=extra | {"cache_salt": "whole"})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in events) == whole.choices[0].message.content
