"""Drawing with a distilled student."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from mmdecode.adapters.generators.base import Condition, DistilledGenerator
from mmdecode.api.drawing.base import Drawing, Preview, Progress, whole
from mmdecode.api.drawing.pictures import Picture
from mmdecode.core.host import send
from mmdecode.core.results import Stats
from mmdecode.errors import UnsupportedError
from mmdecode.image_ar.distilled import student_noise, student_steps
from mmdecode.search.validity import no_token


class DistilledDrawing(Drawing):
    def __init__(self, generator: DistilledGenerator, *, steps: int = 2, **options: Any) -> None:
        super().__init__(generator, **options)
        refused = {
            "guidance": self.guidance.scale != 1,
            "temperature": self.temperature != 1,
            "compile": self.compile,
            "image": self.start is not None,
            **{method.name: True for method in self.methods},
        }
        if name := next(filter(refused.get, refused), None):
            raise UnsupportedError(f"A distilled student takes no {name}: the class, the seed and steps decide all.")
        self.generator, self.steps = generator, whole(steps, "steps", 1, 2)
        self.length = generator.length
        self.settings["steps"] = self.steps

    @torch.no_grad()
    def run(
        self, conditions: Sequence[Condition], seeds: Sequence[int], progress: Progress, preview: Preview | None = None
    ) -> Iterator[tuple[int, Picture]]:
        generator = self.generator
        for first in range(0, len(seeds), self.batch_size):
            began, batch = time.perf_counter(), slice(first, first + self.batch_size)
            labels, gaussian = send(conditions[batch], generator.device), student_noise(generator, seeds[batch])
            for step, vectors in enumerate(student_steps(generator, labels, gaussian, self.steps), 1):
                if preview:
                    for index, own in enumerate(vectors, first):
                        preview(self._sketch(index, step / self.steps, partial(generator.paint, own)))
            if not vectors.isfinite().all():
                raise no_token(nan=True)
            progress(self.length * len(vectors))
            seconds = time.perf_counter() - began
            for index, own in enumerate(vectors, first):
                stats = Stats(self.length, self.steps, seconds, seconds, runtime="portable", finish_reason="length")
                paint = partial(generator.paint, own)
                yield index, self._picture(paint, own.tolist(), stats, seeds[index], conditions[index])
