"""Repeating a comparison's sets over seeds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmdecode.api.registry import builtin
from mmdecode.errors import require
from mmdecode.jobs.compare_sets import OPTIONS, Contender

Seeds = int | Iterable[int] | None

MOST_RUNS = 256  # each holds files open until the comparison ends

# Built-in methods whose answers take nothing from the seed. Any other is repeated, which costs only time.
UNSEEDED = frozenset(
    {
        *("damro", "deco", "dola", "icd", "m3id", "opera", "revisit"),
        *("iava", "only", "pai", "verify", "vista"),
        *("divprune", "evict", "fastv", "mustdrop", "patchmerge", "pooldrop", "pyramiddrop", "stridedrop"),
        *("tiledrop", "visionzip", "zipvl"),
        *("draftmodel", "msd", "ngram"),
    }
)


@dataclass(frozen=True)
class Repeat:
    """One set under one seed."""

    contender: Contender
    seed: int | None
    file: Path


def listed(seeds: Seeds, first: int | None) -> list[int]:
    """A number counts the seeds from `first` on."""
    if seeds is None:
        return []
    require(first is not None, "Repeats need a fixed seed to resume by. Leave out seed=None.")
    if isinstance(seeds, int):
        require(0 < seeds <= MOST_RUNS, f"seeds must be a count from 1 to {MOST_RUNS}, or a list, not {seeds}.")
        return [(first or 0) + number for number in range(seeds)]
    given = list(seeds) if isinstance(seeds, Iterable) else []
    is_whole = given and all(type(seed) is int for seed in given)
    require(is_whole, f"seeds must be a count or a list of whole numbers, not {seeds!r}.")
    require(len(set(given)) == len(given), f"A seed is given twice in {given}.")
    return given


def may_vary(contender: Contender) -> bool:
    """False only if the seed is known to play no part. A subclass or a logits processor could use it."""
    steady = {kind for name, kind in builtin().items() if name in UNSEEDED}
    is_known = contender.options.keys() <= OPTIONS.keys() and all(type(own) in steady for own in contender.methods)
    return contender.samples or not is_known


def repeats(contender: Contender, file: Path, seeds: Sequence[int], usual: int | None) -> list[Repeat]:
    """The usual seed keeps the plain file name, so that a comparison without repeats can be extended."""
    own: Sequence[int | None] = seeds if seeds and may_vary(contender) else [usual]
    return [Repeat(contender, seed, file if seed == usual else file.with_suffix(f".seed{seed}.jsonl")) for seed in own]
