"""A trained drafter on its target's device, with its weights packed."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.host import send
from mmdecode.core.model import Adapter, ForwardContext, Rotary, Runtime
from mmdecode.runner.kernels.drafter import FusedDrafter
from mmdecode.runner.kernels.fused import FusedLayers
from mmdecode.runner.kernels.linears import INT8, PLAIN, best_kernel, fuse
from mmdecode.runner.prefill import PrefillContext
from mmdecode.runner.tuned import TunedLayer
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.speculative.network import DraftNetwork, Network
from mmdecode.speculative.target_states import head_rows, table_rows

USES_INT8 = True  # for a fused drafter's weights, which halves what a level reads and hardly changes a guess


class DraftRuntime(Runtime):
    """A drafter's layers. Few of their outputs need logits, so the head is left to the caller."""

    name = "drafter"
    tabulates = True

    def __init__(self, network: DraftNetwork, kernel: str = PLAIN) -> None:
        self.depth = len(network.layers)
        self._rotary = network.rotary()
        self.load(network, kernel)

    def load(self, network: DraftNetwork, kernel: str) -> None:
        self.network = network
        self.layers = [TunedLayer(layer, kernel) for layer in network.layers]
        self._fused = [layer.fused and FusedLayers([layer.fused]) for layer in self.layers]
        self.gathers = not all(self._fused)

    def layer(self, index: int, hidden: Tensor, context: ForwardContext, wanted: Tensor | None = None) -> Tensor:
        """With `wanted`, the output at only those tokens."""
        if (fused := self._fused[index]) and self.depth == 1 and (metadata := context.fusable(index)):
            return fused(range(1), hidden, metadata)
        layer = self.layers[index]
        residual, normed = (None if index else self.network.enter(hidden)) or (hidden, layer.input_norm(hidden))
        mixed = layer.attend_normed(index, normed, context)
        if isinstance(context, PrefillContext) and index == self.depth - 1:
            return residual  # only a prompt's keys and values are ever used
        if wanted is not None:
            residual, mixed = residual[wanted], mixed[wanted]
        hidden = residual + layer.out(mixed)
        return hidden + layer.mlp(hidden)

    def norm(self, hidden: Tensor) -> Tensor:
        return self.network.leave(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        return hidden

    def rotary(self, layer: int, like: Tensor, positions: Tensor) -> Rotary:
        return self._rotary(like, positions)

    def window(self, layer: int) -> int | None:
        return self.network.window(layer)


class _Packed(nn.Module):
    def __init__(self, linear: nn.Linear, kernel: str) -> None:
        super().__init__()
        self.product = fuse(kernel, [linear])

    def forward(self, hidden: Tensor) -> Tensor:
        return self.product(hidden)


def _pack_linears(module: nn.Module, kernel: str) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, _Packed(child, kernel))
        elif name != "layers":  # `DraftRuntime` packs those
            _pack_linears(child, kernel)


def _is_fusable(checkpoint: Checkpoint) -> bool:
    """Those that `train-drafter` makes. Any other is for a model so large that Python's share is small."""
    return type(checkpoint.network) is Network and bool(checkpoint.network.layers) and checkpoint.vocabulary is not None


def own_table(checkpoint: Checkpoint, target: VisionAdapter) -> Tensor | None:
    """The drafter's own embedding table, if the target's will not do."""
    return checkpoint.embeddings if checkpoint.needs_own_embeddings(target) else None


def embed(ids: Tensor, table: Tensor | None, target: VisionAdapter) -> Tensor:
    """`ids` are on the CPU."""
    if table is None:
        return table_rows(target, ids)
    return table[send(ids.masked_fill(ids >= len(table), 0), table.device)]


class BoundDrafter(Adapter):
    """It holds nothing of the target but copies, so that it does not keep a model alive."""

    def __init__(self, checkpoint: Checkpoint, target: VisionAdapter, like: Tensor) -> None:
        self.device, self.dtype, self.vocabulary = like.device, like.dtype, target.vocabulary
        self.depth = len(checkpoint.network.layers)
        self.ids = None if checkpoint.vocabulary is None else checkpoint.vocabulary.to(like.device)
        self.table = None if (table := own_table(checkpoint, target)) is None else table.to(like)
        self._kernel = best_kernel() if like.is_cpu and like.dtype == torch.float32 else PLAIN
        self._fuses = self._kernel == "native" and _is_fusable(checkpoint)
        if self._fuses and USES_INT8:
            self._kernel = INT8
        self._runtime: DraftRuntime | None = None
        self._trimmed: Callable[[Tensor], Tensor] | None = None
        if checkpoint.vocabulary is not None and checkpoint.network.predicts_states:
            rows = head_rows(target, checkpoint.vocabulary)
            head = nn.Linear(rows.shape[1], len(rows), bias=False, device="meta")
            head.weight = nn.Parameter(rows.to(like), requires_grad=False)
            self._trimmed = fuse(self._kernel, [head])
        self.load(checkpoint.network, target)

    @torch.no_grad()
    def load(self, network: DraftNetwork, target: VisionAdapter) -> None:
        """Take a copy of these weights. Requests in flight go on with the keys and values that they have."""
        self.model = self.network = copy.deepcopy(network).to(self.device, self.dtype).requires_grad_(False)
        heads = self.network.draft_heads
        self.link_tables = None
        if heads is not None and heads.link is not None:
            assert self.ids is not None
            rows = head_rows(target, self.ids).to(self.device, self.dtype)
            self.link_tables = heads.link.tables(table_rows(target, self.ids.cpu()), rows)
        if self._runtime is None:
            self._runtime = DraftRuntime(self.network, self._kernel)
        else:
            self._runtime.load(self.network, self._kernel)
        if self._kernel != PLAIN:
            _pack_linears(self.network, self._kernel)
        self.fused = self._fused(self._runtime) if self._fuses else None

    def _fused(self, runtime: DraftRuntime) -> FusedDrafter | None:
        network: Any = self.network
        layer = runtime.layers[0].fused
        if layer is None:  # its sizes are not whole vectors
            return None
        return FusedDrafter(network.fc.product, layer, self.head, network.rotary(), digits=1)

    @property
    def head(self) -> Any:
        """From `before_head` to logits; `None` where that is the whole of the target's head."""
        return self._trimmed if self.network.predicts_states else self.network.lm_head

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        assert self._runtime is not None
        return self._runtime

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError("a drafter is fed slots, and never ids")
