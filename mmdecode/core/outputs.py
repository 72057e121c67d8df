"""What the engine hands back."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from mmdecode.core.answer_text import AnswerText
from mmdecode.core.claims import Claim
from mmdecode.core.detokenizer import detokenizer_after
from mmdecode.core.logprobs import Confidence, Logprob, Note, read_confidence, read_logprobs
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
        return self._read()[0]

    @property
    def trimmed(self) -> str | None:
        """What `whole_sentences` took off the text's end. `None` without it, or if not one sentence is whole."""
        return None if self.row.request.params.trimmer is None else self._read()[1]

    def _read(self) -> tuple[str, str | None]:
        reader = AnswerText(self.row.request, self.row.engine.adapter)
        return reader.add(self.tokens, last=True, ran_out=self.row.ran_out), reader.trimmed

    @property
    def notes(self) -> list[Any]:
        """What the request's `annotate` returned for each token that the model wrote."""
        if self.row.request.annotate is None:
            return []
        return [note.annotation if isinstance(note, Note) else note for note in self.row.notes]

    @property
    def confidence(self) -> Confidence | None:
        """Over the tokens that the model wrote. `None` unless the request's params set `logprobs`."""
        return read_confidence(self.row.notes) if self._has_logprobs else None

    @property
    def unforced_confidence(self) -> Confidence | None:
        """The same without the tokens that a constraint dictated. `None` without one, or if it dictated them all."""
        row, constraint = self.row, self.row.request.params.constraint
        if constraint is None or not self._has_logprobs:
            return None
        notes = list(compress(row.notes, constraint.matcher().left_open(row.tokens)))
        return read_confidence(notes) if notes else None

    @property
    def logprobs(self) -> list[Logprob] | None:
        """Of each token that the model wrote, with alternatives."""
        if not self._has_logprobs:
            return None
        row, decode = self.row, self.row.engine.adapter.detokenize
        return read_logprobs(row.tokens, row.notes, detokenizer_after(row.request.prompt, decode), self.finished)

    @property
    def _has_logprobs(self) -> bool:
        """A given answer has none, and nor has one from a search that takes no notes."""
        row = self.row
        return 0 < len(row.notes) == len(row.tokens) and all(isinstance(note, Note) for note in row.notes)

    @property
    def probabilities(self) -> dict[str, float] | None:
        """Of each of the request's choices, under the model's own logits; `None` without choices."""
        return self.row.probabilities

    @property
    def claims(self) -> list[Claim] | None:
        """The things that `Verify` has checked so far; `None` without it."""
        return self.row.claims
