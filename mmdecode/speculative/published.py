"""Reading other people's drafters: MSD's, ViSpec's, and EAGLE-3's from SpecForge, AngelSlim and speculators.

A mistake here would be silent, since the output stays exact. So whatever is not understood is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmdecode.errors import require
from mmdecode.speculative.eagle3 import Eagle3, Variant
from mmdecode.speculative.network import DraftNetwork, Network, Shape
from mmdecode.speculative.vispec import ViSpec

Config = Mapping[str, Any]

_MAX_LAYERS = _MAX_TAPS = 16
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # the others depend on the length of the text
_MROPE_KEYS = ("type", "mrope_section", "mrope_interleaved", "interleaved", "rope_theta")
_NOT_ITS_OWN = ("verifier_norm.weight", "verifier_lm_head.weight")  # speculators' copies of the target's
_ANGELSLIM = "Eagle3LlamaForCausalLM"


@dataclass(frozen=True)
class Published:
    make: Callable[[], DraftNetwork]
    weights: dict[str, Tensor]
    embeddings: Tensor | None  # [target's vocabulary, d]
    vocabulary: Tensor | None
    about: dict[str, Any]


def read(config: Config, tensors: Mapping[str, Tensor], taps: tuple[int, ...] | None) -> Published:
    """`taps` take the place of those in an EAGLE-3 config."""
    require(isinstance(config, dict), "its config.json holds no object")
    algorithm = config.get("speculators_model_type", "eagle3")
    require(algorithm == "eagle3", f"it is a {algorithm!r} speculator, and of those only eagle3 is supported")
    weights = {name.replace("midlayer.", "layers.0."): own for name, own in tensors.items() if "rotary_emb" not in name}
    embeddings = weights.pop("embed_tokens.weight", None)
    if "layers.0.hidden_norm.weight" in weights:
        return _eagle3(config, weights, embeddings, taps)
    require(embeddings is not None, "it has no embed_tokens.weight, as MSD's and ViSpec's drafters do")
    require(_scaling(config)["rope_type"] == "default", "it scales its rotary positions, which only EAGLE-3's may")
    make = _vispec(config, weights) if "imadpt.q" in weights else _msd(config)
    return Published(make, weights, embeddings, None, {"model": config.get("_name_or_path")})


def _rope(config: Config) -> dict[str, Any]:
    return dict(config.get("rope_parameters") or config.get("rope_scaling") or {})


def _is_qwen(config: Config) -> bool:
    return str(config.get("model_type")).startswith("qwen")


def _shape(config: Config, usual_theta: float, **more: Any) -> Shape:
    activation, heads = config.get("hidden_act", "silu"), config["num_attention_heads"]
    require(activation == "silu", f"its hidden_act is {activation!r}, and only silu is supported")
    require(isinstance(heads, int) and heads > 0, f"its num_attention_heads cannot be {heads!r}")
    sizes = {
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_size": config.get("head_dim") or config["hidden_size"] // heads,
        "epsilon": config.get("rms_norm_eps", 1e-6),
        "rope_theta": _rope(config).get("rope_theta") or config.get("rope_theta") or usual_theta,
    }
    return Shape(**{**sizes, **more})


def _msd(config: Config) -> Callable[[], DraftNetwork]:
    qwen = _is_qwen(config)
    return partial(Network, _shape(config, 1e6 if qwen else 1e4, input_norm=qwen, qkv_bias=qwen))


def _vispec(config: Config, weights: Mapping[str, Tensor]) -> Callable[[], DraftNetwork]:
    """A config may be the target's, so the tensors say how many heads and biases there are."""
    queries, _, head_size = weights["imadpt.q"].shape
    from_tensors = {
        "kv_heads": len(weights["layers.0.self_attn.k_proj.weight"]) // head_size,
        "qkv_bias": "layers.0.self_attn.k_proj.bias" in weights,
    }
    shape = _shape(config, 1e6 if _is_qwen(config) else 1e4, input_norm=False, **from_tensors)
    return partial(ViSpec, shape, "fc.bias" in weights, queries)


