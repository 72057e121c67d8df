"""A rule for where an answer's text may end."""

from collections.abc import Callable, Sequence
from typing import Protocol


class Trimmer(Protocol):
    def settled(self, text: str) -> str:
        """The start of `text` that the reader gets, whatever follows."""

    def final(self, text: str, ran_out: bool) -> str | None:
        """All that the reader gets, which starts with all that was settled. `None` if it has no good end."""

    def loops(self, tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
        """Whether nothing more would be kept, so that decoding may stop."""
