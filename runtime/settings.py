"""Run-time choices. None but `cache_reuse` and `max_image_tokens` can change an answer."""

from dataclasses import dataclass
from pathlib import Path

from precast.runtime.errors import SettingsError

MAX_THREADS = 1024
PROMPT_CACHE_GB = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSettings:
    """None stands for what fits the model and the machine."""

    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_image_tokens: int | None = None
    """A larger image is scaled down, where the model takes more than one size."""
    cache_reuse: int = 0
    prompt_cache: Path | None = None
    """A folder in which cached pages outlive eviction and restarts."""
    prompt_cache_gb: float | None = None
    speculation: bool = True
    draft: Path | None = None
    """The bundle of a small model with the same tokenizer."""
    mlock: bool = False
    device: int | None = None
    """Which GPU runs a bundle that was compiled for one."""

    def __post_init__(self) -> None:
        sizes = "max_context", "kv_cache_tokens", "max_batch_tokens", "max_image_tokens"
        for name in ("threads", *sizes, "cache_reuse", "device"):
            value = getattr(self, name)
            least = {"cache_reuse": 0, "device": 0, "max_context": 2}.get(name, 1)
            if not (isinstance(value, int) and value >= least) and (value is not None or name == "cache_reuse"):
                raise SettingsError(
                    f"--{name.replace('_', '-')} must be a whole number of at least {least}, not {value!r}."
                )
        if self.threads is not None and self.threads > MAX_THREADS:
            raise SettingsError(f"--threads can be at most {MAX_THREADS}, not {self.threads}.")
        if (size := self.prompt_cache_gb) is not None:
            if not (isinstance(size, int | float) and 0 < size < 1e9):
                raise SettingsError(f"--prompt-cache-gb must be a number of gigabytes above 0, not {size!r}.")
            if self.prompt_cache is None:
                raise SettingsError("--prompt-cache-gb has no use without --prompt-cache. Give that a folder.")
        if self.draft is not None and not self.speculation:
            raise SettingsError("--draft has no use with --no-speculation. Leave out one of them.")
