"""The Jacobi window: a guess for each coming position, which every pass checks and improves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from mmdecode.adapters.generators.base import Frame, PicturePrompt
from mmdecode.core.drafts import Guess, Proposer, Verification
from mmdecode.core.noise import derive
from mmdecode.core.scores import Pick
from mmdecode.core.state import RequestState

Init = Literal["left", "above", "random"]

_PRIOR_SLOPE = 1.25  # 3.7 tokens per pass at a window of 32, as published for Janus-Pro
_MEMORY = 0.98
_DRIFT = 0.05


@dataclass
class Window:
    """One request's guesses, by position in the output."""

    tokens: dict[int, int] = field(default_factory=dict)
    sources: dict[int, Tensor] = field(default_factory=dict)  # what each was drawn from, if the search keeps that

    @staticmethod
    def of(row: RequestState) -> Window:
        return row.own(Window, Window)


def worth(window: float) -> float:
    """Nearly linear over the first few slots, and logarithmic after them."""
    return math.log1p((window - 1) / 4)


class Yield:
    """Tokens per pass as a function of the window, modelled as `1 + slope * worth(window)` and fitted to recent passes.

    The chance that a slot is accepted in this pass would undervalue it: a slot is also there to be improved for
    later passes, and one that is never fed is never right. So slots are priced by what they add in the long run.
    """

    def __init__(self) -> None:
        self.accepted, self.reach = 3 * _PRIOR_SLOPE, 3.0  # running sums of accepted guesses, and of worth

    def observe(self, window: float, tokens: float) -> None:
        # Without a draft there is no evidence, and the estimate drifts back to the prior so as to be tried again.
        accepted, reach = (tokens - 1, worth(window)) if window > 1 else (_DRIFT * _PRIOR_SLOPE, _DRIFT)
        self.accepted, self.reach = _MEMORY * self.accepted + accepted, _MEMORY * self.reach + reach

    def gains(self, slots: int) -> list[float]:
        slope = self.accepted / self.reach
        return [min(1.0, slope * (worth(slot + 1) - worth(slot))) for slot in range(1, slots + 1)]


class Refining(Proposer):
    """Feeds the guesses as a chain, and replaces each with the token that the pass chose for its position."""

    eager = True

    def __init__(self, init: Init, vocabulary: int) -> None:
        self.init, self.vocabulary = init, vocabulary
        self.rate = Yield()
        self._offered: dict[RequestState, list[int]] = {}

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        gains = self.rate.gains(limit)
        self._offered = {row: self._extend(row, limit) for row in rows}
        return [[*map(Guess, range(-1, limit), self._offered[row], gains)] for row in rows]

    def _extend(self, row: RequestState, limit: int) -> list[int]:
        """The next `limit` guesses, with a first guess in each slot that no pass has reached."""
        guesses, done = Window.of(row).tokens, len(row.tokens)
        text = Frame(1, row.request.max_new_tokens, range(self.vocabulary))
        frame = row.prompt.frame if isinstance(row.prompt, PicturePrompt) else text
        chain: list[int] = []
        for position in range(done, min(done + limit, row.request.max_new_tokens - 1)):
            token = guesses.get(position, frame.marker(position))
            if token is None and self.init == "random":
                token = frame.codes[derive(row.request.seed, "slot", position) % len(frame.codes)]
            elif token is None:
                # The first code of a row has none to its left. The first row, and text, have none above.
                above = position >= frame.stride and (self.init == "above" or position % frame.stride == 0)
                source = position - (frame.stride if above else 1)
                token = row.tokens[source] if source < done else chain[source - done]
            chain.append(token)
        return chain

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        rows = [row for row in rows if row.tree]  # a prefill has no window
        picks = []
        for row in rows:
            node: int | None = 0
            following = iter(self._offered.pop(row, ()))
            while node is not None:
                picks.append(Pick(row, node))
                node = row.tree.child(node, next(following, -1))
        for (row, node), token in zip(picks, self.improve(picks, verdict), strict=True):
            Window.of(row).tokens[row.position(node)] = token
        for row in rows:
            window = Window.of(row)
            for position in range(row.trunk + 1, len(row.tokens)):
                window.tokens.pop(position, None)
                window.sources.pop(position, None)
        if rows:
            self.rate.observe(len(picks) / len(rows), sum(len(verdict.paths[row]) for row in rows) / len(rows))

    def release(self, row: RequestState) -> None:
        self._offered.pop(row, None)

    def improve(self, picks: Sequence[Pick], verdict: Verification) -> list[int]:
        return verdict.choices(picks)
