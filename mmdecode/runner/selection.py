"""Choosing a runner: ours where it does what the model's own forward pass does, and the generic one elsewhere."""

import warnings
from typing import Any

from torch import nn

from mmdecode import compat
from mmdecode.core.approximation import EXACT, Approximation
from mmdecode.core.model import Adapter, OwnForward, Runtime
from mmdecode.errors import UnsupportedError, unknown
from mmdecode.runner import changes, probe
from mmdecode.runner.generic import GenericRunner
from mmdecode.runner.interface import ModelRunner
from mmdecode.runner.layer_spec import NeedsOwnForward
from mmdecode.runner.layers import LayerRunner
from mmdecode.runner.runtimes import RUNTIMES, NoInt8DecoderError
from mmdecode.runner.stack import StackRuntime, stable_length

GENERIC = "generic"

# Decoders that the tests compare with stock. Unchanged, they need no probe.
_TESTED = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "gemma3_text"}
)


def make_runner(adapter: Adapter, runtime: Runtime | str = "auto", compile: bool = False) -> ModelRunner:
    runner = _runner(adapter, runtime, compile)
    if adapter.approximation.decoder_precision and not runner.runtime.precision:
        raise NoInt8DecoderError(f"it needs the tuned runtime, uncompiled, and this would be {runner.runtime.name}")
    return runner


def usable_decoder_precision(adapter: Adapter, asked: str) -> str | None:
    """What "int8" or "auto" comes to on this decoder. Only making the 8-bit weights shows it, and they are kept."""
    try:
        make_runner(adapter.approximated(Approximation(decoder_precision="int8")))
    except NoInt8DecoderError as error:
        if asked == "auto":
            return None
        raise UnsupportedError(
            f"decoder_precision={asked!r} cannot be used: {error.reason}. 'auto' picks what can."
        ) from None
    return "int8"


def _runner(adapter: Adapter, runtime: Runtime | str, compile: bool) -> ModelRunner:
    if isinstance(runtime, Runtime) and runtime.name == GENERIC:  # as a hook has it from its own engine
        runtime = GENERIC
    if isinstance(runtime, Runtime):
        return LayerRunner(adapter, runtime)
    if not isinstance(adapter, OwnForward):
        return LayerRunner(adapter, adapter.runtime(runtime, compile))
    if runtime not in (*RUNTIMES, GENERIC):
        raise unknown("runtime", runtime, (*RUNTIMES, GENERIC))
    changed = _changed(adapter)
    try:
        if runtime == GENERIC:
            raise NeedsOwnForward("it was asked for")
        return LayerRunner(adapter, _checked_runtime(adapter, runtime, compile, changed))
    except NeedsOwnForward as obstacle:
        if compile or runtime not in ("auto", GENERIC):
            option = "compile=True" if compile else f"The {runtime} runtime"
            raise UnsupportedError(
                f"{option} cannot be used, since this model must run on the generic runner: {obstacle}. "
                "The default settings will work."
            ) from None
        rotaries = [own for own in adapter.decoder.modules() if hasattr(own, "rope_type")]
        rope_is_stable = all(stable_length(own) is None for own in rotaries)
        return GenericRunner(adapter, str(obstacle), stock=rope_is_stable and not changed)


def _outer_modules(adapter: OwnForward) -> set[nn.Module]:
    """Those that our loop does not call."""
    return {adapter.generator, adapter.generator.base_model, adapter.decoder}


def _changed(adapter: OwnForward) -> bool:
    outer, head = _outer_modules(adapter), adapter.head
    return (
        compat.global_hooks()
        or changes.patched_attention_operator()
        or any(map(compat.user_hooks, outer))
        or any(map(_patched, outer))
        or changes.changed_parts(adapter.decoder)
        or (head is not None and changes.changed_parts(head))
        or any(changes.own_attention(adapter.decoder.config, own) for own in _attentions(adapter.decoder)[:1])
    )


def _patched(module: nn.Module) -> bool:
    return changes.patched_instance(module) or changes.patched_class(type(module))


def _attentions(decoder: Any) -> list[nn.Module]:
    return [layer.self_attn for layer in getattr(decoder, "layers", ()) if hasattr(layer, "self_attn")]


def _checked_runtime(adapter: OwnForward, name: str, compile: bool, changed: bool) -> Runtime:
    runtime = adapter.runtime(name, compile)
    if not isinstance(runtime, StackRuntime):
        return runtime  # an adapter's own
    outer = _outer_modules(adapter)
    # These may act only on longer texts than the probe's, so it cannot clear them.
    if changed and any(changes.is_stock(type(module)) and _patched(module) for module in outer):
        raise NeedsOwnForward("the forward pass around its layers has been patched")

    tested = (
        adapter.decoder.config.model_type in _TESTED
        and runtime.depth == len(adapter.decoder.layers)
        and type(adapter).__module__.startswith("mmdecode.")
    )
    if changed or not tested:
        # A hook may have changed its mind since the last call, so its verdict is not remembered.
        compare = probe.difference if changed else probe.remembered_difference
        if reason := compare(adapter.approximated(EXACT), name):
            raise NeedsOwnForward(reason)
    if any(map(compat.user_hooks, {*outer, adapter.model})):
        warnings.warn(
            "mmdecode calls the decoder's layers directly: hooks on the whole model or decoder do not run. "
            "They changed nothing in a short trial. To have them run, pass runtime='generic'.",
            stacklevel=2,
        )
    return runtime
