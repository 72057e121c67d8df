"""Stand-ins for an encoder's modules that do the same work in cheaper arithmetic.

Each is a twin of its module with another `forward`, so the user's hooks still run. What the user has put in the place
of a module, such as a LoRA layer, runs as it is, around the stand-ins for the plain layers inside it.
"""

from collections.abc import Iterator, Sequence
from functools import cache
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


def stand_ins(blocks: Sequence[nn.Module], arithmetic: Arithmetic) -> dict[nn.Module, nn.Module]:
    """For `reroute.substitute`."""
    is_stock_class: Any = cache(lambda kind: changes.is_stock(kind) and not changes.patched_class(kind))
    twins = {}
    for block in blocks:
        parts = dict(block.named_modules())
        plain = [name for name, own in parts.items() if is_stock_class(type(own)) and _is_as_built(own)]
        # A hook on a part expects that part's own input and output.
        fuses = arithmetic.fuses and len(plain) == len(parts) and not _has_inner_hooks(block)
        linears = tuple(name for name in plain if type(parts[name]) is nn.Linear)

        def pack(parts: dict[str, Any] = parts, fuses: bool = fuses, linears: Sequence[str] = linears) -> Any:
            fused = dict(_fused(parts)) if fuses else {}
            alone = [name for name in linears if name not in fused and name.rpartition(".")[0] not in fused]
            return {**fused, **{name: arithmetic.linear(parts[name]) for name in alone}}

        kinds = tuple(map(type, parts.values()))
        for name, forward in rounded(block, (arithmetic.kernel, fuses, linears, kinds), pack).items():
            twins[parts[name]] = compat.twin(parts[name])
            vars(twins[parts[name]])["forward"] = forward
    return twins


def _is_as_built(module: nn.Module) -> bool:
    """Whether it runs its class's code, on weights that are ordinary and at hand."""
    is_ordinary = all(type(weight) is nn.Parameter for weight in module.parameters(recurse=False))
    return is_ordinary and not changes.patched_instance(module) and not compat.execution_hook(module)


def _has_inner_hooks(block: nn.Module) -> bool:
    return compat.global_hooks() or any(compat.user_hooks(part) for part in block.modules() if part is not block)


def _fused(parts: dict[str, Any]) -> Iterator[tuple[str, Linear]]:
    """By name, what replaces the parts of a known block. The norms' work moves into the products after them."""
    layout = _LAYOUTS.get(type(parts[""]).__name__)
    if layout is None:
        return
    if norm := _norm(parts[layout.attention_norm]):
        yield layout.attention_norm, _unchanged
        yield from ((name, Chain([parts[name]], norm)) for name in layout.projections)
    mode = _MODES.get((len(layout.first), type(parts.get(layout.activation)).__name__))
    if mode and (norm := _norm(parts[layout.mlp_norm])):
        yield layout.mlp_norm, _unchanged
        yield "mlp", Chain([parts[name] for name in layout.first], norm, mode, parts[layout.second])


def _norm(module: Any) -> Norm | None:
    if type(module) is nn.LayerNorm and module.weight is not None:
        return Norm(module.weight, module.bias, module.eps, centres=True)
    if type(module).__name__ in ("Qwen2RMSNorm", "Qwen2_5_VLRMSNorm"):
        return Norm(module.weight, None, module.variance_epsilon, centres=False)
    return None


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden
