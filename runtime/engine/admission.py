"""What a request must satisfy before any work is done for it. Checking needs no loaded model."""

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import ContextLengthError, RequestError
from precast.runtime.request import Request, check_range

MOST_STOP_TOKENS = 256


class Admission:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, context: int) -> None:
        self.context, self._manifest = context, manifest
        self.vocabulary = min(tokenizer.size, manifest.main.vocab_size)
        self.top_logprobs = manifest.main.limits.top_k
        self._good_prompt: tuple[int, ...] = ()
        """The last that passed, which the next choice is likely to share."""

    def check(self, request: Request) -> None:
        """Raise `RequestError` for a request that cannot run."""
        if not request.prompt:
            raise RequestError("The prompt is empty. It needs at least one token.", "prompt")
        most = 2**63 - 1 if request.max_tokens is None else request.max_tokens
        check_range("max_tokens", most, 0, 2**63 - 1)
        check_range("min_tokens", request.min_tokens, 0, most)
        if len(request.prompt) + max(len(request.generated), request.max_tokens != 0) > self.context:
            raise ContextLengthError(len(request.prompt) + len(request.generated), self.context)
        vocabulary = self.vocabulary
        given = {
            "prompt": () if request.prompt is self._good_prompt else request.prompt,
            "generated": request.generated,
            "logit_bias": request.sampling.biases[0][-1:],
            "stop_token_ids": request.stop_token_ids,
        }
        if len(request.stop_token_ids) > MOST_STOP_TOKENS:
            raise RequestError(f"stop_token_ids may hold at most {MOST_STOP_TOKENS} ids.", "stop_token_ids")
        for name, ids in given.items():
            for token in ids:
                if not (isinstance(token, int) and 0 <= token < vocabulary):
                    raise RequestError(
                        f"{name} holds {token!r:.40}, but this model's token ids run from 0 to {vocabulary - 1}.", name
                    )
        self._good_prompt = request.prompt
        if request.logprobs is not None:
            check_range("logprobs", request.logprobs, 0, self.top_logprobs)
        check_range("seed", request.seed, -(2**63), 2**64 - 1)
        check_range("choice", request.choice, 0, 2**63 - 1)
        if request.tiles:
            self._check_tiles(request)
        if request.adapter != "":
            self._manifest.adapter(request.adapter)
        if not isinstance(request.cache_salt, str):
            raise RequestError("cache_salt must be a string.", "cache_salt")

    def _check_tiles(self, request: Request) -> None:
        if (encoder := self._manifest.components.image_encoder) is None:
            raise RequestError(f"{self._manifest.name} reads only text, and the prompt has an image.", "messages")
        end = 0
        for tile in request.tiles:
            sized = 0 < len(tile.pixels) == 3 * tile.tokens * encoder.processing.token_side**2
            fits = tile.tokens <= (encoder.uncut_tokens or tile.tokens) and end <= tile.start
            if not (sized and fits and (end := tile.end) < len(request.prompt)):
                raise RequestError("An image was prepared for another model or another prompt.", "messages")
