"""A progress bar for work on frames."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_DELAY = 0.5  # seconds


def progress(items: Sequence[T], title: str, is_shown: bool = True) -> Iterable[T]:
    """It appears only in a terminal or a notebook, and only if the work takes a while. It leaves nothing behind."""
    if not is_shown:
        return items
    from tqdm.auto import tqdm

    bar: Iterable[T] = tqdm(items, title, unit="frame", delay=_DELAY, leave=False, disable=None)
    return bar
