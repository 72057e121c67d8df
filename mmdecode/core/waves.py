"""Decoding in waves: each pass feeds several nodes, and draws several cells of a picture at once.

A cell is a position in the output. Wave 0 is the prefill.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mmdecode.core.tree import TRUNK, Tree

Numbers = NDArray[np.int64]

UNKNOWN = -1  # the token of a cell that is still to be drawn


@dataclass(frozen=True, eq=False, kw_only=True)
class WaveOrder:
    """What each wave feeds and draws. It does not depend on the tokens. Nodes are numbered as they are fed."""

    drawn_in: Numbers  # [cells] the wave
    readers: Numbers  # [cells, n] the nodes of that wave whose mean logits predict it; `TRUNK` for the prompt's end
    heads: Numbers | None = None  # [cells, n] which of the heads, where a node's logits are several side by side

    fed_in: Numbers  # [nodes] the wave
    depths: Numbers  # [nodes] the position, counted from the end of the prompt
    sources: Numbers  # [nodes] the cell whose token it holds
    hidden_from: Numbers | None = None  # [nodes] the first wave that no longer sees it

    two_way: bool = False  # whether a node also sees those at later positions, if they have been fed
    stores_last: bool = True  # False keeps the last wave out of the cache, which is worth it where that is wide

    @classmethod
    def raster(cls, length: int) -> WaveOrder:
        """One cell a wave, as ordinary decoding."""
        cells = np.arange(length)
        fed = cells[:-1]
        return cls(drawn_in=cells, readers=cells[:, None] + TRUNK, fed_in=fed + 1, depths=fed, sources=fed)

    @cached_property
    def sequence(self) -> Numbers:
        """The cells in the order of drawing, which is that of a request's tokens."""
        return self.drawn_in.argsort(kind="stable")

    @cached_property
    def _drawn_before(self) -> Numbers:
        return np.concatenate([[0], np.bincount(self.drawn_in).cumsum()])

    def cells(self, waves: range) -> Numbers:
        return self.sequence[self._drawn_before[waves.start] : self._drawn_before[waves.stop]]

    def nodes(self, waves: range) -> range:
        return range(*self.fed_in.searchsorted([waves.start, waves.stop]).tolist())

    def visibility(self, nodes: range) -> NDArray[np.bool_]:
        """[nodes, all up to the last of them]. It is the same however many waves share a pass."""
        queries, keys = slice(nodes.start, nodes.stop), slice(nodes.stop)
        wave = self.fed_in[queries, None]
        visible = self.fed_in[keys] <= wave
        if not self.two_way:
            visible &= self.depths[keys] <= self.depths[queries, None]
        if self.hidden_from is not None:
            visible &= wave < self.hidden_from[keys]
        return visible


class Waves(Tree):
    """One picture in progress, in the place of a request's tree. Its nodes stay cached, and are never settled.

    To guides it looks like a chain: the pick for a cell names the one before it.
    """

    def __init__(self, order: WaveOrder, given: Numbers | None = None) -> None:
        super().__init__()
        self.order = order
        self.canvas = np.full(len(order.drawn_in), UNKNOWN) if given is None else given.copy()  # [cells] tokens
        self.current = range(1)  # the waves of the latest pass
        self._passes: list[range] = []  # the nodes of each

    def feed(self, stop: int, most_nodes: int) -> None:
        """Add the next wave before `stop`. While a wave draws only given cells, the one after it shares its pass."""
        order, first = self.order, self.current.stop
        last = first
        while last + 1 < stop and (self.canvas[order.cells(range(last, last + 1))] != UNKNOWN).all():
            if len(order.nodes(range(first, last + 2))) > most_nodes:
                break
            last += 1
        self.current = range(first, last + 1)
        nodes = order.nodes(self.current)
        self._passes.append(nodes)
        self.tokens += self.canvas[order.sources[nodes.start : nodes.stop]].tolist()
        self.depths += order.depths[nodes.start : nodes.stop].tolist()
        self.stores = order.stores_last or self.current.stop < stop

    def visibility(self, nodes: range | None = None) -> NDArray[np.bool_]:
        return self.order.visibility(range(self.cached, len(self)) if nodes is None else nodes)

    def parts(self, size: int) -> list[range]:
        return [nodes for nodes in self._passes if nodes.stop <= self.cached]

    def depth(self, node: int) -> int:
        return node

    def text(self, node: int) -> list[int]:
        """With `UNKNOWN` for the cells that are still to be drawn."""
        tokens: list[int] = self.canvas[: node + 1].tolist()
        return tokens
