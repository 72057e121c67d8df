"""One row of a comparison: its answers under each seed, and their scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmdecode.scoring.benchmark import Benchmark, Tally
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.intervals import resample


@dataclass
class Answers:
    name: str
    role: str  # "baseline", "method" or "control"
    entries: list[Entry]  # under the first seed
    controls: list[str] = field(default_factory=list)  # names of the sets that it should be judged against
    seconds: float | None = None  # per record; `None` for answers that no model gave here
    about: dict[str, Any] = field(default_factory=dict)
    repeats: list[list[Entry]] = field(default_factory=list)  # under each further seed

    # What `measure` finds.
    tallies: list[Tally] = field(default_factory=list)  # of `entries`
    seed_scores: list[dict[str, Any]] = field(default_factory=list)
    samples: dict[str, Any] = field(default_factory=dict)  # each metric's value in every resample

    @property
    def runs(self) -> list[list[Entry]]:
        return [self.entries, *self.repeats]

    def run(self, number: int) -> list[Entry]:
        """The answers under that seed. A set that was answered once stands for all seeds."""
        return self.runs[number if self.repeats else 0]

    @property
    def scores(self) -> dict[str, Any]:
        return mean_of(self.seed_scores)


def measure(benchmark: Benchmark, sets: Sequence[Answers]) -> None:
    """Score the sets that have no scores yet. A resample holds a photo under all seeds, so seeds add no photos."""
    new = [own for own in sets if not own.seed_scores]
    if not new:
        return
    tallies = [[benchmark.tally(run) for run in own.runs] for own in new]
    samples = iter(resample(benchmark, new[0].entries, [run for runs in tallies for run in runs]))
    for own, runs in zip(new, tallies, strict=True):
        own.tallies = runs[0]
        own.seed_scores = list(map(benchmark.summary, own.runs, runs))
        own.samples = mean_of([next(samples) for _ in runs])


def mean_of(scores: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The mean over seeds of each number or array, within `groups` too."""
    if len(scores) == 1:
        return dict(scores[0])
    mean = {}
    for key, first in scores[0].items():
        values = [own[key] for own in scores if key in own]
        if len(values) < len(scores):
            continue
        if isinstance(first, Mapping):
            mean[key] = mean_of(values)
        else:
            # In this form equal values come back unchanged, so that rounding cannot set equal sets apart.
            shift = sum(value - first for value in values) / len(values)
            mean[key] = first if key == "n" else first + shift
    return mean
