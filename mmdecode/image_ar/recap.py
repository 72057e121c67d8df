from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from mmdecode.adapters.generators.base import Context
from mmdecode.core import checks
from mmdecode.image_ar.masked import Canvas, Filler


@dataclass(frozen=True)
class ReCAP(Filler):
    """Approximate. Reuse the keys and values of one full pass of a masked generator for the next few iterations.

    Liu et al. 2025, arXiv 2505.19089. The first share `full` of the iterations run as usual. After that, each full
    pass is followed by `cheap` iterations that recompute only the class rows and the places of their own group.
    These use the share `denoising` of the head's steps, which is a second approximation; 1 turns it off.
    """

    approximate: ClassVar[bool] = True

    cheap: int = 1
    full: float = 0.5
    denoising: float = 0.4

    def __post_init__(self) -> None:
        checks.number(self, "cheap", high=255, whole=True)
        checks.number(self, "full", high=1)
        checks.share(self, "denoising")

    def fill(self, canvas: Canvas) -> Iterator[int]:
        iterations, size = canvas.sampling.iterations, self.cheap + 1
        usual = int(self.full * len(iterations)) if self.cheap else len(iterations)
        steps = max(2, round(self.denoising * canvas.sampling.steps))
        yield from canvas.fill(iterations[:usual])
        for index in range(usual, len(iterations), size):
            first, *rest = group = iterations[index : index + size]
            within, saved = slice(first.start, group[-1].stop), Context()
            canvas.order[:, within] = canvas.order[:, within].sort().values  # a group is filled in raster order
            canvas.draw(first, canvas.conditions(first.start, record=saved))
            past = saved.without(within.start, within.stop)
            for iteration in rest:
                canvas.draw(iteration, canvas.conditions(iteration.start, within, past=past), steps)
                canvas.count("cheap_passes", 1)
            yield within.stop
