"""Running a request's guards: when they are due, what they have accepted, and going back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mmdecode.core.guard import Accept, Guard, Replace, Rewind
from mmdecode.core.method import WithSideRequests
from mmdecode.core.state import Replacement, RequestState
from mmdecode.core.tree import Tree
from mmdecode.engine.hooks import result_of
from mmdecode.errors import MMDecodeError, require

MAX_REWINDS = 1024  # per request


class GuardState:
    def __init__(self, guards: Sequence[Guard]) -> None:
        self.guards = guards
        self.accepted = [0] * len(guards)  # tokens, per guard
        self._due: list[int] = []

    def check(self, row: RequestState) -> bool:
        """After each token: whether some guard wants to judge now."""
        text = row.engine.adapter.detokenize
        self._due = [at for at, guard in enumerate(self.guards) if guard.due(text(row.tokens[self.accepted[at] :]))]
        return bool(self._due)

    def pending(self, row: RequestState) -> int | None:
        """The next guard that has something to judge."""
        due = range(len(self.guards)) if row.finished else self._due
        return next((at for at in due if self.accepted[at] < len(row.tokens)), None)

    def review(self, row: RequestState, rewound: Callable[[int], None]) -> WithSideRequests[None]:
        """Have the guards that are due judge in turn. `rewound` is told the answer's length after each rewind."""
        while (at := self.pending(row)) is not None:
            guard, span = self.guards[at], slice(self.accepted[at], len(row.tokens))
            verdict = yield from result_of(guard.judge(row, span))
            self._due = [other for other in self._due if other != at]
            if isinstance(verdict, Accept):
                self.accepted[at] = span.stop
            elif isinstance(verdict, Replace):
                self.accepted[at] = _replace(row, guard, span, verdict)
            elif isinstance(verdict, Rewind):
                self._rewind(row, guard, span, verdict)
                rewound(verdict.length)
                if verdict.finish:
                    self.accepted[at] = len(row.tokens)
            else:
                raise MMDecodeError(f"{guard.name}.judge must return mm.Accept(), mm.Rewind or mm.Replace.")
        self._due = []

    def _rewind(self, row: RequestState, guard: Guard, span: slice, verdict: Rewind) -> None:
        length = verdict.length
        last = span.stop if verdict.finish else span.stop - 1
        require(
            span.start <= length <= last,
            f"{guard.name} asked to rewind to {length} tokens, and may go to between {span.start} and {last}.",
        )
        row.stats.count("rewinds")
        require(
            row.stats.counts["rewinds"] <= MAX_REWINDS, f"{guard.name} has rewound {MAX_REWINDS:,} times. Giving up."
        )

        # The noise is keyed on the position, so without a ban the same text would return.
        row.banned = {position: tokens for position, tokens in row.banned.items() if position <= length}
        if not verdict.finish:
            row.banned.setdefault(length, set()).add(row.tokens[length])
        del row.tokens[length:]
        del row.notes[length:]
        row.settled = row.tokens[:-1]
        row.tree = Tree()
        row.stats.new_tokens = length
        row.stats.finish_reason = "stop" if verdict.finish else ""
        self._due = []

        # A replacement stands or falls as a whole, so its guard judges again from where it began.
        undone = min([length, *(own.start for own in row.replacements if own.stop > length)])
        row.replacements = [own for own in row.replacements if own.stop <= length]
        limits = [undone if own.replaces else length for own in self.guards]
        self.accepted = [min(pair) for pair in zip(self.accepted, limits, strict=True)]


def _replace(row: RequestState, guard: Guard, span: slice, verdict: Replace) -> int:
    """Returns how many tokens of the answer the guard has now dealt with."""
    require(guard.replaces, f"{guard.name} must say `replaces = True` before it may return mm.Replace.")
    stop: int = span.stop if verdict.stop is None else verdict.stop
    require(
        span.start < stop <= span.stop,
        f"{guard.name} replaced the answer up to {stop} tokens, and may stop between {span.start + 1} and {span.stop}.",
    )
    row.replacements.append(Replacement(span.start, stop, tuple(verdict.tokens)))
    return stop
