"""How a request's tokens are chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from mmdecode.core.constraint import Constraint
from mmdecode.core.trimming import Trimmer
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS
from mmdecode.errors import require, require_unicode

MAX_BEAMS = 1024
MAX_LOGPROBS = 100
MAX_STOPS, MAX_STOP_LENGTH = 64, 1_000


@dataclass(frozen=True)
class BeamSettings:
    width: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False


def check_beams(num_beams: object) -> None:
    valid = isinstance(num_beams, Integral) and 1 <= int(num_beams) <= MAX_BEAMS
    require(valid, f"num_beams must be a whole number above 0, and at most {MAX_BEAMS:,}, not {num_beams!r}.")


def _stops(given: object) -> tuple[str, ...]:
    stops = tuple(given) if isinstance(given, list | tuple) else (given,)
    require(len(stops) <= MAX_STOPS, f"stop may list {MAX_STOPS} strings, not {len(stops):,}.")
    for stop in stops:
        valid = isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH
        require(valid, f"Each stop must be a string of 1 to {MAX_STOP_LENGTH:,} characters, not {stop!r:.60}.")
        require_unicode(stop, "A stop string")
    return stops


def _biases(given: Any) -> dict[int, float]:
    """JSON has the tokens as strings."""
    require(isinstance(given, Mapping), f"logit_bias must map token ids to numbers, not {given!r:.60}.")
    for token, amount in given.items():
        is_an_id = str(token).isascii() and str(token).isdecimal() and len(str(token)) < 10
        require(is_an_id, f"The keys of logit_bias are token ids, not {token!r:.60}.")
        valid = isinstance(amount, Real) and -100 <= float(amount) <= 100
        require(valid, f"The values of logit_bias must be from -100 to 100, not {amount!r:.60}.")
    return {int(token): float(amount) for token, amount in given.items()}


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen. The settings mean what they do in transformers.

    A `temperature` of 0 is greedy. A `seed` of `None` takes one draw from torch's generator, and `end_tokens` of
    `None` are the model's own. Nothing else is taken from the model's generation config.

    From `stop` on they are those of OpenAI's API. `stop` is left out of the text, where `stop_strings` stay in it.
    `logit_bias` maps tokens to amounts. `logprobs` is how many alternatives to record beside each token's own
    log-probability; `None` records nothing. A `trimmer` is what `vlm.request` makes of `whole_sentences`.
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
    stop: tuple[str, ...] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    logprobs: int | None = None
    constraint: Constraint | None = None
    trimmer: Trimmer | None = None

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

        self._check_real("frequency_penalty", -2, 2)
        self._check_real("presence_penalty", -2, 2)
        object.__setattr__(self, "stop", _stops(self.stop))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        require(
            self.logprobs is None or (type(self.logprobs) is int and 0 <= self.logprobs <= MAX_LOGPROBS),
            f"The number of top log-probabilities must be from 0 to {MAX_LOGPROBS}, not {self.logprobs!r}.",
        )
        if self.constraint is not None:
            require(isinstance(self.constraint, Constraint), "constraint must be an mm.Constraint.")
            require(not self.stop, "stop could cut an answer short of its schema, regex or choices. Leave it out.")
            require(
                self.trimmer is None, "whole_sentences is for free text. Leave it out, or the schema, regex or choices."
            )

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
