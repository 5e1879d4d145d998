"""`generation_config.json`: where answers stop, and how they are sampled unless a request says otherwise."""

import re
from typing import Any

from precast.compiler.checkpoints.repository import Repository, optional_json, refusal
from precast.compiler.checkpoints.tokenizer import SavedTokenizer
from precast.models.config import is_whole
from precast.runtime.bundle.manifest import SAMPLING_DEFAULTS, Text
from precast.runtime.errors import RequestError
from precast.runtime.request import Sampling

FILE = "generation_config.json"
_HONOURED = (*SAMPLING_DEFAULTS, "do_sample", "eos_token_id", "suppress_tokens")
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    "max_length": 20,
}
"""The values that ask for nothing. For any other field, they are those that count as false."""
_OTHERS = (  # noqa: SIM905
    "max_new_tokens min_length min_new_tokens max_time stop_strings early_stopping diversity_penalty top_h "
    "epsilon_cutoff eta_cutoff no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids forced_bos_token_id "
    "forced_eos_token_id exponential_decay_length_penalty begin_suppress_tokens sequence_bias remove_invalid_values"
).split()
FIELDS = frozenset((*_HONOURED, *_NEUTRAL, *_OTHERS))
"""Those that older models keep in config.json."""
_INERT = re.compile(
    r"_.*|.*_version|(bos|pad|decoder_start)_token_id|.*cache.*|.*compile.*|output_.*|return_dict.*|.*assistant.*"
    r"|prefill_chunk_size|continuous_batching_config|trust_remote_code|attn_implementation"
)


def read_generation(
    repository: Repository, config: dict[str, Any], tokenizer: SavedTokenizer
) -> tuple[Text, list[str]]:
    """Return what is followed, and a note of what is not."""
    inner = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    if FILE in repository.files:
        file, settings = FILE, optional_json(repository, FILE)
    else:
        file, settings = "config.json", {name: value for name, value in (inner | config).items() if name in FIELDS}

    def ids(holder: dict[str, Any], name: str, place: str) -> list[int]:
        value = holder.get(name)
        listed = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
        if not all(map(is_whole, listed)):
            raise refusal(
                repository, f"has the {name} {value!r:.80} in {place}. Make it a token's id, or a list of them."
            )
        return [int(token) for token in listed if token >= 0]

    holders = ((settings, file), (config, "config.json"), (inner, "config.json"))
    stops = [token for holder, place in holders for token in ids(holder, "eos_token_id", place)]
    text = Text(
        stop_tokens=tuple(dict.fromkeys(stops + tokenizer.end_tokens)),
        special_tokens=tokenizer.special_tokens,
        sampling_defaults=_sampling_defaults(repository, settings, file),
        suppress_tokens=tuple(dict.fromkeys(ids(settings, "suppress_tokens", file))),
    )
    left = [
        f"{name} ({value!r:.40})"
        for name, value in settings.items()
        if value and value != _NEUTRAL.get(name) and name not in _HONOURED and not _INERT.fullmatch(name)
    ]
    return text, [f"These settings of {file} are not followed: {', '.join(left)}."] if left else []


def _sampling_defaults(repository: Repository, settings: dict[str, Any], file: str) -> dict[str, int | float]:
    defaults = {name: value for name in SAMPLING_DEFAULTS if (value := settings.get(name)) is not None}
    if (samples := settings.get("do_sample")) not in (None, True, False):
        raise refusal(repository, f"has the do_sample {samples!r:.80} in {file}. Make it true or false.")
    if samples == 0:
        defaults["temperature"] = 0.0
    for name, value in defaults.items():
        if type(value) not in (int, float):
            raise refusal(repository, f"has the {name} {value!r:.80} in {file}. Make it a number.")
    if is_whole(defaults.get("top_k")):
        # Other servers switch it off with -1, and their users save that.
        defaults["top_k"] = max(int(defaults["top_k"]), 0)
    try:
        Sampling(**defaults)
    except RequestError as error:
        raise refusal(repository, f"has a value out of range in {file}. {error}") from None
    return defaults
