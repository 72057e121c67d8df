"""What the engine asks of a model runner. Everything that crosses this interface is plain data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmdecode.core.model import Feature, Output, Runtime
from mmdecode.core.prompt import Layout
from mmdecode.core.prompt_state import PromptState
from mmdecode.core.tree import Tree

SeqId = int


class Place(NamedTuple):
    """The tokens that an edit is handed."""

    layer: int
    positions: Tensor  # [n] on the CPU: the output position that each predicts; 0 for the prompt's last
    layout: Layout  # of the prompt's keys in this layer
    visible: Tensor | None = None  # [n, keys], for scores


@dataclass(frozen=True, eq=False)
class Edit:
    """Changes to one sequence's attention scores [heads, n, keys], and to its MLP and layer outputs [n, d]."""

    layers: frozenset[int]
    scores: Callable[[Tensor, Place], Tensor] | None = None
    hidden: Callable[[Tensor, Place], Tensor] | None = None
    whole_prompt: bool = True  # or else only its last token, and the generated ones
    mlp: Callable[[Tensor, Place], Tensor] | None = None
    reader: Callable[[Tensor, Tensor, Place], Tensor | None] | None = None  # of attention weights and values
    owner: Hashable = None  # with the layer, the key of what `reader` returns in `Output.readings`

    @property
    def is_private(self) -> bool:
        """Whether the prompt is computed in another way than usual, so that its keys and values cannot be shared."""
        return self.whole_prompt or self.mlp is not None


@dataclass(frozen=True, eq=False)
class PrefillItem:
    """The prompt's tokens from those that the sequence has, up to `stop`. A dropper's prompt must come whole."""

    seq: SeqId
    prompt: PromptState
    stop: int
    room: int = 0  # how many more tokens the sequence may come to hold after its prompt
    prompt_taps: Collection[int] = ()
    edits: Sequence[Edit] = ()


@dataclass(frozen=True, eq=False)
class DecodeItem:
    """The new nodes of one sequence's tree. They come after its cached nodes."""

    seq: SeqId
    inputs: Sequence[int] | Tensor  # ids, or embeddings [new nodes, d]
    depths: Sequence[int]  # of all nodes; 0 directly below the settled tokens
    visible: NDArray[np.bool_]  # [new nodes, all nodes]: in a tree, each one's ancestors and itself
    edits: Sequence[Edit] = ()
    watches: Collection[int] = ()  # layers whose attention weights are wanted
    stores: bool = True  # False keeps the new nodes out of the cache, and the sequence as it was

    @classmethod
    def of(
        cls,
        seq: SeqId,
        tree: Tree,
        nodes: range | None = None,
        edits: Sequence[Edit] = (),
        watches: Collection[int] = (),
    ) -> DecodeItem:
        """For some `nodes` of a tree; by default, those that are not cached."""
        nodes = range(tree.cached, len(tree)) if nodes is None else nodes
        stores = tree.stores or bool(edits)  # an edit reads its keys from the cache
        return cls(seq, tree.inputs(nodes), tree.depths[: nodes.stop], tree.visibility(nodes), edits, watches, stores)


@dataclass(frozen=True, eq=False)
class PassOutput:
    output: Output
    starts: Sequence[int]  # per item, its first row of `output`

    def rows(self, items: Sequence[DecodeItem], wanted: slice = slice(None)) -> list[int]:
        """Those of `output` that hold each item's `wanted` new nodes, in the order of the items."""
        spans = (range(start, start + len(item.inputs)) for start, item in zip(self.starts, items, strict=True))
        return [row for span in spans for row in span[wanted]]


class ModelRunner(ABC):
    """Runs passes, and owns the key/value cache. It serves one thread.

    A sequence holds settled tokens, the prompt's first, and then the cached nodes of a tree.
    """

    runtime: Runtime
    supports: frozenset[Feature]
    reason = ""  # why it supports no more than that

    @abstractmethod
    def create(self) -> SeqId:
        """An empty sequence."""

    @abstractmethod
    def prefill(self, items: Sequence[PrefillItem], taps: Collection[int] = ()) -> PassOutput:
        """One row per item, for its last token. After an error, the sequences can only be freed."""

    @abstractmethod
    def decode(self, items: Sequence[DecodeItem], taps: Collection[int] = ()) -> PassOutput:
        """One row per new node. After an error, the sequences are as they were."""

    def decode_through(self, items: Sequence[DecodeItem], layers: Sequence[int]) -> PassOutput:
        """`decode` with only these layers, for `Feature.SKIPPING`. Drop the nodes again before any other pass."""
        raise NotImplementedError

    @abstractmethod
    def keep(self, seq: SeqId, nodes: Sequence[int], settle: int = 0) -> None:
        """Drop all other cached nodes. The first `settle` of those kept become settled tokens."""

    @abstractmethod
    def fork(self, seq: SeqId, length: int, capacity: int = 0) -> SeqId:
        """A new sequence with the first `length` settled tokens. `capacity` says how long its prompt will be."""

    @abstractmethod
    def truncate(self, seq: SeqId, length: int) -> None:
        """Drop the tree, and all generated tokens but the first `length`."""

    @abstractmethod
    def free(self, seq: SeqId) -> None: ...

    @abstractmethod
    def used_bytes(self, seq: SeqId) -> int:
        """Of the keys and values that a sequence holds."""

    @property
    @abstractmethod
    def allocated_bytes(self) -> int:
        """Of the whole cache, free slots included."""

    @property
    @abstractmethod
    def sequences(self) -> int:
        """How many there are."""

    def trim(self) -> None:  # noqa: B027
        """Give back what memory it can."""

    @abstractmethod
    def read_attention(self, prompt: PromptState, queries: Tensor, upcoming: bool) -> Tensor:
        """For a dropper: `PromptState.attention`, or `upcoming_attention`."""
