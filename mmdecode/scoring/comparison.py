"""Several sets of answers to the same questions: scores, paired differences and costs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from mmdecode.errors import require
from mmdecode.scoring.benchmark import Benchmark
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.intervals import CONFIDENCE, FEW_PHOTOS, RESAMPLES, TOO_NARROW, interval, intervals
from mmdecode.scoring.mme import Mme
from mmdecode.scoring.pope import Pope
from mmdecode.scoring.sets import Answers, measure

_MEANS = ("new_tokens", "passes", "visual_tokens_kept", "prompt_cache_bytes")


def with_yes_bias(benchmark: Benchmark, sets: Sequence[Answers]) -> list[Answers]:
    """Adds, for each method, the baseline with its threshold moved until it says yes as often as that method.

    A method that does no better than this has only shifted the answers (Yin et al., arXiv 2504.10020).
    """
    baseline = sets[0]
    if not isinstance(benchmark, Pope | Mme) or any(entry.margin is None for run in baseline.runs for entry in run):
        return list(sets)

    def yeses(own: Answers, seeds: int) -> tuple[int, ...]:
        return tuple(sum(benchmark.says(entry) is True for entry in own.run(seed)) for seed in range(seeds))

    biased: dict[tuple[int, ...], Answers] = {}
    for own in sets:
        seeds = max(len(own.runs), len(baseline.runs))
        counts = yeses(own, seeds)
        if own.role != "method" or counts == yeses(baseline, seeds):
            continue
        if counts not in biased:
            first, *repeats = (_saying_yes(baseline.run(seed), count) for seed, count in enumerate(counts))
            biased[counts] = Answers(f"yes-bias as {own.name}", "control", first, repeats=repeats)
        own.controls.append(biased[counts].name)
    return [*sets, *biased.values()]


def _saying_yes(entries: Sequence[Entry], count: int) -> list[Entry]:
    """Yes to the `count` questions with the highest margins."""
    ranks = np.argsort(np.argsort(-np.array([entry.margin for entry in entries], float), kind="stable"))
    return [replace(entry, answer="Yes" if rank < count else "No") for entry, rank in zip(entries, ranks, strict=True)]


def analyse(benchmark: Benchmark, sets: Sequence[Answers], reference: str | None = None) -> dict[str, Any]:
    """The first set is the baseline, and by default the reference. All hold the same questions in the same order."""
    for name, count in Counter(own.name for own in sets).items():
        require(count == 1, f"{name!r} is the name of a control that the comparison adds. Name your set otherwise.")
    measure(benchmark, sets)
    baseline, named = sets[0], {own.name: own for own in sets}
    reference = reference or baseline.name
    photos = list(dict.fromkeys(map(benchmark.unit, baseline.entries)))
    if len(photos) < FEW_PHOTOS:
        benchmark.notes.append(TOO_NARROW)
    if not all(entry.photo for entry in baseline.entries):
        benchmark.notes.append("Questions that name no photo are resampled one by one, which can narrow intervals.")
    rows = []
    for own in sets:
        others = [named[name] for name in (baseline.name, reference, *own.controls) if name != own.name]
        rows.append({**_row(benchmark, own, others), "cost": _cost(own, baseline)})
    return {
        "n": len(baseline.entries),
        "headline": next(column.key for column in benchmark.columns if column.key in baseline.samples),
        "reference": reference,
        "sets": rows,
        "bootstrap": {"confidence": CONFIDENCE, "resamples": RESAMPLES},
        "photos": photos,
    }


def _row(benchmark: Benchmark, own: Answers, others: Sequence[Answers]) -> dict[str, Any]:
    row = {
        "name": own.name,
        "role": own.role,
        **own.about,
        "controls": own.controls,
        "scores": own.scores,
        "intervals": intervals(benchmark, own.samples),
        "differences": {other.name: _differences(benchmark, own, other) for other in others},
    }
    if benchmark.paired:
        row["relative"] = {other.name: _relative_changes(benchmark, own, other) for other in others}
    if own.repeats:
        keys = [column.key for column in benchmark.all_columns() if column.key in row["scores"]]
        row["spread"] = {key: stdev(scores[key] for scores in own.seed_scores) for key in keys}
        row["seed_scores"] = own.seed_scores
    return row


def _differences(benchmark: Benchmark, own: Answers, other: Answers) -> dict[str, dict[str, float]]:
    mine, theirs = own.scores, other.scores
    keys = [column.key for column in benchmark.all_columns()]
    return {
        key: {"value": mine[key] - theirs[key], **interval(own.samples[key] - other.samples[key])}
        for key in keys
        if key in own.samples and key in other.samples
    }


def _relative_changes(benchmark: Benchmark, own: Answers, other: Answers) -> dict[str, dict[str, float]]:
    """As a share of the other's score. There is none where that is 0, in any resample."""
    mine, theirs = own.scores, other.scores
    return {
        key: {"value": mine[key] / theirs[key] - 1, **interval(own.samples[key] / other.samples[key] - 1)}
        for key in benchmark.paired
        if theirs[key] and np.all(other.samples[key])
    }


def _cost(own: Answers, baseline: Answers) -> dict[str, Any]:
    """Means over the records and seeds. What answers from elsewhere cost does not compare."""
    if "answers" not in own.about or own.about.get("imported"):
        return {}
    stats = [entry.record.fields["stats"] for run in own.runs for entry in run]
    counts: Counter[str] = Counter()
    for each in stats:
        counts.update(each["counts"])
    seeds = range(max(len(own.runs), len(baseline.runs)))
    pairs = [pair for seed in seeds for pair in zip(own.run(seed), baseline.run(seed), strict=True)]
    return {
        **({} if own.seconds is None else {"seconds": own.seconds}),
        **({"speed": baseline.seconds / own.seconds} if baseline.seconds and own.seconds else {}),
        "changed": fmean(mine.answer != other.answer for mine, other in pairs),
        **{key: fmean(each[key] for each in stats) for key in _MEANS},
        "counts": {event: round(count / len(own.runs)) for event, count in counts.items()},
    }