def _eagle3(
    config: Config, weights: dict[str, Tensor], embeddings: Tensor | None, taps: tuple[int, ...] | None
) -> Published:
    layer = config.get("transformer_layer_config") or config
    flags = {**(config.get("eagle_config") or {}), **config}
    is_speculators = "speculators_model_type" in config
    require(flags.get("use_aux_hidden_state", True), "it was trained without the target's inner states")
    for name in _NOT_ITS_OWN:
        weights.pop(name, None)
    shape, target_tokens = _shape(layer, 1e4), layer["vocab_size"]
    drafted_tokens = len(weights["lm_head.weight"])
    variant = Variant(
        target_size=config.get("target_hidden_size") or shape.hidden_size,
        drafted_tokens=drafted_tokens,
        taps=taps or _taps(config),
        windows=_windows(layer, is_speculators),
        axes=_axes(layer, shape.head_size, always_interleaved=_ANGELSLIM in (config.get("architectures") or ())),
        rope=_scaling(layer),
        context=layer.get("max_position_embeddings", 2048),
        qk_norm="layers.0.self_attn.q_norm.weight" in weights,
        attention_bias="layers.0.self_attn.o_proj.bias" in weights,
        norm_before_residual=bool(flags.get("norm_before_residual")),
        norm_before_fc=bool(flags.get("norm_before_fc")),
        fc_norm=bool(flags.get("fc_norm")),
        norm_output=is_speculators and bool(flags.get("norm_output")),  # SpecForge means the norm before the head
    )
    vocabulary = _drafted_ids(weights.pop("d2t", None), weights.pop("t2d", None), drafted_tokens, target_tokens)
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    about = {
        "model": verifier.get("name_or_path") or config.get("target_model_type"),
        "model_type": config.get("target_model_type"),
        "target_size": variant.target_size,
        "target_tokens": target_tokens,
        "own_embeddings": bool(config.get("embed_requires_grad")) or variant.target_size != shape.hidden_size,
    }
    require(embeddings is not None or not about["own_embeddings"], "its embed_tokens.weight is missing")
    is_whole = embeddings is None or embeddings.shape == (target_tokens, shape.hidden_size)
    require(is_whole, "its embed_tokens.weight does not have the sizes that its config names")
    return Published(partial(Eagle3, shape, variant), weights, embeddings, vocabulary, about)


def _taps(config: Config) -> tuple[int, ...] | None:
    """speculators numbers the states as transformers does. The other two number the layers that put them out."""
    states = config.get("eagle_aux_hidden_state_layer_ids")
    layers = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    layers = layers or config.get("aux_hidden_states_layer_ids")
    named = states or layers
    if not named:
        return None
    is_valid = len(named) <= _MAX_TAPS and all(isinstance(number, int) and number >= 0 for number in named)
    require(is_valid, f"the layers that it reads cannot be {named!r:.60}")
    return tuple(named) if states else tuple(number + 1 for number in named)


def _windows(layer: Config, is_speculators: bool) -> tuple[int | None, ...]:
    """The other trainers make one layer without a window, whatever their config has copied from the target's."""
    if not is_speculators:
        return (None,)
    count = layer.get("num_hidden_layers", 1)
    require(count in range(1, _MAX_LAYERS + 1), f"its num_hidden_layers cannot be {count!r}")
    kinds = layer.get("layer_types") or ["full_attention"] * count
    return tuple(int(layer["sliding_window"]) if kind == "sliding_attention" else None for kind in kinds[:count])


def _axes(layer: Config, head_size: int, always_interleaved: bool) -> tuple[int, ...] | None:
    """M-RoPE shares the frequencies out among time, height and width: in blocks, or in turns while each lasts."""
    rope = _rope(layer)
    if not (sections := rope.get("mrope_section")):
        return None
    is_valid = len(sections) == 3 and sum(sections) == head_size // 2
    require(is_valid, f"its mrope_section {sections!r:.60} does not divide {head_size // 2} frequencies in three")
    if always_interleaved or rope.get("mrope_interleaved"):
        return tuple(number % 3 if number < 3 * sections[number % 3] else 0 for number in range(head_size // 2))
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def _scaling(layer: Config) -> dict[str, Any]:
    rope = _rope(layer)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    kind = "default" if kind == "mrope" else kind
    require(kind in _FIXED_ROPE, f"its rotary scaling is {kind!r}, and only {', '.join(_FIXED_ROPE)} are supported")
    partial_share = rope.get("partial_rotary_factor") or layer.get("partial_rotary_factor") or 1
    require(partial_share == 1, "it rotates only a part of each head, which is not supported")
    return {**{name: value for name, value in rope.items() if name not in _MROPE_KEYS}, "rope_type": kind}


def _drafted_ids(offsets: Tensor | None, marks: Tensor | None, drafted: int, target_tokens: int) -> Tensor:
    """`d2t` holds how far each row of the head lies from its token's id. `t2d` marks the same ids."""
    if offsets is None:
        require(drafted == target_tokens, f"its head has {drafted:,} of {target_tokens:,} tokens, and it has no d2t")
        return torch.arange(drafted)
    require(offsets.shape == (drafted,), f"its d2t does not have one entry for each of the head's {drafted:,} rows")
    ids = torch.arange(drafted) + offsets.long()
    require(ids.min() >= 0 and ids.max() < target_tokens, "its d2t leads outside the vocabulary")
    if marks is not None and drafted < target_tokens:
        require(torch.equal(marks.nonzero()[:, 0], ids.sort().values), "its d2t and t2d name different tokens")
    return ids
