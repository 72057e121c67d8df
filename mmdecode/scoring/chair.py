"""CHAIR: objects that a caption names and its photo lacks. Rohrbach et al., EMNLP 2018, arXiv 1809.02156."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmdecode.errors import MMDecodeError, require
from mmdecode.scoring.benchmark import Benchmark, Column, Tally, Totals, ratio
from mmdecode.scoring.captions import GRAM, by_photo, grams_of, style, style_metrics, with_photos
from mmdecode.scoring.coco import Annotations, listed_objects, object_names
from mmdecode.scoring.entries import Entry, paths
from mmdecode.scoring.synonyms import Synonyms
from mmdecode.scoring.words import Mention, Token


class Chair(Benchmark):
    title = "CHAIR"
    takes = ("synonyms",)
    columns = (
        Column("chair_s", "CHAIRs", -1),
        Column("chair_i", "CHAIRi", -1),
        Column("recall", "Recall", 1),
        Column("length", "Length", 0, "number"),
        Column("repetition", "Repeats", -1),
        Column("cut_off", "Cut off"),
    )
    paired = ("chair_s", "chair_i", "recall")

    @cached_property
    def synonyms(self) -> Synonyms:
        return Synonyms.load(self.settings.synonyms)

    def label(self, entries: Sequence[Entry]) -> list[Entry]:
        entries = with_photos(entries)
        if files := paths(self.settings.labels):
            truth = self._annotations(files, entries)
            entries = [entry for entry in entries if entry.photo in truth.objects]
            listed = [truth.objects[entry.photo or ""] for entry in entries]
            described = {photo: self._classes_in(texts) for photo, texts in truth.captions.items()}
        else:
            # Not by photo, since `cats/1.jpg` and `dogs/1.jpg` have one key.
            listed, described = [*map(_own_objects, entries)], {}
        classes = self._classes_of({name for names in listed for name in names})
        labelled = []
        for entry, names in zip(entries, listed, strict=True):
            present = {classes[name] for name in names if name in classes}
            present |= described.get(entry.photo or "", set())
            labelled.append(replace(entry, label=frozenset(present)))
        return labelled

    def _annotations(self, files: Sequence[Path], entries: Sequence[Entry]) -> Annotations:
        truth = Annotations.read(files, {entry.photo or "" for entry in entries}, ("instances", "captions"))
        require(truth.objects or not truth.captions, "The labels hold only captions. Add COCO's instances file.")
        if lacking := [entry for entry in entries if entry.photo not in truth.objects]:
            if not self.settings.partial or len(lacking) == len(entries):
                raise MMDecodeError(
                    f"The labels do not cover {len(lacking):,} of {len(entries):,} captions' photos; the first is "
                    f"{lacking[0].photo!r} at {lacking[0].record.where}. Are they from another split? "
                    "Pass --partial to score only those covered."
                )
            self.notes.append(f"{len(lacking):,} of {len(entries):,} photos have no labels and are left out.")
        if truth.instances and not truth.objects.keys() <= truth.captions.keys():
            self.notes.append("The labels lack COCO's human captions, which inflates CHAIR. Add the captions file.")
        return truth

    def _classes_of(self, names: set[str]) -> dict[str, str]:
        """The class of each label that the synonym table has. A note tells of the others."""
        classes = {name: found for name in names if (found := self.synonyms.named(name)) is not None}
        if strange := sorted(names - classes.keys()):
            self.notes.append(
                f"{len(strange):,} labels are not in the synonym table and are ignored: {', '.join(strange[:5])}."
            )
        return classes

    def _classes_in(self, captions: Sequence[str]) -> set[str]:
        return {token.word for text in captions for token in self.synonyms.objects(self.synonyms.words(text))}

    def comparable(self, answers: Sequence[Entry], questions: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
        return by_photo(answers, questions)

    def expected(self, entry: Entry) -> list[str]:
        return sorted(entry.label)

    def mentions(self, entry: Entry) -> list[Mention]:
        return self._mentions(entry, self.synonyms.words(entry.answer))

    def _mentions(self, entry: Entry, words: list[Token]) -> list[Mention]:
        return [Mention(start, end, name, name not in entry.label) for name, start, end in self.synonyms.objects(words)]

    def tally(self, entries: Sequence[Entry]) -> list[Tally]:
        return list(map(self._count, entries))

    def _count(self, entry: Entry) -> Tally:
        words = self.synonyms.words(entry.answer)
        return {**self.object_counts(entry, words), **style(entry, words)}

    def object_counts(self, entry: Entry, words: list[Token]) -> Tally:
        mentions = self._mentions(entry, words)
        wrong = sum(mention.hallucinated for mention in mentions)
        return {
            "hallucinating": int(wrong > 0),
            "hallucinated": wrong,
            "mentions": len(mentions),
            "recalled": len({mention.name for mention in mentions if not mention.hallucinated}),
            "objects": len(entry.label),
        }

    def metrics(self, totals: Totals) -> dict[str, Any]:
        return {
            "chair_s": ratio(totals["hallucinating"], totals["captions"]),
            "chair_i": ratio(totals["hallucinated"], totals["mentions"]),
            "recall": ratio(totals["recalled"], totals["objects"]),
            **style_metrics(totals),
            **{key: totals[key] for key in ("mentions", "hallucinated")},
        }


class Growth:
    """A caption's counts as it grows word by word."""

    def __init__(self, chair: Chair, entry: Entry) -> None:
        self.words = chair.synonyms.words(entry.answer)
        # Only an object's name changes the counts of objects. It may undo one: "toilet" makes a "seat" no chair.
        self._steps = [0, *(end for end, token in enumerate(self.words, 1) if token.word in chair.synonyms.classes)]
        tallies = [chair.object_counts(entry, self.words[:end]) for end in self._steps]
        self._counts = {key: np.array([tally[key] for tally in tallies]) for key in tallies[0]}

    @property
    def turns(self) -> list[int]:
        """The lengths at which recall changes."""
        return [self._steps[place + 1] for place in np.flatnonzero(np.diff(self._counts["recalled"]))]

    def at(self, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """The tally of the caption's first words, for each of `lengths`."""
        steps = np.searchsorted(self._steps, lengths, "right") - 1
        words = np.minimum(lengths, len(self.words))
        grams = np.maximum(words - GRAM + 1, 0)
        first_uses: dict[tuple[str, ...], int] = {}
        for place, gram in enumerate(grams_of(self.words)):
            first_uses.setdefault(gram, place)
        distinct = np.searchsorted(list(first_uses.values()), grams)
        objects = {key: counts[steps] for key, counts in self._counts.items()}
        return {**objects, "captions": np.ones_like(words), "words": words, "grams": grams, "repeats": grams - distinct}


def _own_objects(entry: Entry) -> list[str]:
    names = listed_objects(entry)
    require(
        names is not None or entry.label is not None,
        f"{entry} lists no objects. Give COCO's instances and captions files, or an object table, with --labels.",
    )
    return object_names(entry.label if names is None else names, entry.record.where)
