"""The flags that `score` and `compare` share, and how both print."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from mmdecode.cli.notes import print_notes
from mmdecode.errors import require
from mmdecode.utils.terminal import printable

Benchmark = Annotated[str, Argument(metavar="BENCHMARK", help="pope, chair, mme, amber or clip.")]
Labels = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="A file or folder of labels, unless the records carry their own. Repeatable."),
]
Synonyms = Annotated[
    str | None, Option(metavar="FILE", help="CHAIR's synonym table. Default: the official one, downloaded once.")
]
Parser = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="How to read yes and no: default (as a person would), pope, llava, opera, vcd, lmms-eval, vlmevalkit, "
        "mme or amber.",
    ),
]
ClipModel = Annotated[
    str | None, Option(metavar="NAME", help="CLIPScore: ARCHITECTURE/TAG, hf-hub:NAME or an open_clip folder.")
]
FieldName = Annotated[str | None, Option(metavar="NAME", help="This field's name, if it is not a usual one.")]
Format = Annotated[str, Option("--format", metavar="NAME", help="Print the table as text, markdown, csv or latex.")]


def check_printing(table_format: str, as_json: bool) -> None:
    from mmdecode.scoring.exports import check_format

    check_format(table_format)
    require(table_format == "text" or not as_json, "Give --json or --format, not both.")


def print_result(result: dict[str, Any], table_format: str, as_json: bool) -> None:
    from mmdecode.scoring.exports import format_table

    print(json.dumps(result, indent=2) if as_json else printable(format_table(result, table_format)))
    print_notes(result["notes"])
