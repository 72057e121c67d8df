"""The slot for methods that check an answer before it reaches the reader."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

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


class Guard(Method, ABC):
    """Checks the answer piece by piece, and may take a piece back. Text is held until it is accepted."""

    rereads = True

    @abstractmethod
    def due(self, text: str) -> bool:
        """Whether to judge now. Asked after every token, with the text not yet accepted. The end is always judged."""

    @abstractmethod
    def judge(self, row: RequestState, span: slice) -> Accept | Rewind | WithSideRequests[Accept | Rewind]:
        """The verdict on `row.tokens[span]`. It may first yield side requests. A rewind must stay inside the span."""
