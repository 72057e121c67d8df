import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import ClassVar

from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import MOST_NODES, Guess, Proposer, Verification
from mmdecode.core.host import read_with_indices, send, top
from mmdecode.core.method import Drafter
from mmdecode.core.noise import derive, gumbel_at
from mmdecode.core.notation import outline
from mmdecode.core.scores import Pick
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK
from mmdecode.speculative.dynamic_tree import FAINT, best_first, is_sized
from mmdecode.speculative.table import Context, Table

_DOUBT = 1.2  # weight of the shorter context, per distinct follower of the longer one
_CANDIDATES = 4  # recycled per node
_SHARPNESS = 1.5  # of their probabilities
_LEAST_SHARE, _LEAST_SAMPLED_SHARE = 0.04, 0.01  # of a candidate that is learnt
_UNVISITED = 0.4  # weight of a node that was scored but not reached, whose context the model did not choose
_RACERS = 16  # followers whose noise is looked at, and that are recycled per node, when sampling
# A table is far less sure of a sample than its counts say. These were fitted on SmolVLM's captions at temperature 1.
_ODDS_POWER, _NOISE_POWER = 1.3, 0.55
_SURPRISE = 0.2  # the least weight of all other tokens together
_UNSEEN_WEIGHT = 10.0  # times the probability that the table leaves to them
_TRUST, _SAMPLED_TRUST = 0.5, 0.9  # in the candidates, against the token that was emitted
_LESSONS = 256  # learnt together while drafting rests, since each pass leaves the processor's caches cold
_PROMPT_TOKENS = 2048  # of the prompt's end, looked up like generated text


@dataclass(frozen=True, eq=False)
class NGram(Drafter):
    """Draft from the word sequences that the model has produced so far, and from the prompt. Needs no training.

    The object keeps what it learns, so reusing it makes later requests faster. `order` is the longest context,
    `capacity` the most contexts kept (about 0.5 kB each), and `nodes` fixes the size of the tree. With `recycle` it
    also learns the model's best candidates at every node that is scored, rejected ones included (Token Recycling,
    Luo et al., arXiv 2408.08696).
    """

    runs_on: ClassVar[tuple[str, ...]] = ("text", "image")

    nodes: int | None = None
    order: int = 4
    capacity: int = 200_000
    recycle: bool = True
    table: Table = field(init=False, repr=False)

    def __post_init__(self) -> None:
        checks.count(self, "nodes", high=MOST_NODES, optional=True)
        checks.count(self, "order", high=16)
        if self.capacity != math.inf:
            checks.number(self, "capacity", low=1)
        object.__setattr__(self, "table", Table(self.order, self.capacity))

    @property
    def size(self) -> int | None:
        return self.nodes

    def drafting(self, engine: MethodContext) -> Proposer:
        return _Lookup(self, engine)


def predict(tables: Sequence[Table], context: Context) -> list[tuple[float, int]]:
    """(probability, token), best first. Each context leaves some mass to the next shorter one (Witten-Bell)."""
    odds: dict[int, float] = {}
    left = 1.0
    for start in range(len(context) + 1):
        for table in tables:
            if counts := table.followers(context[start:]):
                total = sum(counts.values())
                doubt = _DOUBT * min(len(counts), max(total, 0.7) ** 0.6)
                unit = left / (total + doubt)
                for token, count in counts.items():
                    odds[token] = odds.get(token, 0.0) + unit * count
                left = unit * doubt
    return sorted(((chance, token) for token, chance in odds.items()), reverse=True)


Noise = Callable[[int, int], float]  # the sampler's, by a guess's level and token


def under_noise(odds: Sequence[tuple[float, int]], noise: Callable[[int], float]) -> list[tuple[float, int]]:
    """The odds of winning the sampler's race, whose noise is known for these tokens, and not for all the others."""
    racers = odds[:_RACERS]
    weights = [(chance**_ODDS_POWER * math.exp(_NOISE_POWER * noise(token)), token) for chance, token in racers]
    left = max(0.0, 1 - sum(chance for chance, _ in racers))
    total = sum(weight for weight, _ in weights) + _SURPRISE + _UNSEEN_WEIGHT * left
    return sorted(((weight / total, token) for weight, token in weights), reverse=True)


def grow(
    tables: Sequence[Table], context: Context, order: int, limit: int, noise: Noise | None = None, faint: float = FAINT
) -> list[Guess]:
    """The `limit` likeliest continuations of `context`, as a tree. Those less likely than `faint` are left out."""

    def children(node: tuple[int, Context]) -> Iterator[tuple[float, int, tuple[int, Context]]]:
        level, history = node
        odds = predict(tables, history)
        for chance, token in odds if noise is None else under_noise(odds, partial(noise, level)):
            yield chance, token, (level + 1, (*history, token)[-order:])

    return best_first((0, context), children, limit, faint)


