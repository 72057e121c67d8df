"""Scores as Markdown, CSV and LaTeX. Names come from users and their files, and stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mmdecode.errors import require, unknown
from mmdecode.scoring import tables
from mmdecode.scoring.scorers import lookup
from mmdecode.scoring.tables import Cell, Table
from mmdecode.utils.spreadsheets import inert
from mmdecode.utils.terminal import visible

FORMATS = ("text", "markdown", "csv", "latex")

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$@#]|:(?=//)|(?<=www)\.", re.IGNORECASE)  # some would start links
_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # at the start of a row, they would belong to the \\ before it
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}
_ENDS = {"value": "", "low": "_low", "high": "_high"}


def format_table(result: Mapping[str, Any], format: str = "text") -> str:
    """What `compare` or `score` returned, or the content of a `results.json`, as a table with intervals.

    `format` is `text`, `markdown`, `csv` or `latex`.
    """
    check_format(format)
    require(isinstance(result, Mapping) and "benchmark" in result, "Give what mm.compare or mm.score has returned.")
    is_comparison = "sets" in result
    if format == "text":
        return tables.comparison_table(result) if is_comparison else tables.score_table(result)
    if format == "csv":
        return _csv(_comparison_records(result) if is_comparison else _score_records(result))
    found = tables.comparison_tables(result) if is_comparison else [tables.intervals_table(result)]
    return "\n\n".join(map(_markdown if format == "markdown" else _latex, found))


def check_format(name: str) -> None:
    if name not in FORMATS:
        raise unknown("table format", name, FORMATS)


class _Style(NamedTuple):
    text: Callable[[str], str]
    figure: Callable[[Cell], str]

    def rows(self, table: Table) -> list[list[str]]:
        rows = [table.titles, *table.rows]
        return [[self.text(cell) if isinstance(cell, str) else self.figure(cell) for cell in row] for row in rows]


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", visible(text))


def _markdown(table: Table) -> str:
    titles, *rows = _Style(_markdown_text, lambda cell: cell.text("±", "\\*")).rows(table)
    rule = [":--" if place < table.names else "--:" for place in range(len(titles))]
    lines = [f"| {' | '.join(row)} |" for row in (titles, rule, *rows)]
    return "\n".join([*lines, "", _markdown_text(table.caption)])


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in visible(text))
    return re.sub(r"-(?=-)", "-{}", escaped)  # or two would become a dash


def _latex_figure(cell: Cell) -> str:
    def number(text: str) -> str:
        return text.replace(",", "{,}").replace("%", r"\%").replace("x", r"\times")

    if cell.value == "-":
        return "--"
    spread = rf" \pm {number(cell.spread)}" if cell.spread else ""
    star = "^{*}" if cell.marked else ""
    ends = rf" {{\scriptsize $[{', '.join(map(number, cell.ends))}]$}}" if cell.ends else ""
    return f"${number(cell.value)}{spread}{star}${ends}"


def _latex(table: Table) -> str:
    titles, *rows = (" & ".join(row) + r" \\" for row in _Style(_latex_text, _latex_figure).rows(table))
    columns = "l" * table.names + "r" * (len(table.titles) - table.names)
    lines = [
        r"\begin{table*}  % needs \usepackage{booktabs,graphicx}",
        r"\centering",
        rf"\caption{{{_latex_text(table.caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", titles, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines)


def _estimates(found: Mapping[str, Mapping[str, float]], suffix: str = "") -> dict[str, float]:
    return {f"{key}{suffix}{_ENDS[end]}": value for key, ends in found.items() for end, value in ends.items()}


def _figures(benchmark: str, scores: Mapping[str, Any], intervals: Mapping[str, Any]) -> dict[str, float]:
    kind = lookup(benchmark)
    keys = [column.key for column in tables.present(kind.all_columns(), [scores])]
    return {"n": scores["n"], **_estimates({key: {"value": scores[key], **intervals.get(key, {})} for key in keys})}


def _comparison_records(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    reference, records = tables.reference(result), []
    for own in result["sets"]:
        record = {"set": own["name"], "role": own["role"], "reference": reference}
        record["seeds"] = len(own.get("seed_scores", [own]))
        record |= _figures(result["benchmark"], own["scores"], own["intervals"])
        record |= {f"{key}_sd": spread for key, spread in own.get("spread", {}).items()}
        record |= _estimates(own["differences"].get(reference, {}), "_change")
        record |= _estimates(own.get("relative", {}).get(reference, {}), "_relative")
        if cut := own.get("cut"):
            record["cut_words"] = cut["words"]
            record |= _estimates({"chair_i": own["differences"][cut["control"]]["chair_i"]}, "_change_from_cut")
            if share := own["relative"][cut["control"]].get("chair_i"):
                record |= _estimates({"chair_i": share}, "_relative_to_cut")
        record |= {column.key: own["cost"][column.key] for column in tables.present(tables.COSTS, [own["cost"]])}
        records.append(record)
    return records


def _score_records(scores: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"set": row.name, **_figures(scores["benchmark"], row.scores, row.intervals)} for row in tables.parts(scores)
    ]


def _csv(records: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for record in records for key in record}), lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow(
            {key: inert(visible(value)) if isinstance(value, str) else value for key, value in record.items()}
        )
    return text.getvalue().removesuffix("\n")
