"""Running the vision encoder on a twin of the model: approximately, or to look inside it while it encodes."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.adapters.features import Features
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.model import OwnForward
from mmdecode.core.prompt import Visual
from mmdecode.runner.encoder.importance import importance_of
from mmdecode.runner.encoder.merging import Merger
from mmdecode.runner.encoder.twin import Parts, approximate
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.runner.reroute import attentions_of, reroute

Rewrite = Callable[[Tensor], Tensor]

_QUERY_BLOCK = 128  # queries whose attention weights exist at one time
_CLASS_TOKENS = ("class_embedding", "cls_token")
_CONNECTORS = ("connector", "multi_modal_projector", "aligner")
_NO_TRANSFORMER = "its encoder is not a plain stack of transformer layers"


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
        mask = arguments[1] if len(arguments) > 1 else None
        if mask is not None:
            mask = mask[:, 0, 0] if mask.ndim == 4 else mask
            mask = mask == 0 if mask.is_floating_point() else mask.bool()
        self.visible: Tensor | None = mask
        self.parts: list[tuple[Tensor, Tensor]] = []  # one for each window, where the encoder attends in windows

    def note(self, query: Tensor, key: Tensor, scale: float) -> None:
        self.parts.append((query * scale, key))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.note(query, key, scale)
        if self.merger:
            return self.merger.attend(query, key, value, scale)
        mask = None if self.visible is None else self.visible[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale).transpose(1, 2)

    def leave(self, index: int, layer: nn.Module, arguments: Any, output: Any) -> None:
        queries, keys = (torch.cat(parts, 2) for parts in zip(*self.parts, strict=True))
        if self.merger:
            queries, keys = self.merger.spread(queries), self.merger.spread(keys)
        padding = torch.zeros_like(keys[:, 0, :, 0], dtype=torch.bool) if self.visible is None else ~self.visible
        states = self.patch_states(output).reshape(*padding.shape, -1)
        self.calls.setdefault(index, []).append(Glimpse(queries, keys, states, padding))

    def glimpse(self, index: int) -> Glimpse:
        return Glimpse(*(torch.cat([getattr(call, f.name) for call in self.calls[index]]) for f in fields(Glimpse)))


class Inspectable(OwnForward):
    """The encoder's side of a `VisionAdapter`. A family that gives `patch_tokens` can be inspected."""

    model: Any
    per_patch = False  # whether the connector takes each patch alone, so that it has `project` and needs no grid

    @property
    def encoder(self) -> Any:
        return self.model.model.vision_tower

    @property
    def has_cls(self) -> bool:
        """Whether the encoder puts a class token before the patches."""
        return any(hasattr(compat.encoder_embeddings(self.encoder), name) for name in _CLASS_TOKENS)

    @property
    def feature_states(self) -> list[int]:
        """Which of the encoder's hidden states go to the connector. transformers counts the embeddings as state 0."""
        chosen = getattr(self.model.config, "vision_feature_layer", -1)
        return [chosen] if isinstance(chosen, int) else list(chosen)

    @property
    def feature_layers(self) -> list[int]:
        """The layers whose outputs those are. -1 stands for the embeddings."""
        return [state % (len(self._blocks) + 1) - 1 for state in self.feature_states]

    @property
    def feature_layer(self) -> int:
        """The last of those, counted back from the encoder's end."""
        return max(0, *self.feature_layers) - len(self._blocks)

    @abstractmethod
    def encode(self, visual: Visual) -> Features: ...

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        """`Inspection.tokens`, for an encoding that gave this many tokens."""
        raise NotImplementedError

    def project(self, states: Tensor) -> Tensor:
        """Any states [n, width] of `feature_layer` as decoder inputs [n, d]."""
        raise NotImplementedError

    @property
    def inspectable(self) -> bool:
        return type(self).patch_tokens is not Inspectable.patch_tokens

    @property
    def _blocks(self) -> nn.ModuleList:
        return next(module for module in self.encoder.modules() if isinstance(module, nn.ModuleList))

    def watched_model(self, blocks: Sequence[Any], watcher: Watcher) -> Any:
        """A twin of the model, in which these encoder layers show their queries and keys to `watcher`."""
        self._install_capturing_hooks()
        return reroute(self.model, [part for block in blocks for part in attentions_of(block)], watcher.attend)

    def _install_capturing_hooks(self) -> None:
        """transformers would add these to a twin and to the layers that it shares, and later to those again."""
        if hasattr(self.model.config, "vision_feature_layer"):
            compat.install_capturing_hooks(self.encoder)

    @property
    def encoder_dtype(self) -> torch.dtype:
        dtypes: Iterator[torch.dtype] = (weight.dtype for weight in self.encoder.parameters())
        return next(dtype for dtype in dtypes if dtype.is_floating_point)

    @property
    def encoder_obstacle(self) -> str | None:
        """Why the encoder's layers cannot be run on cheaper arithmetic, if they cannot."""
        return None if any(isinstance(own, nn.ModuleList) for own in self.encoder.modules()) else _NO_TRANSFORMER

    @property
    def merging_obstacle(self) -> str | None:
        """Why they cannot be run on fewer patches."""
        if reason := self.encoder_obstacle:
            return reason
        attentions = [attentions_of(block) for block in self._blocks]
        return None if all(len(own) == 1 and hasattr(own[0], "config") for own in attentions) else _NO_TRANSFORMER

    @property
    def known_encoder(self) -> str | None:
        """The model whose encoder this is, if it is known which of its patches matter."""
        importance = None if self.merging_obstacle else importance_of([*self._blocks])
        return importance.model if importance else None

    @contextmanager
    def encoding(self, visual: Visual, watched: Collection[int] = ()) -> Iterator[tuple[Self, Merger | None]]:
        """For the length of one pass, an adapter whose encoder runs as approximately as was asked, and its merger."""
        kernel = self.approximation.encoder_kernel
        keep = self.approximation.patch_keep if visual.patch_keep is None else visual.patch_keep
        twin, operators, merger = self, FastOperators(), None
        if kernel or keep < 1:
            self._install_capturing_hooks()
            twin, blocks, read = copy.copy(self), [*self._blocks], self.feature_layers
            merger = Merger(keep, max(0, *read) + 1, self.has_cls, importance_of(blocks)) if keep < 1 else None
            connectors = [own for name, own in self.model.base_model.named_children() if name in _CONNECTORS]
            parts = Parts(blocks, [self.encoder, *connectors], {*read, *watched})
            twin.model, operators = approximate(self.model, parts, kernel, merger)
        with operators, compat.own_pass():
            yield twin, merger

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
        if memory is not None and rewrite is None:
            memory.put(("features", visual.key), features)
        glimpses = {layer: watcher.glimpse(layer % len(blocks)) for layer in layers}
        return Inspection(features, glimpses, self.patch_tokens(visual, len(features.embeds)))
