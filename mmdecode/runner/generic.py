"""The runner that calls the model's own forward pass, with one transformers cache per sequence.

It makes the calls that stock `generate` would: one for the prompt, and one per token. Hooks, patches and unusual
decoders therefore act as they do there.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mmdecode.core.host import send
from mmdecode.core.model import Feature, ForwardContext, Output, OwnForward, Runtime
from mmdecode.core.prompt import EmbeddedPrompt, Layout
from mmdecode.core.prompt_state import PromptState
from mmdecode.errors import UnsupportedError
from mmdecode.runner.interface import DecodeItem, ModelRunner, PassOutput, PrefillItem, SeqId

Path = tuple[int, ...]  # generated tokens

_SPARE_TIPS = 8  # caches kept for tips of a tree that the last pass did not extend
_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "embedding_norm", "ln_f")
_APPENDING = (DynamicLayer, DynamicSlidingWindowLayer)  # cache layers that never write into a tensor that they hold


class _Readout(Runtime):
    """What guides may use of a decoder whose layers are not ours to call."""

    name = "generic"

    def __init__(self, adapter: OwnForward) -> None:
        self.depth = adapter.depth
        self._decoder = adapter.decoder
        self._head = adapter.generator.get_output_embeddings()

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        raise UnsupportedError("The generic runner cannot call a single layer.")

    def norm(self, hidden: Tensor) -> Tensor:
        for name in _FINAL_NORMS:
            if hasattr(self._decoder, name):
                return getattr(self._decoder, name)(hidden[None])[0]
        raise UnsupportedError(f"{type(self._decoder).__name__} has no final norm to read an early layer through.")

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden[None])[0]


@dataclass(eq=False)
class _Sequence:
    prompt: EmbeddedPrompt | None = None
    computed: int = 0  # tokens of the prompt
    settled: Path = ()
    nodes: list[Path] = field(default_factory=list)  # each cached node's tokens, the settled ones included
    # A transformers cache holds one text, so a tree has one per growing tip. Any other is computed again if needed.
    caches: dict[Path, Any] = field(default_factory=dict)
    states: dict[int, Tensor] = field(default_factory=dict)


def _snapshot(cache: Any) -> Any:
    """A cache that can go on without changing this one."""
    copied = copy.copy(cache)
    copied.layers = [copy.copy(own) if type(own) in _APPENDING else copy.deepcopy(own) for own in cache.layers]
    return copied


def _croppable(cache: Any) -> bool:
    """A sliding window has forgotten its past, and a recurrent state cannot be taken apart."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


class GenericRunner(ModelRunner):
    """`divisible` says that the model gives the same result for a prompt in parts, as a hook might not."""

    def __init__(self, adapter: OwnForward, reason: str, divisible: bool = False) -> None:
        self.adapter = adapter
        self.runtime = _Readout(adapter)
        self.reason = reason
        self.supports = frozenset({Feature.CHUNKS} if divisible and _croppable(self._empty_cache()) else ())
        self._sequences: dict[SeqId, _Sequence] = {}
        self._ids = count()

    def create(self) -> SeqId:
        seq = next(self._ids)
        self._sequences[seq] = _Sequence()
        return seq

    def prefill(self, items: Sequence[PrefillItem], taps: Collection[int] = ()) -> PassOutput:
        return PassOutput(Output.join([self._prefill(item, taps) for item in items]), range(len(items)))

    def decode(self, items: Sequence[DecodeItem], taps: Collection[int] = ()) -> PassOutput:
        outputs: list[Output] = []
        grown = {}
        for item in items:
            sequence = self._sequences[item.seq]
            grown[sequence] = paths = self._paths(sequence, item)
            outputs += self._grow(sequence, paths[len(sequence.nodes) :], taps)
        for sequence, paths in grown.items():
            sequence.nodes = paths
        return PassOutput(Output.join(outputs), [0, *accumulate(len(item.inputs) for item in items[:-1])])

    def keep(self, seq: SeqId, nodes: Sequence[int], settle: int = 0) -> None:
        sequence = self._sequences[seq]
        kept = [sequence.nodes[node] for node in nodes]
        if settle:
            sequence.settled = kept[settle - 1]
        sequence.nodes = kept[settle:]
        self._keep_caches(sequence, {sequence.settled, *sequence.nodes})

    def fork(self, seq: SeqId, length: int, capacity: int = 0) -> SeqId:
        source = self._sequences[seq]
        settled = source.settled[: max(0, length - source.computed)]
        cache = _snapshot(self._cache_at(source, settled))
        if length < source.computed:
            cache.crop(length - source.computed)
        states = {layer: values[:length] for layer, values in source.states.items()}
        fork = self.create()
        # Whatever it holds counts as its prompt. The prefill that continues it brings the embeddings.
        self._sequences[fork] = _Sequence(None, length, caches={(): cache}, states=states)
        return fork

    def truncate(self, seq: SeqId, length: int) -> None:
        sequence = self._sequences[seq]
        sequence.settled = sequence.settled[:length]
        sequence.nodes = []
        self._keep_caches(sequence, {sequence.settled})

    def free(self, seq: SeqId) -> None:
        del self._sequences[seq]

    def used_bytes(self, seq: SeqId) -> int:
        layers = [vars(layer) for cache in self._sequences[seq].caches.values() for layer in cache.layers]
        return sum(tensor.nbytes for tensor in _tensors(layers))

    @property
    def allocated_bytes(self) -> int:
        return sum(map(self.used_bytes, self._sequences))

    @property
    def sequences(self) -> int:
        return len(self._sequences)

    def read_attention(self, prompt: PromptState, queries: Tensor, upcoming: bool) -> Tensor:
        raise UnsupportedError("The generic runner cannot read attention weights.")

    def _empty_cache(self) -> Any:
        return DynamicCache(config=self.adapter.decoder.config)

    def _forward(self, piece: EmbeddedPrompt, cache: Any, seen: int, taps: Collection[int]) -> Output:
        """The last token's logits, and all tokens' states."""
        result = self.adapter.forward(piece, cache, seen, hidden_states=bool(taps))
        states = {layer: result.hidden_states[-1 if layer == self.runtime.depth else layer][0] for layer in taps}
        return Output(result.logits[0, -1:], states)

    def _prefill(self, item: PrefillItem, taps: Collection[int]) -> Output:
        sequence, prompt = self._sequences[item.seq], item.prompt
        start = sequence.computed
        cache = sequence.caches[()] if start else self._empty_cache()
        output = self._forward(prompt.prefix.select(slice(start, item.stop)), cache, start, {*taps, *item.prompt_taps})
        for layer in item.prompt_taps:
            earlier = [sequence.states[layer]] if start else []
            prompt.states[layer] = torch.cat([*earlier, output.states[layer]])
        prompt.computed[:] = prompt.layouts[:] = [prompt.layout] * self.runtime.depth
        self._sequences[item.seq] = _Sequence(prompt.prefix, item.stop, caches={(): cache}, states=dict(prompt.states))
        return Output(output.logits, {layer: output.states[layer][-1:] for layer in taps})

    def _paths(self, sequence: _Sequence, item: DecodeItem) -> list[Path]:
        """Of all nodes, with the item's."""
        paths = list(sequence.nodes)
        for token, visible in zip(item.inputs, item.visible, strict=True):
            (ancestors,) = visible[: len(paths)].nonzero()
            paths.append((*(paths[ancestors[-1]] if len(ancestors) else sequence.settled), int(token)))
        return paths

    def _grow(self, sequence: _Sequence, paths: Sequence[Path], taps: Collection[int]) -> list[Output]:
        """A parent's last child takes over its cache, so a plain chain copies nothing."""
        last_child = {path[:-1]: path for path in paths}
        outputs = []
        for path in paths:
            parent = path[:-1]
            cache = sequence.caches[parent] = self._cache_at(sequence, parent)
            cache = sequence.caches.pop(parent) if last_child[parent] == path else _snapshot(cache)
            outputs.append(self._feed(sequence, cache, path, taps))
            sequence.caches[path] = cache
        for abandoned in list(sequence.caches)[: -len(paths) - _SPARE_TIPS]:
            del sequence.caches[abandoned]
        return outputs

    def _feed(self, sequence: _Sequence, cache: Any, path: Path, taps: Collection[int] = ()) -> Output:
        """The last token of `path`, into a cache that holds all before it."""
        assert sequence.prompt is not None
        prompt_layout, device = sequence.prompt.layout, self.adapter.device
        positions = torch.full((1, prompt_layout.positions.shape[1]), prompt_layout.next_position + len(path) - 1)
        layout = replace(Layout.text(torch.tensor(path[-1:])), positions=positions)
        embeds = self.adapter.embed(send(layout.ids, device), send(positions[:, 0], device))
        return self._forward(EmbeddedPrompt(layout, embeds), cache, sequence.computed + len(path) - 1, taps)

    def _cache_at(self, sequence: _Sequence, path: Path) -> Any:
        """A cache that holds the prompt and `path`: one that is kept, one cut from a longer, or one computed again."""
        if path in sequence.caches:
            return sequence.caches[path]
        if (cache := self._cropped(sequence, path)) is not None:
            return cache
        assert sequence.prompt is not None
        cache = self._empty_cache()
        self._forward(sequence.prompt, cache, 0, ())
        for length in range(1, len(path) + 1):
            self._feed(sequence, cache, path[:length])
        return cache

    def _cropped(self, sequence: _Sequence, path: Path) -> Any:
        for longer, cache in sequence.caches.items():
            if longer[: len(path)] == path and _croppable(cache):
                cropped = _snapshot(cache)
                cropped.crop(len(path) - len(longer))
                return cropped
        return None

    def _keep_caches(self, sequence: _Sequence, paths: Collection[Path]) -> None:
        kept = {path: cache for path, cache in sequence.caches.items() if path in paths}
        if not kept and (cache := self._cropped(sequence, sequence.settled)) is not None:
            kept[sequence.settled] = cache
        sequence.caches = kept
