"""Has a model say what a template writes for a turn, under the real grammar, and reads the answer back."""

import json

from precast.runtime.chat.answers import Answer
from precast.runtime.chat.prompts import GenerationOptions
from precast.runtime.request import Sampling, TokenEvent
from support.vocabularies import END, Forbidden

GREEDY = GenerationOptions(sampling=Sampling(temperature=0))


def say(job, tokenizer, guides, script):
    """Return the answer of a model that says `script` and stops. Raise `Forbidden` if it may not."""
    request, answer, rest = job.requests[0], Answer(job, tokenizer), script.encode()
    guide = guides.start(request.constraint) if request.constraint else None
    vocabulary = tokenizer.vocabulary()
    longest_first = sorted((token for token, data in enumerate(vocabulary) if data), key=lambda t: -len(vocabulary[t]))
    while not answer.finish:
        fitting = [token for token in longest_first if rest.startswith(vocabulary[token])] if rest else [END]
        # A model cannot be relied on to spell out a special token that it is denied.
        fitting = fitting[:1] if fitting[0] in tokenizer.special else fitting
        stops = fitting[0] == END or fitting[0] in request.stop_token_ids
        allowed = guide.allowed() if guide else None
        token = next((each for each in fitting if allowed is None or allowed[each] or (stops and allowed[END])), None)
        if token is None:
            raise Forbidden(rest.decode(errors="replace"))
        if guide and not stops:
            guide.advance(token)
        rest = rest[len(vocabulary[token]) :]
        answer.read(TokenEvent(token=token, finish="stop" if stops else None))
    return answer


def read(answer):
    return answer.text("reasoning"), answer.text(), [(call.name, json.loads(call.text)) for call in answer.calls]
