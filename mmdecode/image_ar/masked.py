"""The loop of masked generators: each iteration runs the backbone once, and the head draws a few more tokens."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mmdecode.adapters.generators.base import CONTINUOUS, Context, MaskedGenerator
from mmdecode.adapters.generators.denoiser import Chain, Denoiser, schedule
from mmdecode.core import noise
from mmdecode.core.host import send
from mmdecode.core.method import Method
from mmdecode.core.results import Stats


class Iteration(NamedTuple):
    """It fills the places from `start` to `stop` in the order of filling."""

    start: int
    stop: int
    guidance: float


class Given(NamedTuple):
    """Part of a picture, in raster order."""

    tokens: Tensor  # [places, channels]
    is_known: Tensor  # [places]


def plan(places: int, iterations: int, guidance: float, known: int = 0) -> list[Iteration]:
    """The masked share falls along a cosine, and guidance rises with the filled one. `known` places come first."""
    steps, masked = [], places - known
    for index in range(1, iterations + 1):
        left = max(1, min(masked - 1, math.floor((places - known) * math.cos(math.pi / 2 * index / iterations))))
        scale = 1 + (guidance - 1) * (places - left) / places
        steps.append(Iteration(places - masked, places - left if index < iterations else places, scale))
        masked = left
    return steps


class Filler(Method, ABC):
    """Replaces the loop over iterations."""

    runs_on: ClassVar[tuple[str, ...]] = (CONTINUOUS,)

    def accept(self, sampling: Sampling) -> None:
        """Refuse what this method cannot run on. Called before any heavy work."""

    @abstractmethod
    def fill(self, canvas: Canvas) -> Iterator[int]:
        """Fill the canvas, yielding now and then how many places are settled."""


class Sampler(Method, ABC):
    """Replaces the loop over denoising steps."""

    runs_on: ClassVar[tuple[str, ...]] = (CONTINUOUS,)

    @abstractmethod
    def sample(self, chain: Chain, keys: Sequence[int], channels: int) -> tuple[Tensor, Tensor]:
        """Tokens [n, channels] with the noise of these keys, and the calls of the head [n] that each waited for."""


@dataclass(frozen=True)
class Sampling:
    """How one model is sampled."""

    generator: MaskedGenerator
    denoiser: Denoiser
    iterations: Sequence[Iteration]
    steps: int
    temperature: float
    negative: int | None  # the label of the second branch, if there is one
    sampler: Sampler | None = None
    given: Given | None = None


class Canvas:
    """A batch of pictures in progress. Tokens are held in each picture's own order of filling."""

    def __init__(self, sampling: Sampling, labels: Sequence[int], seeds: Sequence[int]) -> None:
        self.sampling, self.seeds, self.device = sampling, seeds, sampling.generator.device
        negatives = [] if sampling.negative is None else [sampling.negative] * len(labels)
        self.labels = send([*labels, *negatives], self.device)
        self.branches = 2 if negatives else 1
        places, cpu = sampling.iterations[-1].stop, torch.device("cpu")
        given = sampling.given or Given(torch.zeros(places, sampling.generator.channels), torch.zeros(places).bool())
        ranks = noise.uniform([noise.derive(seed, "order") for seed in seeds], places, cpu)
        self.order = ranks.masked_fill(given.is_known.to(cpu), -1).argsort(stable=True)
        self.tokens = send((given.tokens * given.is_known[:, None]).float().to(cpu)[self.order], self.device)
        self.passes = 0
        self._counts: dict[str, Tensor] = {}

    def count(self, name: str, amount: Tensor | int) -> None:
        """Add to a tally, the same for all pictures or [pictures] for each."""
        self._counts[name] = self._counts.get(name, torch.zeros_like(self.labels[: len(self.seeds)])) + amount

    def stats(self, row: int) -> Stats:
        counts = {name: int(values[row]) for name, values in self._counts.items()}
        places, runtime = self.order.shape[1], self.sampling.denoiser.name
        return Stats(new_tokens=places, passes=self.passes, runtime=runtime, finish_reason="length", counts=counts)

    def raster(self, row: int) -> Tensor:
        return self.tokens[row, send(self.order[row].argsort(), self.device)]

    def conditions(
        self,
        known: int,
        within: slice = slice(0, None),
        generator: MaskedGenerator | None = None,
        past: Context | None = None,
        record: Context | None = None,
    ) -> Tensor:
        """A pass over the places `within`, of which those before `known` are filled; [branches, pictures, rest, d]."""
        tokens = self.tokens[:, within.start : known].repeat(self.branches, 1, 1)
        places = send(self.order[:, within], self.device).repeat(self.branches, 1)
        if generator is None and past is None:
            self.passes += 1
        conditions = (generator or self.sampling.generator).conditions(self.labels, tokens, places, past, record)
        return conditions[:, known - within.start :].unflatten(0, (self.branches, -1))

    def chain(
        self,
        iterations: Sequence[Iteration],
        conditions: Tensor,
        denoiser: Denoiser | None = None,
        steps: int | None = None,
    ) -> Chain:
        """For the tokens of neighbouring iterations, with which `conditions` start; picture after picture."""
        scales = [scale for start, stop, scale in iterations for _ in range(start, stop)]
        return Chain(
            denoiser or self.sampling.denoiser,
            schedule(steps or self.sampling.steps, self.device),
            conditions[:, :, : len(scales)].flatten(1, 2),
            send(scales * len(self.seeds), self.device).float()[:, None],
            self.sampling.temperature,
        )

    def keys(self, start: int, stop: int, purpose: str = "token") -> list[int]:
        """A noise key for each of these tokens, which depends on its seed and its place in the picture alone."""
        rows = zip(self.seeds, self.order[:, start:stop].tolist(), strict=True)
        return [noise.derive(seed, purpose, place) for seed, places in rows for place in places]

    def noise(self, start: int, stop: int, steps: int) -> Tensor:
        return noise.normal(self.keys(start, stop), (steps, self.tokens.shape[2]), self.device).transpose(0, 1)

    def put(self, start: int, stop: int, tokens: Tensor) -> None:
        self.tokens[:, start:stop] = tokens.unflatten(0, (len(self.seeds), -1))

    def draw(self, iteration: Iteration, conditions: Tensor, steps: int | None = None) -> None:
        start, stop, _ = iteration
        chain = self.chain([iteration], conditions, steps=steps)
        if self.sampling.sampler is None:
            tokens = chain.run(self.noise(start, stop, len(chain.schedule))).tokens
            self.count("head_calls", len(chain.schedule))
        else:
            tokens, calls = self.sampling.sampler.sample(chain, self.keys(start, stop), self.tokens.shape[2])
            self.count("head_calls", calls.view(len(self.seeds), -1).amax(1))
        self.put(start, stop, tokens)

    def fill(self, iterations: Sequence[Iteration]) -> Iterator[int]:
        """Ordinary sampling."""
        for iteration in iterations:
            self.draw(iteration, self.conditions(iteration.start))
            yield iteration.stop
