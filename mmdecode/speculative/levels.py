"""One draft of a trained drafter. It first takes in the emitted tokens, each with the target's true state.

A guess is then joined with its parent's output, in the place of that state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from mmdecode.core.host import take
from mmdecode.core.tree import TRUNK, Tree
from mmdecode.runner.interface import DecodeItem, SeqId
from mmdecode.runner.kernels.drafter import FusedDrafter, Slot
from mmdecode.runner.layers import LayerRunner
from mmdecode.speculative.dynamic_tree import Tip
from mmdecode.speculative.network import DraftNetwork

EmbedTokens = Callable[[Sequence[int]], Tensor]


@dataclass(frozen=True)
class Unread:
    """What the rows have emitted since their last draft, one row after the other."""

    seqs: Sequence[SeqId]
    counts: Sequence[int]  # per row
    tokens: Sequence[int]
    states: Tensor  # [tokens, d]


def _settle(runner: LayerRunner, unread: Unread) -> None:
    for seq, count in zip(unread.seqs, unread.counts, strict=True):
        runner.keep(seq, range(count), settle=count)


class RunnerLevels:
    """For any network and device. `states` are the outputs of the newest level. `contexts` are the rows' own."""

    def __init__(
        self,
        runner: LayerRunner,
        network: DraftNetwork,
        embed: EmbedTokens,
        head: Callable[[Tensor], Tensor],
        unread: Unread,
        contexts: Sequence[Tensor],
    ) -> None:
        self.runner, self.network, self.embed, self.head = runner, network, embed, head
        self.seqs, self.contexts = unread.seqs, contexts
        self.trees = [Tree() for _ in unread.seqs]
        self.nodes = [TRUNK] * len(unread.seqs)  # the newest level's tips, in their trees

        owners = [row for row, count in enumerate(unread.counts) for _ in range(count)]
        chains = zip(
            unread.seqs, self._slots(owners, unread.tokens, unread.states).split(list(unread.counts)), strict=True
        )
        items = [DecodeItem(seq, own, range(len(own)), np.tri(len(own), dtype=np.bool_)) for seq, own in chains]
        self.states = self._run(items, wanted=slice(-1, None))
        _settle(runner, unread)

    def roots(self) -> Tensor:
        return self.head(self.states)

    def below(self, tips: Sequence[Tip]) -> Tensor:
        self.nodes = [self.trees[tip.row].add(self.nodes[tip.parent], tip.token) for tip in tips]
        parents = take(self.states, [tip.parent for tip in tips])
        inputs = self._slots([tip.row for tip in tips], [tip.token for tip in tips], parents)
        items, start = [], 0
        for row, members in groupby(tip.row for tip in tips):
            tree, stop = self.trees[row], start + len(list(members))
            items.append(DecodeItem(self.seqs[row], inputs[start:stop], tree.depths, tree.visibility()))
            tree.cached, start = len(tree), stop
        self.states = self._run(items, wanted=slice(None))
        return self.head(self.states)

    def _slots(self, rows: Sequence[int], tokens: Sequence[int], states: Tensor) -> Tensor:
        contexts = torch.stack([self.contexts[row] for row in rows]) if self.contexts else None
        return self.network.join(self.embed(tokens), states, contexts)

    def _run(self, items: Sequence[DecodeItem], wanted: slice) -> Tensor:
        """The outputs of each item's `wanted` nodes."""
        result = self.runner.decode(items)
        return take(result.output.states[self.runner.runtime.depth], result.rows(items, wanted))


class FusedLevels:
    """The same with one native call per level, on the same cache. `nodes` is the most that a row's tree will hold."""

    def __init__(
        self,
        runner: LayerRunner,
        drafter: FusedDrafter,
        embed: EmbedTokens,
        unread: Unread,
        nodes: int,
        has_heads: bool,
    ) -> None:
        self.drafter, self.embed = drafter, embed
        runner.cache.prepare({seq: count + nodes for seq, count in zip(unread.seqs, unread.counts, strict=True)})
        self.sequences = [runner.cache.sequences[seq] for seq in unread.seqs]
        self.sizes = [0] * len(unread.seqs)  # of the trees
        self.ancestors = [0] * len(unread.seqs)  # of the newest level's tips
        self.depth = 0

        slots: list[Slot] = []
        for sequence, count in zip(self.sequences, unread.counts, strict=True):
            slots += [Slot(sequence, node, node, None, len(slots) + node, node == count - 1) for node in range(count)]
        self.states, self._logits = drafter(slots, embed(unread.tokens), unread.states, with_logits=not has_heads)
        _settle(runner, unread)

    def roots(self) -> Tensor:
        assert self._logits is not None
        return self._logits

    def below(self, tips: Sequence[Tip]) -> Tensor:
        slots, lineages = [], []
        for tip in tips:
            node = self.sizes[tip.row]
            self.sizes[tip.row] += 1
            lineages.append(self.ancestors[tip.parent] | 1 << node)
            slots.append(Slot(self.sequences[tip.row], node, self.depth, lineages[-1], tip.parent))
        self.ancestors = lineages
        self.depth += 1
        self.states, self._logits = self.drafter(slots, self.embed([tip.token for tip in tips]), self.states)
        return self.roots()
