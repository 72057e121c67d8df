"""An engine's budgets."""

from dataclasses import dataclass

from mmdecode.core.model import Runtime
from mmdecode.errors import require


@dataclass(frozen=True)
class EngineConfig:
    """An engine's budgets, and how it runs the model."""

    max_requests: int = 8  # decoded together; side requests have as many places again
    cache_bytes: float | None = None  # for running requests' keys and values; by default half of the free memory
    prefill_tokens: int = 2048  # a longer prompt is computed in chunks of this size
    encoder_cache_bytes: int = 2**30  # for encoded images; 0 keeps none
    prefix_cache_bytes: int = 2**30  # for finished requests' keys and values; 0 also stops running ones sharing theirs
    prefix_cache_entries: int = 256
    cache_answers: bool = True  # False keeps only the part of a prompt that another question is likely to repeat
    isolate_errors: bool = True  # False raises a request's error from `step`, which leaves the engine unusable
    detokenize: bool = True  # whether outputs have `new_text`
    runtime: Runtime | str = "auto"  # or "tuned", "portable", "generic" or "graphs"
    compile: bool = False

    def __post_init__(self) -> None:
        for name in ("max_requests", "prefill_tokens", "prefix_cache_entries"):
            value = getattr(self, name)
            require(isinstance(value, int) and value > 0, f"{name} must be a whole number, 1 or more.")
        for name in ("encoder_cache_bytes", "prefix_cache_bytes"):
            value = getattr(self, name)
            require(isinstance(value, int) and value >= 0, f"{name} must be a whole number, 0 or more.")
        budget = self.cache_bytes
        require(budget is None or (isinstance(budget, int | float) and budget > 0), "cache_bytes must be above 0.")


def bytes_per_cache(cache_mb: int) -> int:
    """The commands' one budget goes half to encoded images and half to prefixes."""
    return cache_mb * 2**20 // 2
