"""AMBER: captions and yes/no questions, judged without a language model. Wang et al., 2023, arXiv 2311.07397.

The official scorer tags nouns with NLTK and also accepts words that spaCy finds similar. This one needs neither:
it tells verbs from nouns by their neighbours, and accepts only the listed words. Nothing is rounded.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mmdecode.errors import MMDecodeError, require
from mmdecode.records import Fields, read_records
from mmdecode.scoring.benchmark import Benchmark, Column, Tally, Totals, classification, confusion, ratio, yes_or_no
from mmdecode.scoring.captions import style, style_metrics
from mmdecode.scoring.coco import object_names
from mmdecode.scoring.entries import Entry, as_question, paths, read_text
from mmdecode.scoring.words import Mention, Token, singular, tokens

_DIMENSIONS = {
    "generative": "generative",
    "discriminative-hallucination": "existence",
    "discriminative-attribute-state": "state",
    "discriminative-attribute-number": "number",
    "discriminative-attribute-action": "action",
    "discriminative-relation": "relation",
    "relation": "relation",
}
_ATTRIBUTES = ("state", "number", "action")

_BEFORE_VERBS = {
    "can",
    "could",
    "may",
    "might",
    "will",
    "would",
    "should",
    "they",
    "we",
    "you",
    "i",
    "he",
    "she",
    "who",
}
_ARTICLES = {"a", "an", "the", "his", "her", "its", "their"}
_AFTER_A_CAN = {"of", "is", "and", "or", "on", "in", "with", "near", "next", "sits", "at", "to", "beside", "that"}


class Scene(NamedTuple):
    present: list[str]
    tempting: list[str]  # absent objects that the scene suggests


class Amber(Benchmark):
    title = "AMBER"
    takes = ("parser", "by_order")
    columns = (
        Column("amber_score", "AMBER", 1),
        Column("chair", "CHAIR", -1),
        Column("cover", "Cover", 1),
        Column("hal", "Hal", -1),
        Column("cog", "Cog", -1),
        Column("length", "Length", 0, "number"),
        Column("accuracy", "Accuracy", 1),
        Column("precision", "Precision", 1),
        Column("recall", "Recall", 1),
        Column("f1", "F1", 1),
        Column("yes_ratio", "Yes"),
        Column("unparsed", "Unparsed", -1, "count"),
    )

    def _file(self, name: str) -> Path:
        """One of AMBER's files: given itself, or in a given folder, or beside a given file."""
        given = paths(self.settings.labels)
        folders = [path if path.is_dir() else path.parent for path in given]
        places = [path for path in given if path.name == name]
        places += [folder / inner / name for folder in folders for inner in ("", "data")]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise MMDecodeError(f"AMBER needs its {name}. Give the folder that holds it with --labels.")
        return found

    @cached_property
    def related(self) -> dict[str, list[str]]:
        path = self._file("relation.json")
        try:
            table = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise MMDecodeError(f"{path} is not valid JSON: {error}.") from None
        require(isinstance(table, dict), f"{path} must map each object to its related words.")
        return {name: object_names(words, f"{path}, {name}") for name, words in table.items()}

    @cached_property
    def vocabulary(self) -> set[str]:
        return {word for name, words in self.related.items() for word in (name, *words)}

    @cached_property
    def safe(self) -> set[str]:
        return set(read_text(self._file("safe_words.txt")).split())

    def label(self, entries: Sequence[Entry]) -> list[Entry]:
        given = [path for path in paths(self.settings.labels) if path.is_file()]
        files = [path for path in given if path.name not in ("relation.json", "safe_words.txt")]
        if not files and all(entry.get("type") and entry.label is not None for entry in entries):
            entries = list(map(_annotation, entries))
        else:
            records = (record for path in files or [self._file("annotations.json")] for record in read_records(path))
            labels = [_annotation(as_question(record, Fields())) for record in records]
            groups = {label.id: label.group for label in labels}
            entries = [replace(entry, group=groups.get(entry.id, "unknown")) for entry in entries]
            entries = self.joined(entries, labels if self.settings.by_order else self.answered_groups(entries, labels))
        if any(entry.group == "generative" for entry in entries):
            require(self.vocabulary and self.safe is not None, "AMBER's relation.json lists no objects.")
            self.notes.append("Captions are scored without the official tagger and word vectors; see docs/scoring.md.")
        return list(entries)

    def groups(self, entry: Entry) -> tuple[str, ...]:
        return ("attribute", entry.group) if entry.group in _ATTRIBUTES else (entry.group,)

    def expected(self, entry: Entry) -> list[str]:
        return sorted(set(entry.label.present)) if isinstance(entry.label, Scene) else []

    def mentions(self, entry: Entry) -> list[Mention]:
        if not isinstance(entry.label, Scene):
            return []
        accepted = self.safe | self._places(entry.label.present).keys()
        words = tokens(entry.answer)
        nouns = ((singular(token.word, self.vocabulary), number) for number, token in enumerate(words))
        return [
            Mention(words[number].start, words[number].end, noun, noun not in accepted)
            for noun, number in nouns
            if noun in self.vocabulary and not _is_verb(words, number)
        ]

    def _places(self, objects: list[str]) -> dict[str, int]:
        """Which of `objects` a word counts for: the first that it is related to, or else the first that it is."""
        pairs = [(word, place) for place, name in enumerate(objects) for word in self.related.get(name, ())]
        return dict(reversed([*pairs, *((name, place) for place, name in enumerate(objects))]))

    def tally(self, entries: Sequence[Entry]) -> list[Tally]:
        return list(map(self._count, entries))

    def _count(self, entry: Entry) -> Tally:
        if not isinstance(entry.label, Scene):
            said = self.says(entry)
            return confusion(None if said is None else not said, not entry.label)  # "no" is the positive class
        mentions = self.mentions(entry)
        present, tempting = map(self._places, entry.label)
        wrong = [mention.name for mention in mentions if mention.hallucinated]
        named = {mention.name for mention in mentions} - self.safe
        return {
            "nouns": len(mentions),
            "hallucinated": len(wrong),
            "hallucinating": int(bool(wrong)),
            "present": len(entry.label.present),
            "covered": len({present[noun] for noun in named & present.keys()}),
            "tempting": len(entry.label.tempting),
            "tempted": len({tempting[noun] for noun in wrong if noun in tempting}),
            **style(entry, tokens(entry.answer)),
        }

    def metrics(self, totals: Totals) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if "captions" in totals:
            metrics["chair"] = ratio(totals["hallucinated"], totals["nouns"])
            metrics["cover"] = ratio(totals["covered"], totals["present"])
            metrics["hal"] = ratio(totals["hallucinating"], totals["captions"])
            metrics["cog"] = ratio(totals["tempted"], totals["tempting"])
            metrics |= style_metrics(totals)
        if "questions" in totals:
            metrics |= classification(totals, totals["positive"])
            metrics["yes_ratio"] = ratio(totals["tn"] + totals["fn"], totals["questions"])
            metrics["unparsed"] = totals["unparsed"]
        if "captions" in totals and "questions" in totals:
            metrics["amber_score"] = (1 - metrics["chair"] + metrics["f1"]) / 2
        return metrics


def _annotation(entry: Entry) -> Entry:
    group = _DIMENSIONS.get(str(entry.get("type")))
    if group is None:
        raise MMDecodeError(f"{entry} is not one of AMBER's annotations: its type is {entry.get('type')!r}.")
    if group != "generative":
        return replace(entry, group=group, label=yes_or_no(entry))
    lists = (object_names(names or [], entry.record.where) for names in (entry.label, entry.get("hallu")))
    return replace(entry, group=group, label=Scene(*lists))


def _is_verb(words: Sequence[Token], number: int) -> bool:
    """Several of AMBER's objects are verbs too: "can be seen", "they watch", "to watch the game"."""
    before = words[number - 1].word.lower() if number else ""
    after = words[number + 1].word.lower() if number + 1 < len(words) else "."
    if before in _ARTICLES:
        return False
    if words[number].word == "can":
        return after.isalpha() and after not in _AFTER_A_CAN
    return before in _BEFORE_VERBS or after in _ARTICLES
