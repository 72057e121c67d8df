"""A comparison as one HTML file, with no scripts and nothing to fetch."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmdecode.errors import ImageError
from mmdecode.scoring.benchmark import Benchmark
from mmdecode.scoring.comparison import Answers
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.plot import scatter
from mmdecode.scoring.tables import COSTS, headline, present, verdict
from mmdecode.utils.images import open_image

SIGNATURE = b'<meta name="generator" content="mmdecode'
_THUMBNAIL = (400, 400)
_QUESTIONS_SHOWN = 18  # per photo: POPE's three variants


def render(result: Mapping[str, Any], benchmark: Benchmark, sets: Sequence[Answers], gallery: int) -> str:
    environment = Environment(
        loader=PackageLoader("mmdecode.scoring", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    rows, spoken = result["sets"], [own for own in sets if "answers" in own.about]
    return environment.get_template("report.html.jinja").render(
        result,
        title=benchmark.title,
        columns=present(benchmark.columns, [row["scores"] for row in rows]),
        costs=present(COSTS, [row["cost"] for row in rows]),
        main=headline(result),
        verdict=verdict,
        plot=scatter(rows, headline(result)),
        spoken=spoken,
        cards=_cards(benchmark, spoken, gallery),
    )


def _cards(benchmark: Benchmark, sets: Sequence[Answers], limit: int) -> list[dict[str, Any]]:
    """The photos on which the methods' scores differ most from the baseline's come first."""
    questions, by_photo = sets[0].entries, defaultdict(list)
    for number, entry in enumerate(questions):
        by_photo[benchmark.unit(entry)].append(number)

    def differing(number: int) -> int:
        outcomes = [_outcome(benchmark, own.entries[number]) for own in sets if own.role != "control"]
        return sum(outcome != outcomes[0] for outcome in outcomes)

    interest = list(map(differing, range(len(questions))))
    cards = []
    for numbers in sorted(by_photo.values(), key=lambda numbers: -sum(interest[number] for number in numbers))[:limit]:
        first = questions[numbers[0]]
        asked = [number for number in numbers if isinstance(questions[number].label, bool)]
        shown = sorted(sorted(asked, key=lambda number: -interest[number])[:_QUESTIONS_SHOWN])
        card = {
            "name": Path(first.image).name if isinstance(first.image, str) else first.record.where,
            "picture": _thumbnail(first.image),
            "captions": [_captions(benchmark, sets, number) for number in numbers if number not in asked],
            "questions": [
                (questions[number], [(own.entries[number], benchmark.says(own.entries[number])) for own in sets])
                for number in shown
            ],
            "hidden": len(asked) - len(shown),
        }
        cards.append(card)
    return cards


def _outcome(benchmark: Benchmark, entry: Entry) -> object:
    if isinstance(entry.label, bool):
        return benchmark.says(entry)
    return {mention.name for mention in benchmark.mentions(entry) if mention.hallucinated}


def _captions(benchmark: Benchmark, sets: Sequence[Answers], number: int) -> dict[str, Any]:
    """Sets that wrote the same caption share a row."""
    writers = defaultdict(list)
    for own in sets:
        writers[own.entries[number].answer].append(own)
    rows = [
        {"sets": same, "pieces": _pieces(benchmark, same[0].entries[number]), "tally": same[0].tallies[number]}
        for same in writers.values()
    ]
    return {"expected": benchmark.expected(sets[0].entries[number]), "rows": rows}


def _pieces(benchmark: Benchmark, entry: Entry) -> list[tuple[str, Any]]:
    """The caption's text in order, each piece with the mention that it is, if any."""
    pieces: list[tuple[str, Any]] = []
    at = 0
    for mention in benchmark.mentions(entry):
        pieces += [(entry.answer[at : mention.start], None), (entry.answer[mention.start : mention.end], mention)]
        at = mention.end
    return [*pieces, (entry.answer[at:], None)]


def _thumbnail(image: Any) -> str | None:
    try:
        picture = open_image(image)
    except ImageError:
        return None
    picture.thumbnail(_THUMBNAIL)
    picture.info.clear()  # a report is passed on, and a photo's comment need not be
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=78)
    return base64.b64encode(buffer.getvalue()).decode()
