"""MME: two yes/no questions per image, in fourteen subtasks. Fu et al., 2023, arXiv 2306.13394."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from mmdecode.errors import require
from mmdecode.records import Fields, read_records
from mmdecode.scoring.benchmark import Benchmark, Column, Tally, Totals, ratio, yes_or_no
from mmdecode.scoring.entries import Entry, as_question, paths, photo_key

_HALLUCINATION = ("existence", "count", "position", "color")
_TOTALS = {
    "hallucination": _HALLUCINATION,
    "perception": (*_HALLUCINATION, "posters", "celebrity", "scene", "landmark", "artwork", "ocr"),
    "cognition": ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"),
}
_SUBTASKS = {*_TOTALS["perception"], *_TOTALS["cognition"]}


class Mme(Benchmark):
    title = "MME"
    takes = ("parser", "by_order")
    columns = (
        Column("score", "Score", 1, "number"),
        Column("accuracy", "Accuracy", 1),
        Column("accuracy_plus", "Accuracy+", 1),
        Column("yes_ratio", "Yes"),
        Column("unparsed", "Unparsed", -1, "count"),
    )
    totals = tuple(Column(key, key.title(), 1, "number") for key in _TOTALS)

    def label(self, entries: Sequence[Entry]) -> list[Entry]:
        entries = list(map(_placed, entries))
        if files := paths(self.settings.labels):
            fields = Fields(label=self.settings.fields.label)
            labels = [_placed(as_question(record, fields)) for path in files for record in read_records(path)]
            labels = [replace(label, label=yes_or_no(label)) for label in labels]
            entries = self.joined(entries, self.answered_groups(entries, labels))
        entries = [replace(entry, label=yes_or_no(entry), group=entry.group or "all") for entry in entries]
        sizes = Counter(map(self.unit, entries))
        for entry in entries:
            require(entry.photo, f"{entry} names no image, so its pair cannot be found. Pass --image-field.")
            size = sizes[self.unit(entry)]
            require(
                size == 2 or (size == 1 and self.settings.partial),
                f"MME asks two questions of each image, and {entry.photo!r} in {entry.group} has {size}: see {entry}."
                + (" Pass --partial to score the complete pairs." if size == 1 else ""),
            )
        paired = [entry for entry in entries if sizes[self.unit(entry)] == 2]
        require(paired, "No image has both of its questions answered.")
        if len(paired) < len(entries):
            self.notes.append(f"{len(entries) - len(paired):,} images have only one answer and are left out.")
        return paired

    def comparable(self, answers: Sequence[Entry], questions: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
        return list(map(_placed, answers)), list(questions)

    def unit(self, entry: Entry) -> str:
        return f"{entry.group}/{entry.photo}"

    def tally(self, entries: Sequence[Entry]) -> list[Tally]:
        said = list(map(self.says, entries))
        right: dict[str, int] = defaultdict(int)
        for entry, answer in zip(entries, said, strict=True):
            right[self.unit(entry)] += answer == entry.label
        return [
            {
                f"questions/{entry.group}": 1,
                f"right/{entry.group}": int(answer == entry.label),
                f"both/{entry.group}": int(right[self.unit(entry)] == 2),
                "yes": int(answer is True),
                "unparsed": int(answer is None),
            }
            for entry, answer in zip(entries, said, strict=True)
        ]

    def metrics(self, totals: Totals) -> dict[str, Any]:
        subtasks = [key.partition("/")[2] for key in totals if key.startswith("questions/")]
        points = {
            name.lower(): 100 * ratio(totals[f"right/{name}"] + totals[f"both/{name}"], totals[f"questions/{name}"])
            for name in subtasks
        }
        questions, right, both = (
            sum(totals[f"{key}/{name}"] for name in subtasks) for key in ("questions", "right", "both")
        )
        return {
            "score": sum(points.values()),
            **{
                name: sum(points[part] for part in parts)
                for name, parts in _TOTALS.items()
                if set(parts) <= set(points)
            },
            "accuracy": ratio(right, questions),
            "accuracy_plus": ratio(both, questions),
            "yes_ratio": ratio(totals["yes"], questions),
            "unparsed": totals["unparsed"],
        }


def _placed(entry: Entry) -> Entry:
    """LLaVA's and lmms-eval's ids are image paths, which occur twice; the question tells the two apart."""
    image = entry.id if entry.id and "/" in entry.id else entry.image
    folders = PurePosixPath(image.replace("\\", "/")).parts[:-1] if isinstance(image, str) else ()
    names = (*folders[::-1], PurePosixPath(entry.origin).stem)
    subtask = (
        entry.get("category") or entry.get("subtask") or next((name for name in names if name.lower() in _SUBTASKS), "")
    )
    subtask = str(subtask).strip()
    return replace(entry, id=None, photo=photo_key(image), group="OCR" if subtask.lower() == "ocr" else subtask.lower())
