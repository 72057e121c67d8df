"""What the tables of scores hold, and how a terminal shows them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

from mmdecode.scoring.benchmark import Column
from mmdecode.scoring.intervals import FEW_PHOTOS, TOO_NARROW
from mmdecode.scoring.scorers import lookup
from mmdecode.utils.terminal import printable, visible

COSTS = (
    Column("seconds", "Seconds", unit="fine"),
    Column("speed", "Speed", unit="times"),
    Column("changed", "Changed, %"),
    Column("new_tokens", "New tokens", unit="number"),
    Column("passes", "Passes", unit="number"),
    Column("visual_tokens_kept", "Visual tokens", unit="number"),
    Column("prompt_cache_bytes", "Cache, MiB", unit="bytes"),
)
_PERCENT = Column("", "")
_RELATIVE = "chair_i"


class Cell(NamedTuple):
    """A figure, written out."""

    value: str
    ends: tuple[str, ...] = ()  # of its interval
    spread: str = ""  # its standard deviation over seeds
    marked: bool = False  # a change whose interval excludes zero

    def aligned(self) -> str:
        """A space stands in for a missing star, so that the figures line up."""
        return self.text() if self.marked else f"{self.text()} "

    def text(self, plus_minus: str = "+-", star: str = "*") -> str:
        spread = f" {plus_minus} {self.spread}" if self.spread else ""
        ends = f" [{', '.join(self.ends)}]" if self.ends else ""
        return f"{self.value}{spread}{ends}{star * self.marked}"


class Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    caption: str
    names: int = 1  # how many columns, from the left, hold names


class Part(NamedTuple):
    """A row of `score`'s table."""

    name: str
    scores: Mapping[str, Any]
    intervals: Mapping[str, Any]


def present(columns: Iterable[Column], rows: Sequence[Mapping[str, Any]]) -> list[Column]:
    return [column for column in columns if any(column.key in row for row in rows)]


