"""A comparison as one HTML file, with no scripts and nothing to fetch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmdecode.scoring.benchmark import Benchmark
from mmdecode.scoring.gallery import cards
from mmdecode.scoring.plot import recall_plot, scatter
from mmdecode.scoring.sets import Answers
from mmdecode.scoring.tables import COSTS, headline, pairings, present, relative, seeds_legend, side_by_side, verdict
from mmdecode.utils.pages import template

SIGNATURE = b'<meta name="generator" content="mmdecode'
_PACKAGE = "mmdecode.scoring"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def render(result: Mapping[str, Any], benchmark: Benchmark, sets: Sequence[Answers], gallery: int) -> str:
    rows, spoken = result["sets"], [own for own in sets if "answers" in own.about]
    shown = cards(benchmark, spoken, gallery)
    written = [row for card in shown for captions in card["captions"] for row in captions["rows"]]
    return template(_PACKAGE, "report.html.jinja").render(
        result,
        title=benchmark.title,
        columns=present(benchmark.columns, [row["scores"] for row in rows]),
        costs=present(COSTS, [row["cost"] for row in rows]),
        main=headline(result),
        verdict=verdict,
        legend=seeds_legend(result),
        pairings=pairings(result, with_reference=bool(benchmark.paired)),
        side_by_side=side_by_side(result),
        relative=relative,
        plot=scatter(rows, headline(result)),
        recall=recall_plot(result),
        spoken=spoken,
        cards=shown,
        doubts=any(piece.doubtful for row in written for piece in row["pieces"]),
    )


def recall_svg(result: Mapping[str, Any]) -> str:
    """The plot of CHAIRi against recall as a file of its own. Empty for another benchmark."""
    recall = recall_plot(result)
    if not recall:
        return ""
    svg = template(_PACKAGE, "recall.svg.jinja").render(recall=recall)
    return _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", svg)
