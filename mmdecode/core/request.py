"""What is asked of the engine."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmdecode.core.base import MethodBase
from mmdecode.core.params import SamplingParams
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import Prompt
from mmdecode.core.results import Choice

RequestId = int


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt, with the sampling parameters and the methods that are its own. `VLM.request` makes one from text."""

    prompt: Prompt
    params: SamplingParams = field(default_factory=SamplingParams)
    methods: Sequence[MethodBase] = ()
    tag: Any = None  # the caller's own
    annotate: Callable[[Choice], Any] | None = None  # its result for each token lands in `notes`
    image_seed: int | None = None  # for distortions, when requests about one image should share them
    share_key: Hashable = None  # side requests that give the same key at the same time are run once
    # Made by transformers. They stand in for the temperature, cut-offs, penalties and stop strings of `params`.
    processors: HFProcessors | None = None
    place: int = 0  # its row in the batch that `processors` were made for
    made_for: tuple[Prompt, SamplingParams] | None = None  # if known, so that changing either is noticed
    created: float = field(default_factory=time.perf_counter)
    answer: Sequence[int] | None = None  # tokens written elsewhere. The guards judge them, and nothing is decoded

    # `Engine.add` fills in what was left open, so a hook can rely on all of these.

    @property
    def max_new_tokens(self) -> int:
        return self.params.max_new_tokens

    @property
    def sample(self) -> bool:
        return self.params.sample

    @property
    def seed(self) -> int:
        assert self.params.seed is not None
        return self.params.seed

    @property
    def end_tokens(self) -> frozenset[int]:
        assert self.params.end_tokens is not None
        return self.params.end_tokens

    @property
    def rules(self) -> HFProcessors:
        assert self.processors is not None
        return self.processors
