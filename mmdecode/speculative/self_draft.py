from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import MOST_NODES, Guess, Proposer, Rehearsal
from mmdecode.core.method import Drafter
from mmdecode.core.model import Adapter, Feature
from mmdecode.core.notation import outline
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK, Tree
from mmdecode.errors import require
from mmdecode.speculative.dynamic_tree import LevelGrower, Tip, TreeBounds


@dataclass(frozen=True, eq=False)
class SelfDraft(Drafter):
    """Draft with some of the model's own layers, on its own cache. Needs no training and no second model.

    `exit` runs only that many layers from the start (LayerSkip, Elhoushi et al., arXiv 2404.16710). `skip` leaves out
    the layers that it lists, counted from 0 (SWIFT, Xia et al., arXiv 2410.06916); with neither, those are all odd ones
    but the last. A chain ends after `depth` guesses, or at one whose odds are below `confidence` (Kangaroo, Liu et al.,
    arXiv 2404.18911). It pays only if the share of right guesses exceeds the share of the model that runs, and
    otherwise rests, unless `nodes` is given.
    """

    needs = frozenset({Feature.SKIPPING})

    exit: int | None = None
    skip: tuple[int, ...] | None = None
    confidence: float = 0.6
    depth: int = 6
    nodes: int | None = None

    def __post_init__(self) -> None:
        checks.count(self, "nodes", high=MOST_NODES, optional=True)
        checks.count(self, "exit", optional=True)
        checks.number(self, "confidence", high=1)
        checks.count(self, "depth")

    @property
    def size(self) -> int | None:
        return self.nodes

    def layers(self, depth: int) -> list[int]:
        """Those that a draft runs through."""
        is_default = self.exit is None and self.skip is None
        skipped = range(1, depth - 1, 2) if is_default else self.skip or ()
        return [layer for layer in range(self.exit or depth) if layer not in skipped]

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        depth = adapter.depth
        require((self.exit or 0) <= depth, f"SelfDraft's exit is past this model's {depth} layers.")
        require(
            set(self.skip or ()) <= set(range(depth)),
            f"SelfDraft's skip names a layer outside this model's, which are 0 to {depth - 1}.",
        )
        require(self.layers(depth), "SelfDraft's exit and skip leave no layer to draft with.")

    def drafting(self, engine: MethodContext) -> Proposer:
        return _Rehearsing(self, engine)


class _Levels:
    def __init__(self, rehearsal: Rehearsal, layers: Sequence[int], rows: Sequence[RequestState]) -> None:
        self.rehearsal, self.layers, self.rows = rehearsal, layers, rows
        self.trees = [Tree() for _ in rows]

    def roots(self) -> Tensor:
        return self._after({number: row.tokens[-1] for number, row in enumerate(self.rows)})

    def below(self, tips: Sequence[Tip]) -> Tensor:
        return self._after({tip.row: tip.token for tip in tips})

    def _after(self, tokens: dict[int, int]) -> Tensor:
        """The logits once these rows' chains are a token longer."""
        for number, token in tokens.items():
            chain = self.trees[number]
            chain.add(len(chain) - 1 if chain else TRUNK, token)
        return self.rehearsal.logits({self.rows[number]: self.trees[number] for number in tokens}, self.layers)


class _Rehearsing(Proposer):
    def __init__(self, method: SelfDraft, engine: MethodContext) -> None:
        self.rehearsal: Rehearsal = engine.rehearsal
        self.layers = method.layers(engine.adapter.depth)
        bounds = TreeBounds(method.depth, width=1, confidence=method.confidence)
        self.grower = LevelGrower(bounds, engine.adapter.device, engine.prices)
        self.reputation = outline(method)

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        try:
            return self.grower.grow(_Levels(self.rehearsal, self.layers, rows), rows, limit)
        finally:
            self.rehearsal.discard(rows)
