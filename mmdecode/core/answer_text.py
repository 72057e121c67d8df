"""The text that the reader gets for an answer, whole or piece by piece."""

from collections.abc import Sequence

from mmdecode.core.detokenizer import Detokenizer, detokenizer_after
from mmdecode.core.model import Adapter
from mmdecode.core.request import Request


class AnswerText:
    """Its pieces are final. White space, and what may be the start of a stop string, wait for what follows.

    An answer is stripped, with two exceptions. One that continues a message keeps the space that joins the two, and
    one with a constraint is exactly what that says. With a trimmer, text also waits until that has settled it.
    """

    def __init__(self, request: Request, adapter: Adapter) -> None:
        constraint, prompt = request.params.constraint, request.prompt
        if constraint is not None:
            self._detokenizer = Detokenizer(constraint.text)
        else:
            self._detokenizer = detokenizer_after(prompt, adapter.detokenize)
        self._strips_end = constraint is None
        self._strips_start = constraint is None and not prompt.continues
        self._stops = request.params.stop
        self._held = ""
        self._has_stopped = False
        self._trimmer = request.params.trimmer
        self._untrimmed, self._handed_over = "", 0
        self.trimmed: str | None = None  # at the end: what the trimmer took off, if it found a good end

    def add(self, tokens: Sequence[int], last: bool, ran_out: bool = False) -> str:
        piece = self._before_stop(tokens, last)
        if self._trimmer is None:
            return piece
        self._untrimmed += piece
        if last:
            final = self._trimmer.final(self._untrimmed, ran_out and not self._has_stopped)
            text = self._untrimmed if final is None else final
            self.trimmed = None if final is None else _beyond(final, self._untrimmed)
        else:
            text = self._trimmer.settled(self._untrimmed)
        piece, self._handed_over = text[self._handed_over :], max(self._handed_over, len(text))
        return piece

    def _before_stop(self, tokens: Sequence[int], last: bool) -> str:
        if self._has_stopped:
            return ""
        text = self._held + self._detokenizer.add(tokens, last)
        if self._strips_start:
            text = text.lstrip()
            self._strips_start = not text
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self._has_stopped = bool(found)
        end = len(text) if last else self._possible_stop(text)
        shown = text[: min(found, default=end)]
        shown = shown.rstrip() if self._strips_end else shown
        self._held = text[len(shown) :]
        return shown

    def _possible_stop(self, text: str) -> int:
        """Where a stop string may be beginning, or else the end."""
        earliest = max(0, len(text) - max(map(len, self._stops), default=0))
        starts = (at for at in range(earliest, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))


def _beyond(kept: str, written: str) -> str:
    """The end of `written`, from where `kept` parts from it."""
    pairs = enumerate(zip(kept, written, strict=False))
    return written[next((at for at, (own, other) in pairs if own != other), len(kept)) :]
