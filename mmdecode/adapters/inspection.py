"""Looking inside the vision encoder while it encodes, on a twin of the model and with fused attention."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.adapters.encoding import HasEncoder
from mmdecode.adapters.features import Features
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import Visual
from mmdecode.runner.encoder.merging import Merger
from mmdecode.runner.kernels.operators import padding_of
from mmdecode.runner.reroute import attentions_of, reroute

Rewrite = Callable[[Tensor], Tensor]

_QUERY_BLOCK = 128  # queries whose attention weights exist at one time


@dataclass(frozen=True, eq=False)
class Glimpse:
    """One encoder layer at work on an image's crops, each of P positions. A class token is position 0."""

    queries: Tensor  # [crops, heads, P, size], times the attention's scale
    keys: Tensor  # [crops, heads, P, size]
    states: Tensor  # [crops, P, width], the layer's output
    padding: Tensor  # [crops, P], true where a position is hidden from the others

    def attention(self, has_cls: bool) -> Tensor:
        """[crops, P] head-averaged attention from the class token, or else averaged over all queries."""
        queries = self.queries[:, :, :1] if has_cls else self.queries
        keys, hidden = self.keys.float().transpose(2, 3), self.padding[:, None, None]
        blocks = (block.float() @ keys for block in queries.split(_QUERY_BLOCK, 2))
        sums = [logits.masked_fill_(hidden, -torch.inf).softmax(-1).sum((1, 2)) for logits in blocks]
        return torch.stack(sums).sum(0) / (queries.shape[1] * queries.shape[2])


@dataclass(frozen=True, eq=False)
class Inspection:
    """One encoding of an image, with what some of the encoder's layers held meanwhile."""

    features: Features
    layers: dict[int, Glimpse]  # under the numbers that were asked for
    tokens: Tensor  # [crops, P] on the CPU: the row of `features` that each position goes into, or -1 for none

    def per_token(self, values: Tensor) -> Tensor:
        """[crops, P, ...] summed over each token's patches, to [N, ...] in float32."""
        count, values = len(self.features.embeds), values.flatten(0, 1).float()
        rows = (self.tokens.flatten() % (count + 1)).to(values.device)
        return values.new_zeros(count + 1, *values.shape[1:]).index_add_(0, rows, values)[:count]


class Watcher:
    """Stands in for the attention of the watched layers, and notes what passes through them."""

    def __init__(self, patch_states: Callable[[Any], Tensor], merger: Merger | None = None) -> None:
        self.patch_states = patch_states
        self.merger = merger
        self.calls: dict[int, list[Glimpse]] = {}

    def enter(self, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.padding = padding_of(arguments[1]) if len(arguments) > 1 else None
        self.parts: list[tuple[Tensor, Tensor]] = []  # one for each window, where the encoder attends in windows

    def note(self, query: Tensor, key: Tensor, scale: float) -> None:
        self.parts.append((query * scale, key))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.note(query, key, scale)
        if self.merger:
            return self.merger.attend(query, key, value, scale)
        mask = None if self.padding is None else ~self.padding[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale).transpose(1, 2)

    def leave(self, index: int, layer: nn.Module, arguments: Any, output: Any) -> None:
        queries, keys = (torch.cat(parts, 2) for parts in zip(*self.parts, strict=True))
        if self.merger:
            queries, keys = self.merger.spread(queries), self.merger.spread(keys)
        padding = torch.zeros_like(keys[:, 0, :, 0], dtype=torch.bool) if self.padding is None else self.padding
        states = self.patch_states(output).reshape(*padding.shape, -1)
        self.calls.setdefault(index, []).append(Glimpse(queries, keys, states, padding))

    def glimpse(self, index: int) -> Glimpse:
        return Glimpse(*(torch.cat([getattr(call, f.name) for call in self.calls[index]]) for f in fields(Glimpse)))


class Inspectable(HasEncoder):
    """A family that gives `patch_tokens` can be inspected."""

    per_patch = False  # whether the connector takes each patch alone, so that it has `project` and needs no grid

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        """`Inspection.tokens`, for an encoding that gave this many tokens."""
        raise NotImplementedError

    def project(self, states: Tensor) -> Tensor:
        """Any states [n, width] of `feature_layer` as decoder inputs [n, d]."""
        raise NotImplementedError

    @property
    def inspectable(self) -> bool:
        return type(self).patch_tokens is not Inspectable.patch_tokens

    def watched_model(self, blocks: Sequence[Any], watcher: Watcher) -> Any:
        """A twin of the model, in which these encoder layers show their queries and keys to `watcher`."""
        self._install_capturing_hooks()
        return reroute(self.model, [part for block in blocks for part in attentions_of(block)], watcher.attend)

    def patch_states(self, output: Any) -> Tensor:
        """An encoder layer's output, with the positions before the width."""
        return compat.layer_states(output)

    def inspect(
        self,
        visual: Visual,
        layers: Collection[int],
        rewrite: Rewrite | None = None,
        memory: EncoderCache | None = None,
    ) -> Inspection:
        """Encode once, watching some encoder layers; negative numbers count from the last.

        Where `per_patch` holds, `rewrite` may shorten the first layer's output [1, P, width].
        """
        blocks = self._blocks
        watched = {layer % len(blocks) for layer in layers} | ({0} if rewrite else set())
        with self.encoding(visual, watched) as (encoding, merger):
            watcher, twin = Watcher(self.patch_states, merger), copy.copy(encoding)
            twin.model = encoding.watched_model([encoding._blocks[index] for index in watched], watcher)
            # Hooks on a twin's layers are its own. Each is put first, so transformers' hooks see the rewritten states.
            if rewrite:
                twin._blocks[0].register_forward_hook(lambda _, __, states: rewrite(states), prepend=True)
            for index in watched:
                twin._blocks[index].register_forward_pre_hook(watcher.enter)
                twin._blocks[index].register_forward_hook(partial(watcher.leave, index), prepend=True)
            features = twin.encode(visual)
        # Rounding would make an approximate pass that is watched differ from one that is not.
        if memory is not None and rewrite is None and encoding is self:
            memory.put(("features", visual.key), features)
        glimpses = {layer: watcher.glimpse(layer % len(blocks)) for layer in layers}
        return Inspection(features, glimpses, self.patch_tokens(visual, len(features.embeds)))
