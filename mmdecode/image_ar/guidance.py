"""What `draw` adds to a request's methods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from mmdecode.adapters.generators.base import CONTINUOUS, Frame, Generator, PicturePrompt, TokenGenerator
from mmdecode.core.context import MethodContext
from mmdecode.core.host import send
from mmdecode.core.method import Guide, Method, Search
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.core.waves import UNKNOWN, Numbers
from mmdecode.errors import require
from mmdecode.search.waves import WaveSampler


@dataclass(frozen=True)
class CFG(Guide):
    """Classifier-free guidance: move the prediction away from an unconditional one, made in the same pass.

    Ho and Salimans 2022, arXiv 2207.12598. `draw` adds it by itself, and takes its settings as `guidance` and
    `negative_prompt`. `scale` defaults to the model's own; 1 is no guidance, and runs no second branch. `negative`
    is a text or class to move away from instead. On VAR, guidance rises from 1 at the first scale to `scale` at
    the last.
    """

    runs_on: ClassVar[tuple[str, ...]] = ("image", CONTINUOUS)

    scale: float | None = None
    negative: str | int | None = None

    def __post_init__(self) -> None:
        valid = self.scale is None or (isinstance(self.scale, int | float) and 0 <= self.scale < math.inf)
        require(valid, f"The guidance scale must be a number, 0 or more, not {self.scale!r}.")

    def settled(self, generator: Generator) -> Self:
        """With the model's defaults filled in, and checked against what it takes."""
        scale = generator.guidance if self.scale is None else float(self.scale)
        negative = None if self.negative == "" else self.negative
        require(generator.takes != "nothing" or scale == 1, "This model is unconditional, so it takes no guidance.")
        require(negative is None or scale != 1, "A negative prompt has no effect at guidance 1. Leave it out.")
        return replace(self, scale=scale, negative=None if negative is None else generator.condition(negative))

    def branches(self, row: RequestState) -> Sequence[Prompt]:
        generator, prompt = row.engine.adapter, row.prompt
        assert isinstance(generator, TokenGenerator) and isinstance(prompt, PicturePrompt)
        if self.negative is None:
            return [replace(prompt, ids=tuple(generator.blank(prompt)))]
        return [generator.prompt(self.negative, prompt.frame)]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        assert self.scale is not None
        generator = evidence.picks[0].row.engine.adapter
        assert isinstance(generator, TokenGenerator)
        lead = evidence.logits - evidence.branches[0]
        if (shares := generator.guidance_shares(evidence.positions)) is not None:
            lead *= send(shares, lead.device)[:, None]
        return scores.add(lead, alpha=self.scale - 1)


class Framing(Guide):
    """Allows only codes in the grid, and only its marker or its given token elsewhere.

    It goes last, so that no guide meets -inf.
    """

    runs_on = ("image",)

    def __init__(self, frame: Frame, generator: TokenGenerator, given: Numbers | None = None) -> None:
        self.frame, self.given = frame, given
        self.barred = torch.ones(generator.vocabulary, dtype=torch.bool, device=generator.device)
        self.barred[send(frame.codes, generator.device)] = False

    def _forced(self, position: int) -> int | None:
        if self.given is not None and position < len(self.given) and self.given[position] != UNKNOWN:
            return int(self.given[position])
        return self.frame.marker(position)

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        scores = scores.masked_fill(self.barred, -torch.inf)
        for index, token in enumerate(map(self._forced, evidence.positions)):
            if token is not None:
                scores[index] = -torch.inf
                scores[index, token] = 0
        return scores


class InWaves(Method):
    """Takes in each run of given tokens with one pass."""

    runs_on = ("image",)

    def search(self, engine: MethodContext) -> Search:
        return WaveSampler()
