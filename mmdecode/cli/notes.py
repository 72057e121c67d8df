"""Notes on stderr, such as what was left out of an input, each as one plain line."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from mmdecode.errors import InputWarning
from mmdecode.utils.terminal import printable

_MOST = 50  # a folder of scans would have one for each


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        tqdm.write(f"Note: {printable(note)}", file=sys.stderr)


@contextmanager
def printing_notes() -> Iterator[None]:
    """Show each `InputWarning` as a note, and only once, although an input may be read several times."""
    told: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, InputWarning):
            usual(message, category, *place, **more)
        elif str(message) not in told and len(told) <= _MOST:
            told.add(str(message))
            text = str(message) if len(told) <= _MOST else "there are more notes, which are not shown."
            print_notes([text])

    with warnings.catch_warnings():
        warnings.simplefilter("always", InputWarning)
        usual, warnings.showwarning = warnings.showwarning, show
        yield
