"""The report's photos, each with what the sets said about it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mmdecode.scoring.benchmark import Benchmark
from mmdecode.scoring.claims import Claim, claims
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.sets import Answers
from mmdecode.scoring.words import Mention
from mmdecode.utils.pages import thumbnail

_QUESTIONS_SHOWN = 18  # per photo: POPE's three variants


class Piece(NamedTuple):
    """A stretch of a caption within which no mark begins or ends."""

    text: str
    mention: Mention | None
    doubtful: bool
    ending: list[Claim]  # the doubtful claims whose words end with it


def cards(benchmark: Benchmark, sets: Sequence[Answers], limit: int) -> list[dict[str, Any]]:
    """The photos on which the methods' scores differ most from the baseline's come first."""
    questions, by_photo = sets[0].entries, defaultdict(list)
    for number, entry in enumerate(questions):
        by_photo[benchmark.unit(entry)].append(number)

    def differing(number: int) -> int:
        outcomes = [_outcome(benchmark, own.entries[number]) for own in sets if own.role != "control"]
        return sum(outcome != outcomes[0] for outcome in outcomes)

    interest = list(map(differing, range(len(questions))))
    found = []
    for numbers in sorted(by_photo.values(), key=lambda numbers: -sum(interest[number] for number in numbers))[:limit]:
        first = questions[numbers[0]]
        asked = [number for number in numbers if isinstance(questions[number].label, bool)]
        shown = sorted(sorted(asked, key=lambda number: -interest[number])[:_QUESTIONS_SHOWN])
        card = {
            "name": Path(first.image).name if isinstance(first.image, str) else first.photo or first.record.where,
            "picture": thumbnail(first.image),
            "captions": [_captions(benchmark, sets, number) for number in numbers if number not in asked],
            "questions": [
                (questions[number], [(own.entries[number], benchmark.says(own.entries[number])) for own in sets])
                for number in shown
            ],
            "hidden": len(asked) - len(shown),
        }
        found.append(card)
    return found


def _outcome(benchmark: Benchmark, entry: Entry) -> object:
    if isinstance(entry.label, bool):
        return benchmark.says(entry)
    return {mention.name for mention in benchmark.mentions(entry) if mention.hallucinated}


def _captions(benchmark: Benchmark, sets: Sequence[Answers], number: int) -> dict[str, Any]:
    """Sets that wrote the same caption, with the same doubts, share a row."""
    writers = defaultdict(list)
    for own in sets:
        entry = own.entries[number]
        writers[entry.answer, claims(entry, "doubtful"), claims(entry, "withheld")].append(own)
    rows = [
        {
            "sets": same,
            "pieces": _pieces(answer, benchmark.mentions(same[0].entries[number]), doubtful),
            "withheld": withheld,
            "tally": same[0].tallies[number],
        }
        for (answer, doubtful, withheld), same in writers.items()
    ]
    return {"expected": benchmark.expected(sets[0].entries[number]), "rows": rows}


def _pieces(text: str, mentions: Sequence[Mention], doubtful: Sequence[Claim]) -> list[Piece]:
    """The benchmark's marks and the method's may overlap in any way, so the text is cut at the ends of both."""
    spans: list[Mention | Claim] = [*mentions, *doubtful]
    cuts = sorted({0, len(text), *(span.start for span in spans), *(span.end for span in spans)})
    pieces = []
    for start, end in pairwise(cuts):
        mention = next((own for own in mentions if own.start <= start < own.end), None)
        covering = [claim for claim in doubtful if claim.start <= start < claim.end]
        ending = [claim for claim in covering if claim.end == end]
        pieces.append(Piece(text[start:end], mention, bool(covering), ending))
    return pieces
