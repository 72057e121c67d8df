"""The model's own layers, so that LoRA, hooks, quantised weights and device maps all work as they are."""

import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from mmdecode import compat
from mmdecode.core.model import ForwardContext, Rotary
from mmdecode.runner.layer_spec import NeedsOwnForward, reads_positions
from mmdecode.runner.reroute import reroute, substitute
from mmdecode.runner.stack import Stack, StackRuntime

_DIGITS, _DIGIT_BITS = 4, 8  # bfloat16 holds whole numbers only up to 256
# The first of these that a layer has makes what its MLP adds to the residual stream. Gemma and GLM norm that.
_MLP_ENDS = ("post_feedforward_layernorm", "post_mlp_layernorm", "mlp")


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
        self.has_parts = all(map(_has_parts, stack.layers))

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        return self._run(self._layers[index], index, context, hidden[None])

    def project(self, index: int, hidden: Tensor, context: ForwardContext) -> None:
        layer = self._layers[index]
        self._run(layer.self_attn, index, context, layer.input_layernorm(hidden[None]))

    def edited_layer(
        self, index: int, hidden: Tensor, context: ForwardContext, edit: Callable[[Tensor], Tensor]
    ) -> Tensor:
        self._call.edit = edit
        output = self._run(self._edited_layers[index], index, context, hidden[None])
        if self._call.edit is not None:
            raise NeedsOwnForward(f"Layer {index} does not call its MLP as a module, so its output cannot be edited.")
        return output

    def attention_output(self, index: int, mixed: Tensor) -> Tensor:
        output: Tensor = self._layers[index].self_attn.o_proj(mixed[None])[0]
        return output

    def input_norm(self, index: int, hidden: Tensor) -> Tensor:
        normed: Tensor = self._layers[index].input_layernorm(hidden[None])[0]
        return normed

    def feed_forward(self, index: int, hidden: Tensor) -> Tensor:
        output = self._unattending_layers[index](hidden[None], attention_mask=None, position_embeddings=None)
        return compat.layer_states(output)[0]

    @cached_property
    def _edited_layers(self) -> list[Any]:
        return [_with_mlp_hook(layer, partial(_edit_mlp, self._call)) for layer in self._layers]

    @cached_property
    def _unattending_layers(self) -> list[Any]:
        """The layer's own code then places its norms and multipliers."""
        return [substitute(layer, {layer.self_attn: _NoAttention()}) for layer in self._layers]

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


def _has_parts(layer: Any) -> bool:
    return hasattr(layer, "mlp") and hasattr(layer, "input_layernorm") and hasattr(layer.self_attn, "o_proj")


def _with_mlp_hook(layer: nn.Module, hook: Callable[..., Any]) -> nn.Module:
    """A twin, so that the model itself gets no hook."""
    end = next(layer.get_submodule(name) for name in _MLP_ENDS if hasattr(layer, name))
    hooked = compat.twin(end)
    hooked.register_forward_hook(hook)
    return substitute(layer, {end: hooked})


def _edit_mlp(call: threading.local, module: nn.Module, arguments: Any, output: Any) -> Any:
    edit, call.edit = call.edit, None
    states = compat.layer_states(output)
    edited = edit(states.flatten(0, -2)).reshape(states.shape)
    return (edited, *output[1:]) if isinstance(output, tuple) else edited  # experts may add their routing


class _NoAttention(nn.Module):
    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
        return torch.zeros_like(hidden_states), None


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
