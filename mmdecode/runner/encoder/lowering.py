"""Stand-ins for an encoder's modules that do the same work in cheaper arithmetic.

Each is a twin of its module with another `forward`, so the user's hooks still run. What the user has put in the place
of a module, such as a LoRA layer, runs as it is, around the stand-ins for the plain layers inside it.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from mmdecode import compat
from mmdecode.runner import changes
from mmdecode.runner.encoder.arithmetic import Arithmetic
from mmdecode.runner.kernels.chains import Chain, Norm
from mmdecode.runner.kernels.linears import Linear
from mmdecode.runner.kernels.native import Mode
from mmdecode.runner.kernels.packing import rounded


class _Layout(NamedTuple):
    """The names of a block's parts. Its norms feed nothing but the products that are named after them."""

    attention_norm: str
    projections: tuple[str, ...]
    mlp_norm: str
    first: tuple[str, ...]  # two are a gate and its values
    activation: str
    second: str


def _qwen(first: tuple[str, ...], activation: str, second: str) -> _Layout:
    return _Layout("norm1", ("attn.qkv",), "norm2", first, activation, second)


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_CLIP = _Layout("layer_norm1", _QKV, "layer_norm2", ("mlp.fc1",), "mlp.activation_fn", "mlp.fc2")
_QWEN3 = _qwen(("mlp.linear_fc1",), "mlp.act_fn", "mlp.linear_fc2")
_LAYOUTS = {
    **{f"{family}EncoderLayer": _CLIP for family in ("CLIP", "Siglip", "Siglip2", "Idefics3", "SmolVLM")},
    "Qwen2VLVisionBlock": _qwen(("mlp.fc1",), "mlp.act", "mlp.fc2"),
    "Qwen2_5_VLVisionBlock": _qwen(("mlp.gate_proj", "mlp.up_proj"), "mlp.act_fn", "mlp.down_proj"),
    "Qwen3VLVisionBlock": _QWEN3,
    "Qwen3_5VisionBlock": _QWEN3,
}
# GELU's forms differ by less than 8 bits can show.
_GELUS = ("GELU", "GELUActivation", "GELUTanh", "NewGELUActivation")
_MODES = {
    **{(1, name): Mode.GELU for name in _GELUS},
    (1, "QuickGELUActivation"): Mode.QUICK_GELU,
    (2, "SiLU"): Mode.GATE,
    (2, "SiLUActivation"): Mode.GATE,
}


def stand_ins(
    blocks: Sequence[nn.Module], around: Iterable[nn.Module], arithmetic: Arithmetic
) -> dict[nn.Module, nn.Module]:
    """For `reroute.substitute`: those for the parts of the encoder's `blocks`, and of the modules `around` them."""
    is_stock_class: Any = cache(lambda kind: changes.is_stock(kind) and not changes.patched_class(kind))

    def is_plain(module: nn.Module) -> bool:
        return is_stock_class(type(module)) and _is_as_built(module)

    forwards: dict[nn.Module, Linear | None] = {}
    for block in blocks:
        forwards |= _of_block(block, arithmetic, is_plain)
    for module in _outside(around, set(blocks)):
        if type(module) in (nn.Linear, nn.Conv2d) and is_plain(module):
            forwards[module] = rounded(module, arithmetic.kernel, partial(arithmetic.finer, module))
    return {module: _running(module, forward) for module, forward in forwards.items() if forward is not None}


def _outside(modules: Iterable[nn.Module], blocks: Collection[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        if module not in blocks:
            yield module
            yield from _outside(module.children(), blocks)


def _running(module: nn.Module, forward: Linear) -> nn.Module:
    twin = compat.twin(module)
    vars(twin)["forward"] = forward
    return twin


def _of_block(
    block: nn.Module, arithmetic: Arithmetic, is_plain: Callable[[nn.Module], bool]
) -> dict[nn.Module, Linear]:
    parts: dict[str, Any] = dict(block.named_modules())
    plain = [name for name, own in parts.items() if is_plain(own)]
    linears = tuple(name for name in plain if type(parts[name]) is nn.Linear)
    # A hook on a part expects that part's own input and output.
    is_hooked = compat.global_hooks() or any(compat.user_hooks(own) for own in parts.values() if own is not block)
    fuses = arithmetic.fuses and len(plain) == len(parts) and not is_hooked

    def pack() -> dict[str, Linear]:
        fused = dict(_fused(parts)) if fuses else {}
        alone = [name for name in linears if name not in fused and name.rpartition(".")[0] not in fused]
        return {**fused, **{name: arithmetic.linear(parts[name]) for name in alone}}

    recipe = (arithmetic.kernel, fuses, linears, tuple(map(type, parts.values())))
    return {parts[name]: forward for name, forward in rounded(block, recipe, pack).items()}


def _is_as_built(module: nn.Module) -> bool:
    """Whether it runs its class's code, on weights that are ordinary and at hand."""
    is_ordinary = all(type(weight) is nn.Parameter for weight in compat.own_parameters(module))
    is_derived = isinstance(vars(module).get("weight"), Tensor)  # by a hook, as pruning does it
    return is_ordinary and not is_derived and not changes.patched_instance(module) and not compat.execution_hook(module)


def _fused(parts: dict[str, Any]) -> Iterator[tuple[str, Linear]]:
    """By name, what replaces the parts of a known block. The norms' work moves into the products after them."""
    layout = _LAYOUTS.get(type(parts[""]).__name__)
    if layout is None:
        return
    if norm := _norm(parts[layout.attention_norm]):
        yield layout.attention_norm, _unchanged
        modules = [parts[name] for name in layout.projections]
        together = _Projections(Chain(modules, norm), [module.out_features for module in modules])
        yield from ((name, partial(together, index)) for index, name in enumerate(layout.projections))
    mode = _MODES.get((len(layout.first), type(parts.get(layout.activation)).__name__))
    if mode and (norm := _norm(parts[layout.mlp_norm])):
        yield layout.mlp_norm, _unchanged
        yield "mlp", Chain([parts[name] for name in layout.first], norm, mode, parts[layout.second])


class _Projections(threading.local):
    """Queries, keys and values from one product, so that their input is normed and rounded once.

    A known attention asks for each of them once, one straight after the other.
    """

    def __init__(self, chain: Chain, widths: Sequence[int]) -> None:
        self.chain = chain
        self.widths = widths
        self.source: Tensor | None = None
        self.waiting: dict[int, Tensor] = {}

    def __call__(self, index: int, hidden: Tensor) -> Tensor:
        if hidden is not self.source or index not in self.waiting:
            self.source, self.waiting = hidden, dict(enumerate(self.chain(hidden).split(self.widths, -1)))
        output = self.waiting.pop(index)
        if not self.waiting:
            self.source = None
        return output


def _norm(module: Any) -> Norm | None:
    if type(module) is nn.LayerNorm and module.weight is not None:
        return Norm(module.weight, module.bias, module.eps, centres=True)
    if type(module).__name__ in ("Qwen2RMSNorm", "Qwen2_5_VLRMSNorm"):
        return Norm(module.weight, None, module.variance_epsilon, centres=False)
    return None


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden
