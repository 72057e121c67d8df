"""What every benchmark provides: labels for entries, counts per answer, and metrics from the counts' totals.

Metrics depend on the totals alone, so that one definition gives both a score and its resampled intervals.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mmdecode.errors import require
from mmdecode.records import Fields
from mmdecode.scoring import yesno
from mmdecode.scoring.entries import Entry, PathLike, Paths
from mmdecode.scoring.join import gist, join
from mmdecode.scoring.words import Mention

Tally = dict[str, float]
Totals = Mapping[str, Any]  # numbers, or arrays of one number per resample; a missing key is 0

_UNITS = {  # scale, decimals, suffix
    "rate": (100, 1, ""),
    "count": (1, 0, ""),
    "number": (1, 1, ""),
    "fine": (1, 3, ""),
    "times": (1, 2, "x"),
    "bytes": (2**-20, 1, ""),
}


class Column(NamedTuple):
    key: str
    title: str
    better: int = 0  # 1 if higher is better, -1 if lower is
    unit: str = "rate"

    @property
    def shows_interval(self) -> bool:
        """Only a score that can be better or worse does."""
        return bool(self.better) and self.unit != "count"

    def show(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return "-"
        scale, digits, suffix = _UNITS[self.unit]
        return f"{scale * value:{sign}z,.{digits}f}{suffix}"


@dataclass(frozen=True)
class Settings:
    labels: Paths = None
    synonyms: PathLike | None = None
    parser: str | None = None
    images: PathLike | None = None
    clip_model: PathLike | None = None
    device: str | None = None
    partial: bool = False
    by_order: bool = False
    fields: Fields = field(default_factory=Fields)


class Benchmark(ABC):
    title: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]  # the first that a score has is its headline
    totals: ClassVar[tuple[Column, ...]] = ()  # scores of several groups together
    paired: ClassVar[tuple[str, ...]] = ()  # scores to read side by side, and whose relative changes are given
    takes: ClassVar[tuple[str, ...]]  # which of the optional settings apply

    def __init__(self, settings: Settings) -> None:
        for name in ("synonyms", "parser", "images", "clip_model", "device", "by_order"):
            require(
                name in self.takes or not getattr(settings, name),
                f"--{name.replace('_', '-')} does not apply to {self.title}.",
            )
        self.settings = settings
        self.notes: list[str] = []  # what a reader of the scores should know
        self._parse = yesno.parser(settings.parser or "default")

    @classmethod
    def all_columns(cls) -> tuple[Column, ...]:
        return *cls.columns, *cls.totals

    @abstractmethod
    def label(self, entries: Sequence[Entry]) -> list[Entry]:
        """The entries with their truth and group, in order. They need not have answers yet."""

    @abstractmethod
    def tally(self, entries: Sequence[Entry]) -> list[Tally]: ...

    @abstractmethod
    def metrics(self, totals: Totals) -> dict[str, Any]: ...

    def mentions(self, entry: Entry) -> list[Mention]:
        """The objects that a caption names."""
        return []

    def expected(self, entry: Entry) -> list[str]:
        """The objects that a caption should name."""
        return []

    def unit(self, entry: Entry) -> str:
        """Answers about one photo are not independent, so they are resampled together."""
        return entry.photo or f"{entry.record.where}, record {entry.number}"

    def subject(self, entry: Entry) -> tuple[str, ...] | None:
        """What is equal for two answers to one question. Any two captions of a photo count as that."""
        if not isinstance(entry.label, bool):
            return (entry.photo,) if entry.photo else None
        if self.settings.labels:  # the join has given each label one answer
            return None
        about, asked = entry.photo or entry.id, gist(entry.question) or entry.id
        return (entry.group, about, asked) if about and asked else None

    def comparable(self, answers: Sequence[Entry], questions: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
        """Another project's answers and labelled questions, in the form in which they can be joined."""
        return list(answers), list(questions)

    def groups(self, entry: Entry) -> tuple[str, ...]:
        return (entry.group,) if entry.group else ()

    def says(self, entry: Entry) -> bool | None:
        return self._parse(entry.answer, entry.question, entry.label)

    def members(self, entries: Sequence[Entry]) -> dict[str, list[int]]:
        """The places of each group's entries."""
        members: dict[str, list[int]] = defaultdict(list)
        for number, entry in enumerate(entries):
            for group in self.groups(entry):
                members[group].append(number)
        return members

    def summary(self, entries: Sequence[Entry], tallies: Sequence[Tally]) -> dict[str, Any]:
        """The scores of all entries, and of each group under `groups`."""
        scores = self.scores(entries, tallies)
        groups = {
            group: self.scores([entries[number] for number in own], [tallies[number] for number in own])
            for group, own in self.members(entries).items()
        }
        return {**scores, "groups": groups} if groups else scores

    def scores(self, entries: Sequence[Entry], tallies: Sequence[Tally]) -> dict[str, Any]:
        metrics = self.metrics(total(tallies))
        return {"n": len(entries), **{key: np.asarray(value).item() for key, value in metrics.items()}}

    def joined(self, entries: Sequence[Entry], labels: Sequence[Entry]) -> list[Entry]:
        labelled = join(entries, labels, partial=self.settings.partial, by_order=self.settings.by_order)
        if len(labelled) < len(entries):
            self.notes.append(
                f"{len(entries) - len(labelled):,} of {len(entries):,} records have no label and are left out."
            )
        if len(labelled) < len(labels):
            self.notes.append(f"Only {len(labelled):,} of the {len(labels):,} labelled questions are scored.")
        return labelled

    def answered_groups(self, entries: Sequence[Entry], labels: Sequence[Entry]) -> list[Entry]:
        """The labels of the groups that were attempted, for benchmarks whose parts are run alone."""
        attempted = {entry.group for entry in entries}
        if not all(attempted) or not attempted & {label.group for label in labels}:
            return list(labels)
        if skipped := sorted({label.group for label in labels} - attempted):
            self.notes.append(f"No answers for: {', '.join(skipped)}.")
        return [label for label in labels if label.group in attempted]


def yes_or_no(entry: Entry) -> bool:
    require(entry.label is not None, f"{entry} has no label. Give the labels with --labels, or --label-field.")
    label = yesno.truth(entry.label)
    require(label is not None, f"{entry}: the label must be yes or no, not {entry.label!r:.40}.")
    return bool(label)


def total(tallies: Iterable[Tally]) -> Tally:
    totals: Tally = defaultdict(int)
    for tally in tallies:
        for key, count in tally.items():
            totals[key] += count
    return totals


def ratio(part: Any, whole: Any) -> Any:
    """0 where there is nothing to divide by."""
    return part / np.where(whole == 0, 1, whole)


def confusion(said: bool | None, label: bool) -> Tally:
    """Counts for one answer, with True as the positive class."""
    outcome = "unparsed" if said is None else ("t" if said == label else "f") + ("p" if said else "n")
    return {"questions": 1, "positive": int(label), outcome: 1}


def classification(totals: Totals, positives: Any) -> dict[str, Any]:
    """An unparsed answer is wrong, and is a prediction of neither class."""
    hits, claimed = totals["tp"], totals["tp"] + totals["fp"]
    return {
        "accuracy": ratio(hits + totals["tn"], totals["questions"]),
        "precision": ratio(hits, claimed),
        "recall": ratio(hits, positives),
        "f1": ratio(2 * hits, claimed + positives),
    }
