"""The slot for methods that check an answer before it reaches the reader."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from mmdecode.core.method import Method, WithSideRequests
from mmdecode.core.state import RequestState


@dataclass(frozen=True)
class Accept:
    """A guard's verdict: the text may reach the reader."""


@dataclass(frozen=True)
class Rewind:
    """A guard's verdict: keep only the answer's first `length` tokens.

    Decoding goes on from there without the token that came next, or else, with `finish`, the answer ends there.
    """

    length: int
    finish: bool = False


@dataclass(frozen=True)
class Replace:
    """A guard's verdict: the reader gets these `tokens` instead, while the model goes on from what it wrote.

    With `stop`, they stand for the span only up to that many tokens of the answer, and the rest is judged later.
    """

    tokens: Sequence[int]
    stop: int | None = None


Verdict = Accept | Rewind | Replace


class Guard(Method, ABC):
    """Checks the answer piece by piece, and may take a piece back or replace it. Text is held until then."""

    rereads = True
    replaces: ClassVar[bool] = False  # whether its verdict may be `Replace`; a request takes one such guard

    @property
    def rewrites(self) -> bool:
        """Whether the reader may get other tokens than the model wrote."""
        return self.replaces

    @abstractmethod
    def due(self, text: str) -> bool:
        """Whether to judge now. Asked after every token, with the text not yet accepted. The end is always judged."""

    @abstractmethod
    def judge(self, row: RequestState, span: slice) -> Verdict | WithSideRequests[Verdict]:
        """The verdict on `row.tokens[span]`. It may first yield side requests. A rewind must stay inside the span."""
