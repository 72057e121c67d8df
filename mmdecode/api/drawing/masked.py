"""Drawing continuous tokens, on the loop of masked generators."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmdecode.adapters.generators.base import Condition, MaskedGenerator, greyed
from mmdecode.adapters.generators.denoiser import TIMESTEPS
from mmdecode.api.drawing.base import Drawing, Preview, Progress, whole
from mmdecode.api.drawing.pictures import Picture
from mmdecode.errors import MMDecodeError, UnsupportedError
from mmdecode.image_ar.masked import Canvas, Filler, Given, Sampler, Sampling, plan


class MaskedDrawing(Drawing):
    def __init__(
        self, generator: MaskedGenerator, *, iterations: int | None = None, steps: int = 100, **options: Any
    ) -> None:
        super().__init__(generator, **options)
        self.length = math.prod(generator.grid)
        start = self.start
        given = None if start is None else Given(start.grid(generator).flatten(0, 1), ~start.redrawn.flatten())
        known = int(given.is_known.sum()) if given else 0
        most = self.length - known
        iterations = whole(min(64, most) if iterations is None else iterations, "iterations", 1, most)
        self.settings |= {"iterations": iterations, "steps": whole(steps, "steps", 2, TIMESTEPS)}
        for method in self.methods:
            if not isinstance(method, Filler | Sampler):
                raise UnsupportedError(
                    f"{method.name} does not run on continuous tokens. CSpD, ReCAP and SpeculativeDenoising do."
                )
        fillers = [method for method in self.methods if isinstance(method, Filler)]
        samplers = [method for method in self.methods if isinstance(method, Sampler)]
        for rivals in (fillers, samplers):
            if len(rivals) > 1:
                raise UnsupportedError(f"{rivals[0].name} and {rivals[1].name} replace the same loop. Use one of them.")
        if samplers and not self.temperature:
            raise MMDecodeError(f"{samplers[0].name} needs a temperature above 0.")
        scale, negative = self.guidance.scale, self.guidance.negative
        assert scale is not None and not isinstance(negative, str)
        if negative is None and scale != 1:
            negative = generator.classes  # the label that stands for no class
        self.sampling = Sampling(
            generator,
            generator.denoiser(self.compile),
            plan(self.length, iterations, scale, known),
            steps,
            self.temperature,
            negative,
            samplers[0] if samplers else None,
            given,
        )
        self.filler = fillers[0] if fillers else None
        if self.filler:
            self.filler.accept(self.sampling)

    def _paint_some(self, tokens: Tensor, missing: Tensor) -> Tensor:
        generator = self.sampling.generator
        return greyed(generator.paint(tokens), missing.view(generator.grid))

    @torch.no_grad()
    def run(
        self, conditions: Sequence[Condition], seeds: Sequence[int], progress: Progress, preview: Preview | None = None
    ) -> Iterator[tuple[int, Picture]]:
        for first in range(0, len(seeds), self.batch_size):
            began = time.perf_counter()
            batch = slice(first, first + self.batch_size)
            canvas = Canvas(self.sampling, [int(label or 0) for label in conditions[batch]], seeds[batch])
            shown, first_seconds = 0, 0.0
            for settled in self.filler.fill(canvas) if self.filler else canvas.fill(self.sampling.iterations):
                progress((settled - shown) * len(canvas.seeds))
                shown = settled
                first_seconds = first_seconds or time.perf_counter() - began
                if preview:
                    for row in range(len(canvas.seeds)):
                        missing = canvas.order[row].argsort() >= settled
                        paint = partial(self._paint_some, canvas.raster(row), missing)
                        preview(self._sketch(first + row, settled / self.length, paint))
            for row, seed in enumerate(canvas.seeds):
                tokens, stats = canvas.raster(row), canvas.stats(row)
                listed = tokens.tolist()  # waits for the device, so it comes before the clock is read
                stats.seconds = time.perf_counter() - began
                stats.first_token_seconds = first_seconds
                paint = partial(self.sampling.generator.paint, tokens)
                yield first + row, self._picture(paint, listed, stats, seed, conditions[first + row])
