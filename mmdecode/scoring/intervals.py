"""A paired bootstrap over photos: every set of answers is scored on the same resamples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmdecode.scoring.benchmark import Benchmark, Tally
from mmdecode.scoring.entries import Entry

CONFIDENCE = 0.95
RESAMPLES = 2000
FEW_PHOTOS = 30
TOO_NARROW = f"With fewer than {FEW_PHOTOS} photos, bootstrap intervals come out too narrow."

_BLOCK = 100  # resamples drawn at a time, which bounds memory


def resample(benchmark: Benchmark, entries: Sequence[Entry], sets: Sequence[Sequence[Tally]]) -> list[dict[str, Any]]:
    """For each set of tallies of `entries`, each metric's value in every resample."""
    columns = list({(number, key): None for number, tallies in enumerate(sets) for tally in tallies for key in tally})
    column = {name: number for number, name in enumerate(columns)}
    counts = np.zeros((len(entries), len(columns)))
    for number, tallies in enumerate(sets):
        for row, tally in zip(counts, tallies, strict=True):
            row[[column[number, key] for key in tally]] = list(tally.values())
    totals: list[dict[str, Any]] = [defaultdict(int) for _ in sets]
    for (number, key), values in zip(columns, resampled_sums(benchmark, entries, counts).T, strict=True):
        totals[number][key] = values
    return list(map(benchmark.metrics, totals))


def resampled_sums(benchmark: Benchmark, entries: Sequence[Entry], counts: np.ndarray) -> np.ndarray:
    """From [entries, columns] to [resamples, columns]. Every call about the same entries draws the same resamples."""
    groups: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        groups[benchmark.unit(entry)].add(entry.group)
    place = {unit: number for number, unit in enumerate(groups)}
    by_photo = np.zeros((len(place), counts.shape[1]))
    np.add.at(by_photo, [place[benchmark.unit(entry)] for entry in entries], counts)
    # Where each photo belongs to one group, as in MME, the groups keep their sizes.
    apart = all(len(own) == 1 for own in groups.values())
    strata = defaultdict(list)
    for unit, own in groups.items():
        strata[min(own) if apart else ""].append(place[unit])
    generator = np.random.default_rng(0)
    sums = np.zeros((RESAMPLES, counts.shape[1]))
    for rows in strata.values():
        chances, stratum = np.full(len(rows), 1 / len(rows)), by_photo[rows]
        for start in range(0, RESAMPLES, _BLOCK):
            sums[start : start + _BLOCK] += generator.multinomial(len(rows), chances, _BLOCK) @ stratum
    return sums


def interval(values: Any) -> dict[str, float]:
    low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return {"low": float(low), "high": float(high)}


def intervals(benchmark: Benchmark, samples: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Those of the metrics that tables show."""
    keys = [column.key for column in benchmark.all_columns()]
    return {key: interval(samples[key]) for key in keys if key in samples}


def intervals_by_group(benchmark: Benchmark, entries: Sequence[Entry], tallies: Sequence[Tally]) -> dict[str, Any]:
    """For one set of answers: its `intervals`, and its `group_intervals` if it has groups."""

    def of(places: Sequence[int]) -> dict[str, dict[str, float]]:
        (samples,) = resample(benchmark, [entries[n] for n in places], [[tallies[n] for n in places]])
        return intervals(benchmark, samples)

    groups = {group: of(places) for group, places in benchmark.members(entries).items()}
    return {"intervals": of(range(len(entries))), **({"group_intervals": groups} if groups else {})}
