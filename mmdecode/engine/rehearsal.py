"""A drafter's passes through some of the target's own layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from mmdecode.core.host import take
from mmdecode.core.state import RequestState
from mmdecode.core.tree import Tree
from mmdecode.runner.interface import DecodeItem, ModelRunner, SeqId


class RunnerRehearsal:
    """A `Rehearsal` on each request's main branch. Guides and interventions have no part in it."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.sequences: dict[RequestState, SeqId] = {}  # kept up by the executor

    def logits(self, trees: Mapping[RequestState, Tree], layers: Sequence[int]) -> Tensor:
        items = [DecodeItem.of(self.sequences[row], tree) for row, tree in trees.items()]
        result = self.runner.decode_through(items, layers)
        for tree in trees.values():
            tree.cached = len(tree)
        return take(result.output.logits, result.rows(items))

    def discard(self, rows: Iterable[RequestState]) -> None:
        for row in rows:
            self.runner.keep(self.sequences[row], ())
