"""The model's own layers, so that LoRA, hooks, quantised weights and device maps all work as they are."""

import threading
from typing import Any

from torch import Tensor

from mmdecode import compat
from mmdecode.core.model import ForwardContext
from mmdecode.runner.layer_spec import NeedsOwnForward
from mmdecode.runner.reroute import reroute
from mmdecode.runner.stack import Stack, StackRuntime


class Portable(StackRuntime):
    name = "portable"

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self._call = threading.local()
        # Attention that merges the axes' tables leaves a merged one as it is, if every axis has it.
        self._table_shape = (3, 1, -1, -1) if compat.attention_merges_axes(stack.rotary) else (1, -1, -1)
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

    def _run(self, module: Any, index: int, context: ForwardContext, hidden: Tensor) -> Tensor:
        rotary = context.rotary(index)
        self._call.pending = (context, index)
        tables = rotary and (rotary[0].expand(self._table_shape), rotary[1].expand(self._table_shape))
        output = module(hidden, position_embeddings=tables, attention_mask=None)
        if self._call.pending is not None:
            raise NeedsOwnForward(f"layer {index} has a replaced `forward` that bypasses the attention interface")
        states: Tensor = output[0] if isinstance(output, tuple) else output
        return states[0]


class _Attend:
    """Hands a layer's attention to the pass that is running it on this thread."""

    def __init__(self, call: threading.local) -> None:
        self._call = call

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (context, index), self._call.pending = self._call.pending, None
        mixed: Tensor = context.attend(index, *(part[0].transpose(0, 1) for part in (query, key, value)), scale)
        return mixed.view(1, len(mixed), query.shape[1], -1)
