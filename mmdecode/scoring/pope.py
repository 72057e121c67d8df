"""POPE: is there such an object in the image? Li et al., EMNLP 2023, arXiv 2305.10355."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import numpy as np

from mmdecode.errors import MMDecodeError, require
from mmdecode.records import Fields, read_records
from mmdecode.scoring import yesno
from mmdecode.scoring.benchmark import Benchmark, Column, Tally, Totals, classification, confusion, ratio, yes_or_no
from mmdecode.scoring.entries import Entry, as_question, paths
from mmdecode.utils.ranking import auroc

_VARIANTS = ("adversarial", "random", "popular")  # in the order of LLaVA's offsets
_OFFSET = 10_000_000
_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")


class Pope(Benchmark):
    title = "POPE"
    takes = ("parser", "by_order")
    columns = (
        Column("accuracy", "Accuracy", 1),
        Column("f1", "F1", 1),
        Column("precision", "Precision", 1),
        Column("recall", "Recall", 1),
        Column("yes_ratio", "Yes"),
        Column("auroc", "AUROC", 1),
        Column("unparsed", "Unparsed", -1, "count"),
    )
    totals = (Column("mean_f1", "Mean F1", 1),)

    def label(self, entries: Sequence[Entry]) -> list[Entry]:
        entries = [replace(entry, group=_variant(entry)) for entry in entries]
        if files := paths(self.settings.labels):
            labels = [label for path in files for label in self._labels(path)]
            if _has_offsets(entries, labels):
                entries = list(map(_without_offset, entries))
            entries = self.joined(entries, labels)
        else:
            entries = _apart_by_file(entries)
        return [replace(entry, label=yes_or_no(entry)) for entry in entries]

    def groups(self, entry: Entry) -> tuple[str, ...]:
        """VLMEvalKit keeps a question once, and lists the variants that share it."""
        listed = entry.group.split(",")
        return tuple(listed) if set(listed) <= set(_VARIANTS) else super().groups(entry)

    def subject(self, entry: Entry) -> tuple[str, ...] | None:
        """A group may be just a file's name, and two systems' files still answer the same questions."""
        return super().subject(replace(entry, group=_variant(entry) or str(entry.get("category") or "")))

    def comparable(self, answers: Sequence[Entry], questions: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
        # A file's name is no variant, and would keep the answers of one from the questions of another.
        asked = [
            entry if set(entry.group.split(",")) <= set(_VARIANTS) else replace(entry, group="") for entry in questions
        ]
        given = [replace(entry, group=_variant(entry)) for entry in answers]
        if _has_offsets(given, asked):
            return list(map(_without_offset, given)), asked
        return given, list(map(_without_offset, asked)) if _has_offsets(asked, given) else asked

    def _labels(self, path: Path) -> list[Entry]:
        fields = Fields(label=self.settings.fields.label)
        files = [file for file in sorted(path.iterdir()) if _holds_labels(file, fields)] if path.is_dir() else [path]
        labels = [as_question(record, fields) for file in files for record in read_records(file)]
        require(labels, f"{path} holds no questions labelled yes or no.")
        return [replace(label, label=yes_or_no(label), group=_variant(label)) for label in labels]

    def tally(self, entries: Sequence[Entry]) -> list[Tally]:
        return [confusion(self.says(entry), entry.label) for entry in entries]

    def metrics(self, totals: Totals) -> dict[str, Any]:
        # lmms-eval leaves the answers that it cannot read out of recall.
        positives = totals["tp"] + totals["fn"] if self.settings.parser == "lmms-eval" else totals["positive"]
        return {
            **classification(totals, positives),
            "yes_ratio": ratio(totals["tp"] + totals["fp"], totals["questions"]),
            **{key: totals[key] for key in ("unparsed", "tp", "fp", "tn", "fn")},
        }

    def scores(self, entries: Sequence[Entry], tallies: Sequence[Tally]) -> dict[str, Any]:
        scores, margins = super().scores(entries, tallies), [entry.margin for entry in entries]
        if None not in margins and len({entry.label for entry in entries}) == 2:
            scores["auroc"] = auroc(np.array(margins), np.array([entry.label for entry in entries]))
        return scores

    def summary(self, entries: Sequence[Entry], tallies: Sequence[Tally]) -> dict[str, Any]:
        summary = super().summary(entries, tallies)
        if len(groups := summary.get("groups", {})) > 1:
            summary["mean_f1"] = fmean(scores["f1"] for scores in groups.values())
        return summary


def _variant(entry: Entry) -> str:
    """One variant, or several with commas between them."""
    listed = set(re.findall("[a-z]+", str(entry.get("category") or "").lower()))
    if listed and listed <= set(_VARIANTS):
        return ",".join(sorted(listed))
    for name in (str(entry.get("category") or ""), PurePath(entry.origin).stem):
        if len(named := set(re.findall("[a-z]+", name.lower())) & set(_VARIANTS)) == 1:
            return named.pop()
    return ""


def _apart_by_file(entries: list[Entry]) -> list[Entry]:
    """Files of one variant, such as COCO's and GQA's, are still scored apart."""
    origins = {entry.origin for entry in entries}
    if len(origins) <= len({entry.group for entry in entries}):
        return entries
    stems = {origin: PurePath(origin).stem for origin in origins}
    names = stems if len(set(stems.values())) == len(origins) else {origin: origin for origin in origins}
    return [replace(entry, group=str(entry.get("category") or names[entry.origin])) for entry in entries]


def _holds_labels(path: Path, fields: Fields) -> bool:
    """Whether its first record is labelled yes or no, and has no answer."""
    if path.suffix.lower() not in _TABLES or _is_coco(path):
        return False
    with suppress(MMDecodeError):
        if first := next(read_records(path), None):
            return fields.get(first, "answer") is None and yesno.truth(fields.get(first, "label")) is not None
    return False


def _is_coco(path: Path) -> bool:
    """COCO's own annotations often lie beside POPE's, and take long to open."""
    return path.name.startswith(("instances", "captions", "person_keypoints"))


def _has_offsets(entries: Sequence[Entry], labels: Sequence[Entry]) -> bool:
    """LLaVA numbers the three variants in one file, from 1, 10,000,001 and 20,000,001."""

    def blocks(side: Sequence[Entry]) -> set[int]:
        return {int(entry.id) // _OFFSET if entry.id and entry.id.isdecimal() else -1 for entry in side}

    used = blocks(entries)
    return blocks(labels) == {0} and used != {0} and used <= {0, 1, 2}


def _without_offset(entry: Entry) -> Entry:
    block, number = divmod(int(entry.id or 0), _OFFSET)
    return replace(entry, id=str(number), group=_VARIANTS[block])
