"""A lean loop over Llama-shaped layers: fused projections, packed weights on the CPU, and no module calls."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.core.model import ForwardContext, Output, Runtime, StepContext
from mmdecode.runner import changes
from mmdecode.runner.decode import DecodeContext
from mmdecode.runner.kernels import native
from mmdecode.runner.kernels.fused import FusedLayer, FusedLayers
from mmdecode.runner.kernels.linears import INT8, PLAIN, best_kernel, fuse
from mmdecode.runner.kernels.packing import has_room_to_round, kernel_for, packed, packed_linear
from mmdecode.runner.prefill import PrefillContext
from mmdecode.runner.stack import Stack, StackRuntime

# Families whose layer computes exactly what `TunedLayer` does.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "emu3")
_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES}
_ACTIVATIONS = ("SiLU", "SiLUActivation")


def obstacle(stack: Stack) -> str | None:
    """Why bypassing this decoder's modules would not be safe, if it would not."""
    if compat.global_hooks():
        return "global forward hooks are set"
    modules = [*(part for layer in stack.layers for part in layer.modules()), stack.head]
    for module in modules:
        kind = type(module)
        plain = kind is nn.Linear or kind.__name__ in _ACTIVATIONS or (kind is nn.Dropout and not module.training)
        if not plain and kind.__module__ not in _MODULES:
            return f"the decoder holds a {kind.__name__}, which is no part of a plain Llama-shaped layer"
        if compat.user_hooks(module) or compat.execution_hook(module) or changes.patched_instance(module):
            return f"a {kind.__name__} has hooks or a replaced forward"
    if patched := next(filter(changes.patched_class, {type(module) for module in modules}), None):
        return f"the code of {patched.__name__} has been patched"
    if any(len(_epsilons(layer)) > 1 for layer in stack.layers):
        return "the norms of a layer differ in their epsilon"
    weights = [weight for module in modules for weight in compat.own_parameters(module)]
    if any(type(weight) is not nn.Parameter for weight in weights):
        return "its weights are quantised or sharded"
    if len({(weight.device, weight.dtype) for weight in weights}) > 1:
        return "its weights differ in device or dtype"
    if stack.embeddings and any(weight.dtype != weights[0].dtype for weight in stack.embeddings.parameters()):
        return "its embeddings have another dtype than its layers"
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return None


def int8_obstacle(stack: Stack) -> str | None:
    """Why this decoder cannot run on 8-bit weights, if it cannot."""
    weight = next(stack.layers.parameters())
    if not weight.is_cpu or weight.dtype != torch.float32:
        return "it is for float32 models on a CPU"
    if best_kernel() != "native":
        return "it needs the native kernel"
    if reason := obstacle(stack):
        return reason
    if not has_room_to_round([*stack.layers, stack.head]):
        return "a copy of its weights does not fit in memory"
    sizes = [size for own in stack.layers for size in _axes(own)]
    return None if all(map(native.Matrix.fits, sizes)) else "its heads or states are not made of whole vectors"


def _axes(layer: Any) -> tuple[int, int]:
    return layer.self_attn.head_dim, layer.self_attn.q_proj.in_features


def is_untouched(module: nn.Module | None) -> bool:
    """Whether it is of a family that is known here, with no hook or patch."""
    if module is None or type(module).__module__ not in _MODULES:
        return False
    return not (compat.user_hooks(module) or changes.patched_instance(module) or changes.patched_class(type(module)))


def _epsilons(layer: nn.Module) -> set[float]:
    return {vars(part)["variance_epsilon"] for part in layer.modules() if "variance_epsilon" in vars(part)}


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    # The weight is applied after rounding to the model's dtype, as in transformers.
    return F.rms_norm(hidden, weight.shape, None, epsilon).mul_(weight)


class TunedLayer:
    """A Llama-shaped layer on its weights. A drafter's may lack the first norm, or attend over a wider input."""

    def __init__(self, layer: Any, kernel: str) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.qkv = fuse(kernel, [attention.q_proj, attention.k_proj, attention.v_proj])
        self.out = fuse(kernel, [attention.o_proj])
        self.gate_up = fuse(kernel, [mlp.gate_proj, mlp.up_proj], gated=True)
        self.down = fuse(kernel, [mlp.down_proj])
        self.attention_norm = getattr(layer.input_layernorm, "weight", None)
        self.mlp_norm = layer.post_attention_layernorm.weight
        self.query_norm = attention.q_norm.weight if hasattr(attention, "q_norm") else None
        self.key_norm = attention.k_norm.weight if hasattr(attention, "k_norm") else None
        self.epsilon, self.scale = layer.post_attention_layernorm.variance_epsilon, attention.scaling
        self.size = attention.head_dim
        self.heads = attention.q_proj.out_features // self.size
        self.kv_heads = attention.k_proj.out_features // self.size

        self.fused = None
        matrices = [m for m in (self.qkv, self.out, self.gate_up, self.down) if isinstance(m, native.Matrix)]
        keeps_width = attention.q_proj.in_features == attention.o_proj.out_features
        if len(matrices) == 4 and keeps_width and all(map(native.Matrix.fits, _axes(layer))):
            norms = (self.attention_norm, self.mlp_norm, self.query_norm, self.key_norm)
            shape = (self.heads, self.kv_heads, self.size)
            self.fused = FusedLayer(matrices, norms, shape, self.epsilon, self.scale)

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return _rms_norm(hidden, weight, self.epsilon)

    def input_norm(self, hidden: Tensor) -> Tensor:
        return hidden if self.attention_norm is None else self._norm(hidden, self.attention_norm)

    def attend(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        return self.attend_normed(index, self.input_norm(hidden), context)

    def attend_normed(self, index: int, normed: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv(normed).unflatten(1, (-1, self.size))
        both, value = qkv.split([self.heads + self.kv_heads, self.kv_heads], 1)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = both.split([self.heads, self.kv_heads], 1)
            both = torch.cat([self._norm(query, self.query_norm), self._norm(key, self.key_norm)], 1)
        if rotary := context.rotary(index):
            first, second = both.chunk(2, -1)
            both = both * rotary[0][:, None] + torch.cat([-second, first], -1) * rotary[1][:, None]
        query, key = both.split([self.heads, self.kv_heads], 1)
        return context.attend(index, query, key, value, self.scale)

    def __call__(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        hidden = hidden + self.out(self.attend(index, hidden, context))
        return hidden + self.mlp(hidden)

    def mlp(self, hidden: Tensor) -> Tensor:
        return self.down(self.gate_up(self._norm(hidden, self.mlp_norm)))

    def rounding(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        """The same with one byte for each activation, in a prompt's pass."""
        rotary = context.rotary(index)
        assert self.fused is not None
        assert rotary is not None
        heads = self.fused.before_attention(hidden, rotary, digits=1)
        query, key, value = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        return self.fused.after_attention(hidden, context.attend(index, query, key, value, self.scale), digits=1)


def _final_norm(stack: Stack, rms_norm: Callable[..., Tensor]) -> Callable[[Tensor], Tensor] | None:
    """The module takes a launch for each of its eight operators. `None` if it must be called all the same."""
    norm: Any = stack.norm
    if not (is_untouched(norm) and _epsilons(norm) and type(norm.weight) is nn.Parameter):
        return None
    like = next(stack.layers.parameters())
    is_alike = (norm.weight.device, norm.weight.dtype) == (like.device, like.dtype)
    return partial(rms_norm, weight=norm.weight, epsilon=norm.variance_epsilon) if is_alike else None


@cache
def _compiled_step(cuda: bool) -> Callable[..., Output]:
    return torch.compile(Runtime.step, fullgraph=True, dynamic=False, mode="reduce-overhead" if cuda else None)


class Tuned(StackRuntime):
    has_parts = True

    def __init__(self, stack: Stack, compile: bool = False, packs: bool = True, int8: bool = False) -> None:
        super().__init__(stack)
        kernel = INT8 if int8 else PLAIN
        if packs and not compile and not int8:
            kernel = kernel_for([*stack.layers, stack.head])
        self.rounds_prompts = int8
        self.precision = INT8 if int8 else None
        self.name = f"tuned/{'compiled' if compile else kernel}"
        self.static = compile
        self._layers: list[TunedLayer] = [
            packed(own, kernel, partial(TunedLayer, kernel=kernel)) for own in stack.layers
        ]
        self._head = packed_linear(stack.head, kernel)
        fused = [layer.fused for layer in self._layers if layer.fused]
        self._fused = FusedLayers(fused) if len(fused) == self.depth else None
        self.gathers = self._fused is None  # the kernel reads each sequence wherever it lies
        self._norm = _final_norm(stack, native.rms_norm if self._fused else _rms_norm)

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        if self._fused and (metadata := context.fusable(index)):
            return self._fused(range(index, index + 1), hidden, metadata)
        if isinstance(context, PrefillContext) and context.rounds:
            return self._layers[index].rounding(index, hidden, context)
        return self._layers[index](index, hidden, context)

    def project(self, index: int, hidden: Tensor, context: ForwardContext) -> None:
        self._layers[index].attend(index, hidden, context)

    def edited_layer(
        self, index: int, hidden: Tensor, context: ForwardContext, edit: Callable[[Tensor], Tensor]
    ) -> Tensor:
        layer = self._layers[index]
        hidden = hidden + layer.out(layer.attend(index, hidden, context))
        return hidden + edit(layer.mlp(hidden))

    def attention_output(self, index: int, mixed: Tensor) -> Tensor:
        return self._layers[index].out(mixed)

    def input_norm(self, index: int, hidden: Tensor) -> Tensor:
        return self._layers[index].input_norm(hidden)

    def feed_forward(self, index: int, hidden: Tensor) -> Tensor:
        return hidden + self._layers[index].mlp(hidden)

    def norm(self, hidden: Tensor) -> Tensor:
        return self._norm(hidden) if self._norm else super().norm(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def step(self, hidden: Tensor, step: StepContext, taps: Collection[int]) -> Output:
        assert isinstance(step, DecodeContext)
        if self.static and not step.written_out:
            return self._step_compiled(hidden, step, taps)
        if self._fused and step.stores and not step.written_out:
            return self._step_fused(self._fused, hidden, step, taps)
        return super().step(hidden, step, taps)

    def _step_fused(self, fused: FusedLayers, hidden: Tensor, step: DecodeContext, taps: Collection[int]) -> Output:
        """The kernel is left only where a state is wanted, or where the layers' cache slots or windows change."""
        metadata, states = step.metadata, {}
        cuts = [layer for layer in range(1, self.depth) if layer in taps or metadata[layer] is not metadata[layer - 1]]
        for start, stop in pairwise([0, *cuts, self.depth]):
            if start in taps:
                states[start] = hidden.clone()
            hidden = fused(range(start, stop), hidden, metadata[start])
        states[self.depth] = self.norm(hidden)
        return Output(self.head(states[self.depth]), states)

    def _step_compiled(self, hidden: Tensor, step: DecodeContext, taps: Collection[int]) -> Output:
        rectangles = [rectangle for metadata in step.metadata for rectangle in metadata.arrange()]
        if hidden.is_cuda:
            torch.compiler.cudagraph_mark_step_begin()
            for rectangle in rectangles:
                compat.mark_static_address(rectangle.store)  # a graph may write only to memory that stays put
        # Each bucket of lanes, nodes and capacity is a graph of its own.
        with compat.recompile_limit(256):
            return _compiled_step(hidden.is_cuda)(self, hidden, step, tuple(sorted(taps)))
