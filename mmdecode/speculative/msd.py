from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

import torch
from torch import nn

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import MOST_NODES, Proposer
from mmdecode.core.method import Drafter
from mmdecode.core.model import Adapter, Feature
from mmdecode.core.notation import LATER, SECRET, outline
from mmdecode.errors import require
from mmdecode.speculative.bound import BoundDrafter
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.speculative.dynamic_tree import TreeBounds, is_sized
from mmdecode.speculative.network import VisualMode
from mmdecode.speculative.predicting import Predicting
from mmdecode.speculative.target_states import table_rows

# A drafter that suits its model has the next token among its guesses most of the time, even when sampling.
_LEAST_DRAFTS, _LEAST_SHARE = 8, 0.1  # few drafts, since one that does not soon rests


@dataclass(frozen=True, eq=False)
class MSD(Drafter):
    """Draft with a small trained network that reads the target's hidden states: MSD, ViSpec or EAGLE-3.

    Multimodal Speculative Decoding is by Lin et al., 2025, arXiv 2505.14260. `path` is a folder or hub name: made by
    `mmdecode train-drafter`, or in the layout of MSD's, ViSpec's or EAGLE-3's published checkpoints. `revision` and
    `token` are for the hub. `visual` is how an MSD drafter sees the image; by default, as it was trained (raw for the
    authors'). `layers` corrects which of the target's `hidden_states` an EAGLE-3 drafter reads. `depth` and `top_k`
    bound the tree, and `nodes` fixes its size. Unlike the authors' code it verifies with shared noise, so sampled
    output too is the same as without it.
    """

    needs = frozenset({Feature.EMBEDDINGS})

    path: str
    nodes: int | None = None
    visual: Literal["raw", "pooled", "absent"] | None = None
    depth: int = 6
    top_k: int = 10
    revision: str | None = field(default=None, metadata=LATER)
    token: str | None = field(default=None, metadata=SECRET, repr=False)
    layers: tuple[int, ...] | None = field(default=None, metadata=LATER)

    def __post_init__(self) -> None:
        checks.count(self, "nodes", high=MOST_NODES, optional=True)
        checks.choice(self, "visual", get_args(VisualMode), optional=True)
        checks.count(self, "depth")
        checks.count(self, "top_k")
        require(self.layers is None or len(self.layers) > 0, "MSD's layers must list at least one.")

    def __getstate__(self) -> dict[str, Any]:
        """A copy, or another process, loads the weights for itself."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def size(self) -> int | None:
        return self.nodes

    @cached_property
    def checkpoint(self) -> Checkpoint:
        name = os.fspath(self.path)
        found = Checkpoint.load(name, self.revision, self.token, self.layers and tuple(self.layers))
        kind = found.network.kind
        require(self.visual is None or kind == "MSD", f"{name!r} sees images as {kind} does. Leave visual out.")
        require(self.layers is None or kind == "EAGLE-3", f"layers is for EAGLE-3 drafters, and {name!r} is {kind}'s.")
        return found

    @cached_property
    def _bound(self) -> WeakKeyDictionary[nn.Module, BoundDrafter]:
        return WeakKeyDictionary()

    @cached_property
    def _watch(self) -> _Watch:
        return _Watch(os.fspath(self.path), self.checkpoint.network.kind)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        self.checkpoint.check(adapter, os.fspath(self.path))

    def taps(self, depth: int) -> Collection[int]:
        return self.checkpoint.network.taps(depth)

    def prompt_taps(self, depth: int) -> Collection[int]:
        return {0, *self.checkpoint.network.taps(depth)}

    def fork(self) -> MSD:
        """The same drafter, whose `bound` weights can be changed without touching this one's."""
        other = replace(self)
        vars(other)["checkpoint"] = self.checkpoint
        return other

    def bound(self, target: VisionAdapter) -> BoundDrafter:
        """The drafter on that model's device, made once."""
        like = table_rows(target, torch.zeros(1, dtype=torch.long))
        bound = self._bound.get(target.model)
        if bound is None or (bound.device, bound.dtype) != (like.device, like.dtype):
            bound = self._bound[target.model] = BoundDrafter(self.checkpoint, target, like)
        return bound

    def drafting(self, engine: MethodContext) -> Proposer:
        bounds = TreeBounds(self.depth, self.top_k, thrifty=not is_sized(engine))
        proposer = Predicting(self.bound(VisionAdapter.of(engine.adapter)), engine, bounds, self.visual, self._watch)
        proposer.reputation = outline(self)
        return proposer


@dataclass
class _Watch:
    """The output is exact with any drafter, so nothing else would show that one does not suit its model."""

    name: str
    kind: str
    drafts: int = 0
    hits: int = 0
    has_warned: bool = False

    def __call__(self, hit: bool) -> None:
        self.drafts += 1
        self.hits += hit
        if self.has_warned or self.drafts < _LEAST_DRAFTS or self.hits >= _LEAST_SHARE * self.drafts:
            return
        self.has_warned = True
        other_cause = " Its config may also name the wrong `layers`." if self.kind == "EAGLE-3" else ""
        warnings.warn(
            f"The drafter {self.name!r} is hardly ever right: {self.hits} of its {self.drafts} drafts had the next "
            "token. The answers are unchanged, but no faster. It may be for another model or kind of text."
            f"{other_cause}",
            stacklevel=1,
        )