def grid(rows: Sequence[Sequence[str]], names: int = 1) -> str:
    """Names on the left and figures on the right. Nothing is wrapped or cut, whatever the terminal's width."""
    cells = [[printable(visible(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [*map(str.__add__, row[:names], gaps), *map(str.__add__, gaps[names:], row[names:])]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _lines(table: Table) -> str:
    rows = [[cell if isinstance(cell, str) else cell.aligned() for cell in row] for row in table.rows]
    return grid([[f"{title} " for title in table.titles], *rows], table.names)


def _estimate(column: Column, scores: Mapping[str, Any], intervals: Mapping[str, Any]) -> Cell:
    ends = intervals.get(column.key, {}) if column.shows_interval else {}
    return Cell(column.show(scores.get(column.key)), tuple(map(column.show, ends.values())))


def _change(column: Column, difference: Mapping[str, float] | None, unit: str = "") -> Cell:
    if not difference:
        return Cell("-")
    value, low, high = (column.show(difference[key], "+") for key in ("value", "low", "high"))
    return Cell(value + unit, (low, high), marked=difference["low"] > 0 or difference["high"] < 0)


def parts(scores: Mapping[str, Any]) -> list[Part]:
    """Each system, each group, and then all answers."""

    def by_group(own: Mapping[str, Any], name: str, prefix: str = "") -> list[Part]:
        intervals = own.get("group_intervals", {})
        groups = [Part(prefix + key, found, intervals.get(key, {})) for key, found in own.get("groups", {}).items()]
        if len(groups) == 1 and not scores.get("pooled"):
            return groups
        return [*(groups if len(groups) > 1 else ()), Part(name, own, own.get("intervals", {}))]

    systems = [part for name, own in scores.get("systems", {}).items() for part in by_group(own, name, f"{name}: ")]
    whole = by_group(scores, "all, pooled", "pooled: ") if scores.get("pooled") else by_group(scores, "all")
    return [*systems, whole[-1]] if systems else whole


def intervals_table(scores: Mapping[str, Any]) -> Table:
    kind, rows = lookup(scores["benchmark"]), parts(scores)
    columns = present(kind.all_columns(), [row.scores for row in rows])
    body: list[list[str | Cell]] = [
        [name, Cell(f"{own['n']:,}"), *(_estimate(column, own, intervals) for column in columns)]
        for name, own, intervals in rows
    ]
    legend = f"Rates are in percent. {_resampling(scores.get('bootstrap'))}".rstrip()
    return Table([kind.title, "n", *(column.title for column in columns)], body, legend)


def _resampling(method: Mapping[str, Any] | None) -> str:
    if not method:
        return ""
    source = f"{method['resamples']:,} resamples of {method['units']:,} {method['unit']}"
    sentence = f"Intervals are {method['confidence']:.0%}, from {source}."
    return f"{sentence} {TOO_NARROW}" if method["units"] < FEW_PHOTOS else sentence


def score_table(scores: Mapping[str, Any]) -> str:
    kind, rows = lookup(scores["benchmark"]), parts(scores)
    columns = present(kind.columns, [row.scores for row in rows])
    body = [[name, f"{own['n']:,}", *(column.show(own.get(column.key)) for column in columns)] for name, own, _ in rows]
    lines = [grid([[kind.title, "n", *(column.title for column in columns)], *body])]
    pooled = ", pooled" if scores.get("pooled") else ""
    lines += [f"{column.title}{pooled}: {column.show(scores[column.key])}" for column in present(kind.totals, [scores])]
    if "bootstrap" in scores:
        judged = [column for column in kind.all_columns() if column.shows_interval]
        columns = present(judged, [row.intervals for row in rows])
        ranges = [[name, *(_range(column, own.get(column.key)) for column in columns)] for name, _, own in rows]
        lines += [
            "",
            grid([["Interval", *(column.title for column in columns)], *ranges]),
            _resampling(scores["bootstrap"]),
        ]
    return "\n".join(lines)


def _range(column: Column, ends: Mapping[str, float] | None) -> str:
    return f"[{column.show(ends['low'])}, {column.show(ends['high'])}]" if ends else "-"


def reference(comparison: Mapping[str, Any]) -> str:
    return str(comparison.get("reference", comparison["sets"][0]["name"]))  # version 0.1 had only the baseline


def headline(comparison: Mapping[str, Any]) -> Column:
    return next(column for column in lookup(comparison["benchmark"]).columns if column.key == comparison["headline"])


def verdict(column: Column, difference: Mapping[str, float]) -> str:
    """Whether a change is for the better or the worse; empty if its interval holds zero."""
    direction = column.better * ((difference["low"] > 0) - (difference["high"] < 0))
    return {1: "better", -1: "worse", 0: ""}[direction]


def side_by_side(comparison: Mapping[str, Any]) -> list[Column]:
    """The scores whose paired differences are shown."""
    kind = lookup(comparison["benchmark"])
    return [column for column in kind.columns if column.key in (comparison["headline"], *kind.paired)]


def pairings(comparison: Mapping[str, Any], with_reference: bool) -> list[tuple[Mapping[str, Any], str]]:
    """Each set with the names of those that it is judged against: the reference, and a method's controls."""
    found = []
    for own in comparison["sets"]:
        controls = own.get("controls", [*own["differences"]][1:]) if own["role"] == "method" else []
        meets_reference = with_reference and own["role"] != "control" and own["name"] != reference(comparison)
        others = [reference(comparison), *controls] if meets_reference else controls
        found += [(own, other) for other in dict.fromkeys(others)]
    return found


def relative(own: Mapping[str, Any], other: str) -> Cell:
    return _change(_PERCENT, own.get("relative", {}).get(other, {}).get(_RELATIVE), "%")


def seeds_legend(comparison: Mapping[str, Any]) -> str:
    """What a reader must know of the seeds."""
    seeds = max(len(own.get("seed_scores", ())) for own in comparison["sets"])
    if not seeds:
        return ""
    return f"Sets that the seed may change show the mean and standard deviation over {seeds} seeds."


def _name(own: Mapping[str, Any]) -> str:
    return f"({own['name']})" if own["role"] == "control" else str(own["name"])


def _spread(column: Column, own: Mapping[str, Any]) -> str:
    return column.show(own["spread"][column.key]) if column.key in own.get("spread", {}) else ""


def _differences(comparison: Mapping[str, Any], with_reference: bool) -> Table:
    columns, has_relative = side_by_side(comparison), _RELATIVE in lookup(comparison["benchmark"]).paired
    rows = []
    for own, other in pairings(comparison, with_reference):
        changes = [_change(column, own["differences"][other].get(column.key)) for column in columns]
        rows.append([own["name"], other, *changes, *[relative(own, other)] * has_relative])
    titles = ["Set", "Against", *(column.title for column in columns), *["CHAIRi, relative"] * has_relative]
    confidence = comparison["bootstrap"]["confidence"]
    return Table(titles, rows, f"Differences, with {confidence:.0%} intervals paired by photo; * excludes zero.", 2)


def comparison_tables(comparison: Mapping[str, Any]) -> list[Table]:
    """The scores with their intervals, and the paired differences."""
    kind, sets, method = lookup(comparison["benchmark"]), comparison["sets"], comparison["bootstrap"]
    columns = present(kind.all_columns(), [own["scores"] for own in sets])
    costs = present(COSTS[:2], [own["cost"] for own in sets])
    rows: list[list[str | Cell]] = []
    for own in sets:
        cells = [
            _estimate(each, own["scores"], own["intervals"])._replace(spread=_spread(each, own)) for each in columns
        ]
        rows.append([_name(own), *cells, *(Cell(column.show(own["cost"].get(column.key))) for column in costs)])
    legend = [
        f"{kind.title} on {comparison['n']:,} records. Rates are in percent.",
        _resampling({**method, "units": len(comparison["photos"]), "unit": "photos"}),
        seeds_legend(comparison),
        "Controls are in parentheses." * any(own["role"] == "control" for own in sets),
    ]
    scores = Table(["Set", *(column.title for column in (*columns, *costs))], rows, " ".join(filter(None, legend)))
    return [scores, _differences(comparison, with_reference=True)]


def comparison_table(comparison: Mapping[str, Any]) -> str:
    kind, main, sets = lookup(comparison["benchmark"]), headline(comparison), comparison["sets"]
    _, *columns = present(kind.columns, [own["scores"] for own in sets])
    costs = present(COSTS[:2], [own["cost"] for own in sets])
    titles = [column.title for column in (*columns, *costs)]
    against, confidence = reference(comparison), comparison["bootstrap"]["confidence"]
    rows = [[f"{kind.title}, n={comparison['n']:,}", main.title, f"Change [{confidence:.0%}] ", *titles]]
    for own in sets:
        change = ""
        if delta := own["differences"].get(against, {}).get(main.key):
            change = _change(main, delta).aligned()
        first, *figures = (
            Cell(column.show(own["scores"].get(column.key)), spread=_spread(column, own)).text()
            for column in (main, *columns)
        )
        figures += [column.show(own["cost"].get(column.key)) for column in costs]
        rows.append([_name(own), first, change, *figures])
    origin = "the baseline" if against == "baseline" else printable(visible(against))
    legend = [
        f"Change is from {origin}, paired by photo; * excludes zero.",
        "Time is per record." * bool(costs),
        "Controls are in brackets." * any(own["role"] == "control" for own in sets),
        seeds_legend(comparison),
    ]
    lines = [grid(rows), " ".join(filter(None, legend))]
    if (differences := _differences(comparison, with_reference=bool(kind.paired))).rows:
        lines += ["", _lines(differences)]
    return "\n".join(lines)
