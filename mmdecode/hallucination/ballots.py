"""A side request that follows a question's likeliest first tokens to the answers that they lead to, for MVP."""

from __future__ import annotations

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from mmdecode.core.context import MethodContext
from mmdecode.core.method import Method, Search
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK
from mmdecode.search.continuations import Continuation, draw, next_scores
from mmdecode.search.script import Script
from mmdecode.search.validity import require_valid

_LEAST_FOLLOWED = 0.001  # probability of a first token


@dataclass(eq=False)
class Ballot:
    """The `tag` of a request that has `POLL` among its methods."""

    choices: Sequence[str]
    paths: int
    votes: list[tuple[str, float]] = field(default_factory=list)  # a choice and its weight, per path that names one

    def named(self, text: str) -> tuple[str, slice] | None:
        """The first choice that stands in `text` as a whole word, and where."""
        longest_first = sorted(self.choices, key=len, reverse=True)
        words = "|".join(f"({re.escape(choice)})" for choice in longest_first)
        found = re.search(rf"(?<!\w)(?:{words})(?!\w)", text, re.IGNORECASE)
        return (longest_first[found.lastindex - 1], slice(*found.span())) if found and found.lastindex else None


class _Polling(Script):
    def script(self, row: RequestState, scores: Scores) -> Generator[None, Scores, None]:
        chances = self._first_tokens(row, scores)
        leads = {path: [1.0] for path in chances}  # per token, how far the likeliest was ahead of the second
        while growing := [path for path in chances if not path.ending]:
            for path in growing:
                path.hang(row)
            scores = yield
            vectors = next_scores(row, scores, growing)
            draw(row, growing, vectors)
            for path, (best, second) in zip(growing, vectors.final.softmax(-1).topk(2).values.tolist(), strict=True):
                leads[path].append(best - second)
                self._vote(row, path, [chances[path] * lead for lead in leads[path]])
        row.stats.finish_reason = "stop"

    def _first_tokens(self, row: RequestState, scores: Scores) -> dict[Continuation, float]:
        """Those that are an answer vote at once. The others are returned, with their probabilities."""
        ballot: Ballot = row.request.tag
        ballot.votes.clear()  # a request may be started again
        _, guided = scores.guided([Pick(row, TRUNK)])
        require_valid(guided.argmax(-1), guided)
        probabilities, tokens = guided[0].softmax(-1).topk(ballot.paths)
        chances = {}
        for rank, (token, chance) in enumerate(zip(tokens.tolist(), probabilities.tolist(), strict=True)):
            if found := ballot.named(row.engine.adapter.detokenize([token])):
                ballot.votes.append((found[0], chance))
            elif chance >= _LEAST_FOLLOWED and not row.ending(token, 1, stopped=False):
                chances[Continuation(TRUNK, [token], ("path", rank))] = chance
        return chances

    def _vote(self, row: RequestState, path: Continuation, weights: Sequence[float]) -> None:
        """End a path that has named a choice. It votes with the weight of the token at which that word begins."""
        ballot: Ballot = row.request.tag
        text = row.engine.adapter.detokenize(path.tokens)
        found = ballot.named(text)
        if found is None or (found[1].stop == len(text) and not path.ending):  # "no" may yet become "not"
            return
        choice, span = found
        ends = (len(row.engine.adapter.detokenize(path.tokens[: at + 1])) for at in range(len(path.tokens)))
        ballot.votes.append((choice, next(own for own, end in zip(weights, ends, strict=True) if end > span.start)))
        path.ending = "stop"


@dataclass(frozen=True)
class _Poll(Method):
    def search(self, engine: MethodContext) -> Search:
        return _Polling()


POLL = _Poll()  # one object, since the engine keeps a record for every set of method objects
