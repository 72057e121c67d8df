"""What the engine hands back."""

from dataclasses import dataclass, field
from typing import Any

from mmdecode.core.claims import Claim
from mmdecode.core.request import RequestId
from mmdecode.core.results import Stats
from mmdecode.core.state import RequestState


@dataclass(frozen=True, eq=False)
class RequestOutput:
    """A request's progress in one step. What it hands over is final: it is never taken back."""

    id: RequestId
    new_tokens: tuple[int, ...]
    new_text: str
    finished: bool
    stats: Stats  # goes on changing until the request is finished
    error: Exception | None  # why it failed, if it did
    row: RequestState = field(repr=False)

    @property
    def tag(self) -> Any:
        """The request's."""
        return self.row.request.tag

    @property
    def tokens(self) -> list[int]:
        """The whole answer, once it is finished."""
        return self.row.shown()

    @property
    def text(self) -> str:
        """The same as text."""
        return self.row.engine.adapter.detokenize(self.tokens).strip()

    @property
    def notes(self) -> list[Any]:
        """What the request's `annotate` returned for each token that the model wrote."""
        return self.row.notes

    @property
    def claims(self) -> list[Claim] | None:
        """The things that `Verify` has checked so far; `None` without it."""
        return self.row.claims
