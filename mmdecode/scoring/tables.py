"""Scores as tables in a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from mmdecode.scoring.benchmark import Column
from mmdecode.scoring.intervals import CONFIDENCE
from mmdecode.scoring.scorers import lookup
from mmdecode.utils.terminal import printable

COSTS = (
    Column("seconds", "Seconds", unit="fine"),
    Column("speed", "Speed", unit="times"),
    Column("changed", "Changed, %"),
    Column("new_tokens", "New tokens", unit="number"),
    Column("passes", "Passes", unit="number"),
    Column("visual_tokens_kept", "Visual tokens", unit="number"),
    Column("prompt_cache_bytes", "Cache, MiB", unit="bytes"),
)
_TOTALS = {
    "mean_f1": Column("mean_f1", "Mean F1"),
    **{key: Column(key, key.title(), unit="number") for key in ("hallucination", "perception", "cognition")},
}


def present(columns: Iterable[Column], rows: Sequence[Mapping[str, Any]]) -> list[Column]:
    return [column for column in columns if any(column.key in row for row in rows)]


def grid(rows: Sequence[Sequence[str]]) -> str:
    """Names on the left and figures on the right. Nothing is wrapped or cut, whatever the terminal's width."""
    cells = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join([row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]).rstrip())
    return "\n".join(lines)


def score_table(scores: Mapping[str, Any]) -> str:
    kind, groups = lookup(scores["benchmark"]), scores.get("groups", {})
    rows = groups if len(groups) == 1 else {**groups, "all": scores}
    columns = present(kind.columns, list(rows.values()))
    body = [
        [name, f"{row['n']:,}", *(column.show(row.get(column.key)) for column in columns)] for name, row in rows.items()
    ]
    table = grid([[kind.title, "n", *(column.title for column in columns)], *body])
    totals = [f"{column.title}: {column.show(scores[key])}" for key, column in _TOTALS.items() if key in scores]
    return "\n".join([table, *totals])


def headline(comparison: Mapping[str, Any]) -> Column:
    return next(column for column in lookup(comparison["benchmark"]).columns if column.key == comparison["headline"])


def verdict(column: Column, difference: Mapping[str, float]) -> str:
    """Whether a change is for the better or the worse; empty if its interval holds zero."""
    direction = column.better * ((difference["low"] > 0) - (difference["high"] < 0))
    return {1: "better", -1: "worse", 0: ""}[direction]


def comparison_table(comparison: Mapping[str, Any]) -> str:
    kind, main, sets = lookup(comparison["benchmark"]), headline(comparison), comparison["sets"]
    _, *columns = present(kind.columns, [own["scores"] for own in sets])
    costs = present(COSTS[:2], [own["cost"] for own in sets])
    titles = [column.title for column in (*columns, *costs)]
    rows = [[f"{kind.title}, n={comparison['n']:,}", main.title, f"Change [{CONFIDENCE:.0%}] ", *titles]]
    for own in sets:
        change = ""
        if delta := own["differences"].get(sets[0]["name"], {}).get(main.key):
            value, low, high = (main.show(delta[key], "+") for key in ("value", "low", "high"))
            change = f"{value} [{low}, {high}]{'*' if verdict(main, delta) else ' '}"
        figures = [column.show(own["scores"].get(column.key)) for column in columns]
        figures += [column.show(own["cost"].get(column.key)) for column in costs]
        name = f"({own['name']})" if own["role"] == "control" else own["name"]
        rows.append([name, main.show(own["scores"][main.key]), change, *figures])
    legend = "Change is from the baseline, paired by photo; * excludes zero. Time is per record."
    return f"{grid(rows)}\n{legend}" + " Controls are in brackets." * any(own["role"] == "control" for own in sets)