def _noise_of(row: RequestState) -> Noise | None:
    if not row.request.sample:
        return None
    key = cache(lambda level: derive(row.request.seed, len(row.tokens) + level))
    return lambda level, token: gumbel_at(key(level), token)


class _Lookup(Proposer):
    def __init__(self, method: NGram, engine: MethodContext) -> None:
        self.shared, self.order, self.placeholders = method.table, method.order, engine.adapter.placeholders
        self.recycle, self.fixed, self.prices = method.recycle, is_sized(engine), engine.prices
        # Tables of about one size guess about equally well.
        self.reputation = (outline(method), len(method.table).bit_length() // 2)
        self._asked = False  # for a draft in this step; while drafting rests, so does recycling
        self._lessons: list[tuple[Context, dict[int, float], int]] = []  # that the table has yet to take in

    def _history(self, row: RequestState, length: int) -> Context:
        """The context of the token at `length`."""
        return (*row.prompt.ids[-self.order :], *row.tokens[max(0, length - self.order) : length])[-self.order :]

    def _prompt_table(self, row: RequestState) -> Table:
        """Kept apart from the shared table, where a prompt asked many times would drown out the answers."""
        if self not in row.state:
            ids = row.prompt.ids[-_PROMPT_TOKENS:]
            row.state[self] = Table(self.order, self.order * _PROMPT_TOKENS)
            for index in range(1, len(ids)):
                if ids[index] not in self.placeholders:
                    row.state[self].learn(ids[max(0, index - self.order) : index], {ids[index]: 1})
        table: Table = row.state[self]
        return table

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        self._asked = True
        self._learn()
        return [self._draft(row, limit) for row in rows]

    def _draft(self, row: RequestState, limit: int) -> list[Guess]:
        tables = [self.shared, self._prompt_table(row)]
        faint = max(FAINT, self.prices.break_even)
        return grow(tables, self._history(row, len(row.tokens)), self.order, limit, _noise_of(row), faint)

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        is_drafting, self._asked = self._asked or self.fixed, False
        candidates = self._candidates(rows, verdict) if self.recycle and is_drafting else {}
        for row in rows:
            path = verdict.paths[row] or [TRUNK]
            first = len(row.tokens) - len(path)
            # The raw candidates know nothing of guides. A sample, though, says little of the next time.
            trust = _SAMPLED_TRUST if row.request.sample else _TRUST
            for index, node in enumerate(path, first):
                weights = {token: trust * share for token, share in candidates.pop(Pick(row, node), {}).items()}
                weights[row.tokens[index]] = weights.get(row.tokens[index], 0) + 1 - sum(weights.values())
                self._lessons.append((self._history(row, index), weights, 0))
        for (row, node), shares in candidates.items():
            history = (*self._history(row, row.trunk), *(row.tree.tokens[above] for above in row.tree.path(node)))
            self._lessons.append((history, {token: _UNVISITED * share for token, share in shares.items()}, 1))
        if is_drafting or len(self._lessons) >= _LESSONS:
            self._learn()

    def release(self, row: RequestState) -> None:
        self._learn()

    def _learn(self) -> None:
        lessons, self._lessons = self._lessons, []
        for history, weights, shortest in lessons:
            if usable := {token: weight for token, weight in weights.items() if token not in self.placeholders}:
                self.shared.learn(history, usable, shortest)

    def _candidates(self, rows: Sequence[RequestState], verdict: Verification) -> dict[Pick, dict[int, float]]:
        picks = [Pick(row, node) for row in rows for node in range(len(row.tree))]
        if not picks:
            return {}
        logits = verdict.scores.logits(picks)
        if all(row.request.sample for row in rows):
            # The noise may lift any of many tokens to the top, so their probabilities are learnt as they are.
            temperatures = send([[row.request.params.temperature] for row, _ in picks], logits.device)
            best, tokens = top((logits / temperatures).softmax(-1), min(_RACERS, logits.shape[1]))
            least = _LEAST_SAMPLED_SHARE
        else:
            best, tokens = top(logits, min(_CANDIDATES, logits.shape[1]))
            best, least = (best * _SHARPNESS).softmax(-1), _LEAST_SHARE
        shares, ids = read_with_indices(best, tokens)
        return {
            pick: {token: share for token, share in zip(own_ids, own, strict=True) if share > least}
            for pick, own_ids, own in zip(picks, ids, shares, strict=True)
        }
