"""The tokens that hang below a request's settled text: a draft, or the beams of a search."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

TRUNK = -1  # the parent of top-level nodes: the last settled token, or the end of the prompt


class Tree:
    """Nodes in order of creation, so parents come first. The first `cached` have their keys in the cache."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.cached = 0
        self.stores = True  # whether the new nodes' keys and values will be needed after their pass
        self._lineages: list[int] = []  # bit i is set if node i is this node or an ancestor
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        """The child of `parent` that holds `token`, created if need be."""
        node = self._children.setdefault((parent, token), len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depth(parent) + 1)
            self._lineages.append(1 << node | (0 if parent == TRUNK else self._lineages[parent]))
        return node

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def reach(self, tokens: Sequence[int]) -> int:
        """The deepest node on the way to `tokens` from the top."""
        node = TRUNK
        for token in tokens:
            if (node, token) not in self._children:
                break
            node = self._children[node, token]
        return node

    def grow(self, tokens: Sequence[int]) -> int:
        """The node that ends the path `tokens` from the top, created with its ancestors if need be."""
        return reduce(self.add, tokens, TRUNK)

    def depth(self, node: int) -> int:
        return -1 if node == TRUNK else self.depths[node]

    def path(self, node: int) -> list[int]:
        """The nodes from the top down to `node`."""
        nodes = []
        while node != TRUNK:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def text(self, node: int) -> list[int]:
        """The tokens from the top down to `node`."""
        return [self.tokens[above] for above in self.path(node)]

    def inputs(self, nodes: range) -> Sequence[int] | Tensor:
        """What the decoder is fed for these nodes: ids, or embeddings [nodes, d]."""
        return self.tokens[nodes.start : nodes.stop]

    def parts(self, size: int) -> list[range]:
        """The cached nodes in runs of about `size`, of which none sees a later one."""
        return [range(start, min(start + size, self.cached)) for start in range(0, self.cached, size)]

    def lineage(self, leaves: Sequence[int]) -> list[int]:
        """`leaves` and all their ancestors, in order."""
        bits = 0
        for leaf in leaves:
            bits |= 0 if leaf == TRUNK else self._lineages[leaf]
        return [node for node in range(bits.bit_length()) if bits >> node & 1]

    def visibility(self, nodes: range | None = None) -> NDArray[np.bool_]:
        """[nodes, all up to the last of them]: each sees itself and its ancestors. By default, the new nodes."""
        start, stop = (self.cached, len(self)) if nodes is None else (nodes.start, nodes.stop)
        if (start, stop) == (0, 1):  # every step without a draft
            return np.ones((1, 1), np.bool_)
        width = (stop + 7) // 8
        packed = b"".join(bits.to_bytes(width, "little") for bits in self._lineages[start:stop])
        rows = np.frombuffer(packed, np.uint8).reshape(stop - start, width)
        return np.unpackbits(rows, axis=1, count=stop, bitorder="little").view(np.bool_)

    def prune(self, nodes: Sequence[int]) -> dict[int, int]:
        """Keep only `nodes`, which are cached, in order, and include their ancestors. Returns their new numbers."""
        first = next((place for place, node in enumerate(nodes) if place != node), len(nodes))
        moved = [(node, self.parents[node], self.tokens[node]) for node in nodes[first:]]
        for node in range(first, len(self)):
            del self._children[self.parents[node], self.tokens[node]]
        for values in (self.tokens, self.parents, self.depths, self._lineages):
            del values[first:]
        numbers = {node: node for node in range(TRUNK, first)}
        for node, parent, token in moved:
            numbers[node] = self.add(numbers[parent], token)
        self.cached = len(self)
        return numbers
