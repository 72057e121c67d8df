"""What `Verify` found, in the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from typer import style

from mmdecode.core.claims import Claim
from mmdecode.utils.terminal import printable


class ClaimPrinter:
    """Prints an answer piece by piece. On a terminal its doubtful words stand out; a pipe gets the bare text."""

    def __init__(self) -> None:
        self._printed = 0  # characters

    def add(self, piece: str, claims: Iterable[Claim]) -> None:
        doubtful = [claim for claim in claims if claim.fate == "doubtful" and sys.stdout.isatty()]
        done = 0
        for claim in doubtful:
            start, end = (min(max(done, at - self._printed), len(piece)) for at in claim.span)
            if start < end:
                word = style(printable(piece[start:end]), fg="red", underline=True)
                print(printable(piece[done:start]) + word, end="")
                done = end
        print(printable(piece[done:]), end="", flush=True)
        self._printed += len(piece)


def print_doubts(claims: Iterable[Claim]) -> None:
    """Each thing that was denied or added, once, with its score."""
    listed: dict[str, dict[str, float]] = {"doubtful": {}, "withheld": {}, "added": {}}
    for claim in claims:
        if claim.fate in listed:
            listed[claim.fate][claim.thing.lower()] = claim.score
    for fate, scores in listed.items():
        if scores:
            things = ", ".join(f"{thing} ({score:+.1f})" for thing, score in scores.items())
            print(printable(f"[{fate}: {things}]"), file=sys.stderr)
