"""An answer's explanation in the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mmdecode.utils.terminal import printable

if TYPE_CHECKING:
    from mmdecode.api.explain import ExplainedToken


def _quoted(text: str, token: int) -> Text:
    return Text(printable(repr(text)) if text else f"<{token}>")


def show_explanation(tokens: Sequence[ExplainedToken]) -> None:
    """A line per token. The model's own choice is shown where it differs."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in ("#", "token", "p", "unguided p", "unguided choice", ""):
        table.add_column(title, justify="right" if title in ("#", "p", "unguided p") else "left")
    for position, each in enumerate(tokens):
        table.add_row(
            str(position),
            _quoted(each.text, each.token),
            f"{each.probability:.3f}",
            f"{each.unguided_probability:.3f}",
            "" if each.unguided_token == each.token else _quoted(each.unguided_text, each.unguided_token),
            "overridden" if each.overridden else "",
            style="bold yellow" if each.overridden else None,
        )
    console = Console(highlight=False)
    console.print()
    console.print(table)
    console.print(f"{sum(each.overridden for each in tokens)} of {len(tokens)} tokens overridden")
