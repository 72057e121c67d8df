"""How a request's tokens are chosen."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS
from mmdecode.errors import require

MAX_BEAMS = 1024


@dataclass(frozen=True)
class BeamSettings:
    width: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False


def check_beams(num_beams: object) -> None:
    valid = isinstance(num_beams, Integral) and 1 <= int(num_beams) <= MAX_BEAMS
    require(valid, f"num_beams must be a whole number above 0, and at most {MAX_BEAMS:,}, not {num_beams!r}.")


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen. The settings mean what they do in transformers.

    A `temperature` of 0 is greedy. A `seed` of `None` takes one draw from torch's generator, and `end_tokens` of
    `None` are the model's own. Nothing else is taken from the model's generation config.
    """

    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    seed: int | None = None
    stop_strings: tuple[str, ...] = ()
    end_tokens: frozenset[int] | None = None

    def __post_init__(self) -> None:
        self._check_whole("max_new_tokens", least=1)
        self._check_whole("top_k", least=0)
        self._check_whole("no_repeat_ngram_size", least=0)
        self._check_whole("min_new_tokens", least=0)
        self._check_real("temperature", 0, math.inf)
        self._check_real("top_p", 0, 1)
        self._check_real("min_p", 0, 1)
        self._check_real("repetition_penalty", 0, math.inf)
        self._check_real("length_penalty", -math.inf, math.inf)
        check_beams(self.num_beams)
        require(self.repetition_penalty > 0, "repetition_penalty must be above 0.")
        require(self.early_stopping in (True, False, "never"), "early_stopping must be True, False or 'never'.")
        require(self.seed is None or isinstance(self.seed, Integral), f"seed must be whole, not {self.seed!r}.")
        require(
            self.sample or (self.top_k, self.top_p, self.min_p) == (0, 1, 0),
            "top_k, top_p and min_p only affect sampling. Give a temperature above 0, or leave them out.",
        )
        strings = (self.stop_strings,) if isinstance(self.stop_strings, str) else tuple(self.stop_strings)
        require(all(isinstance(text, str) and text for text in strings), "stop_strings must be non-empty strings.")
        object.__setattr__(self, "stop_strings", strings)
        if self.end_tokens is not None:
            object.__setattr__(self, "end_tokens", frozenset(self.end_tokens))

    @property
    def sample(self) -> bool:
        return self.temperature > 0

    @property
    def beams(self) -> BeamSettings:
        return BeamSettings(self.num_beams, self.length_penalty, self.early_stopping)

    def _check_whole(self, name: str, least: int) -> None:
        value = getattr(self, name)
        valid = isinstance(value, Integral) and int(value) >= least
        require(valid, f"{name} must be a whole number, {least} or more, not {value!r}.")

    def _check_real(self, name: str, low: float, high: float) -> None:
        value = getattr(self, name)
        valid = isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high
        require(valid, f"{name} must be a finite number from {low} to {high}, not {value!r}.")
