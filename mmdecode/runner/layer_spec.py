"""What each decoder layer computes, as far as our loop must know it."""

import sys
from dataclasses import dataclass
from typing import Any

from mmdecode.errors import UnsupportedError


class NeedsOwnForward(UnsupportedError):
    """Our loop over the layers would not do what the model's own forward pass does. The message says why."""


@dataclass(frozen=True)
class LayerSpec:
    kind: str  # as in transformers' `layer_types`
    window: int | None  # how many tokens a query sees, itself included


def layer_specs(config: Any, layers: Any) -> list[LayerSpec]:
    """Refuses whatever is more than softmax attention over cached keys."""
    decoder = f"the {config.model_type} decoder"
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * len(layers)
    kinds = kinds[: len(layers)]
    if unusual := set(kinds) - {"full_attention", "sliding_attention"}:
        raise NeedsOwnForward(f"{decoder} has layers of the kind {min(unusual)}")
    if getattr(config, "attn_logit_softcapping", None):
        raise NeedsOwnForward(f"{decoder} soft-caps its attention scores")
    if not all(hasattr(layer, "self_attn") for layer in layers):
        raise NeedsOwnForward(f"{decoder} is not laid out like Llama")
    if window and "sliding_attention" in kinds and not _masks_windows(layers[0].self_attn):
        raise NeedsOwnForward(f"{decoder} has a sliding_window that its cache follows and its mask does not")
    return [LayerSpec(kind, window if kind == "sliding_attention" else None) for kind in kinds]


def reads_positions(config: Any) -> bool:
    """Whether attention needs the positions besides their rotary table. Ministral 3 scales its queries by them."""
    return "llama_4_scaling_beta" in (getattr(config, "rope_parameters", None) or {})


def _masks_windows(attention: Any) -> bool:
    modules = (sys.modules[kind.__module__] for kind in type(attention).__mro__)
    return any(hasattr(module, "create_sliding_window_causal_mask") for module in modules)
