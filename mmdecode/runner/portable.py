"""The model's own layers, so that LoRA, hooks, quantised weights and device maps all work as they are."""

import threading
from typing import Any

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.core.model import ForwardContext, Rotary
from mmdecode.runner.layer_spec import NeedsOwnForward, reads_positions
from mmdecode.runner.reroute import reroute
from mmdecode.runner.stack import Stack, StackRuntime

_DIGITS, _DIGIT_BITS = 4, 8  # bfloat16 holds whole numbers only up to 256


class Portable(StackRuntime):
    name = "portable"

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self._call = threading.local()
        # Attention that merges the axes' tables leaves a merged one as it is, if every axis has it.
        self._table_shape = (3, 1, -1, -1) if compat.attention_merges_axes(stack.rotary) else (1, -1, -1)
        self._reads_positions = reads_positions(stack.config)
        self._layers: list[Any] = [
            reroute(layer, [layer.get_submodule("self_attn")], _Attend(self._call), strict=True)
            for layer in stack.layers
        ]

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        return self._run(self._layers[index], index, context, hidden[None])

    def project(self, index: int, hidden: Tensor, context: ForwardContext) -> None:
        layer = self._layers[index]
        self._run(layer.self_attn, index, context, layer.input_layernorm(hidden[None]))

    def head(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.stack.head(hidden[None])[0]
        return logits

    def rotary(self, layer: int, like: Tensor, positions: Tensor) -> Rotary | None:
        table = super().rotary(layer, like, positions)
        if table is None or not self._reads_positions:
            return table
        # The table is all that a pass tells a layer of its tokens, so it carries their positions too.
        digits = _digits(positions[:, 0].to(table[0].device)).to(table[0].dtype)
        return torch.cat([table[0], digits], 1), torch.cat([table[1], digits], 1)

    def _placement(self, index: int, table: Rotary | None) -> dict[str, Any]:
        """The arguments that tell a layer where its tokens are."""
        if table is None:
            return {"position_embeddings": None}
        (cos, sin), positions = table, {}
        if self._reads_positions:
            positions = compat.position_arguments(self._layers[index].self_attn, _number(cos[:, -_DIGITS:]))
            cos, sin = cos[:, :-_DIGITS], sin[:, :-_DIGITS]
        return {"position_embeddings": (cos.expand(self._table_shape), sin.expand(self._table_shape)), **positions}

    def _run(self, module: Any, index: int, context: ForwardContext, hidden: Tensor) -> Tensor:
        placement = self._placement(index, context.rotary(index))
        self._call.pending = (context, index)
        output = module(hidden, attention_mask=None, **placement)
        if self._call.pending is not None:
            raise NeedsOwnForward(f"layer {index} has a replaced `forward` that bypasses the attention interface")
        return compat.layer_states(output)[0]


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, _DIGITS * _DIGIT_BITS, _DIGIT_BITS, device=device)


def _digits(numbers: Tensor) -> Tensor:
    """[T] to [T, digits]."""
    return (numbers[:, None] >> _shifts(numbers.device)) % 2**_DIGIT_BITS


def _number(digits: Tensor) -> Tensor:
    return (digits.long() << _shifts(digits.device)).sum(1)


class _Attend:
    """Hands a layer's attention to the pass that is running it on this thread."""

    def __init__(self, call: threading.local) -> None:
        self._call = call

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (context, index), self._call.pending = self._call.pending, None
        mixed: Tensor = context.attend(index, *(part[0].transpose(0, 1) for part in (query, key, value)), scale)
        return mixed.view(1, len(mixed), query.shape[1], -1)
