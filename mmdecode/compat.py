"""Every private name of transformers, torch, accelerate and Ray that mmdecode uses, and how their releases differ.

Imports are late, since the command line loads this module before it needs any of them.
"""

from __future__ import annotations

import copy
import inspect
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, update_wrapper
from importlib.util import find_spec
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

M = TypeVar("M", bound="nn.Module")

# transformers

CACHE_KEYWORDS = ("cache", "past_key_values")  # the second up to 5.23 at least


@cache
def cache_keyword() -> str:
    """Of a model's forward pass, and of what `generate` hands to a custom loop."""
    from transformers import GenerationMixin

    parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return next(name for name in CACHE_KEYWORDS if name in parameters)


MODEL_SCAN = "create_import_structure_from_path"


def import_transformers_with_one_scan() -> None:
    """It reads the source of all its models, and again for `transformers.models`, whose path misses the scan's cache.

    This replaces a function of theirs for a moment, so it is for the command's own process only.
    """
    from transformers.utils import import_utils

    scan = getattr(import_utils, MODEL_SCAN, None)
    if scan is None:
        return
    folder = Path(import_utils.__file__).parents[1] / "models"
    setattr(import_utils, MODEL_SCAN, lambda path: scan(folder if Path(path) == folder / "__init__.py" else path))
    try:
        import transformers.models  # noqa: F401
    finally:
        setattr(import_utils, MODEL_SCAN, scan)


def pad_token(generation_config: Any) -> int | None:
    """As `generate` has resolved it."""
    token = generation_config._pad_token_tensor
    return None if token is None else int(token)


def first_end_token(generation_config: Any) -> int | None:
    tokens = generation_config._eos_token_tensor
    return None if tokens is None else int(tokens[0])


def is_callers_cache(cache: Any) -> bool:
    """Whether `generate` was given this cache. Up to 5.12 that shows only if it holds something."""
    return cache is not None and bool(getattr(cache, "_is_user_defined", False) or cache.get_seq_length())


def are_default_positions(model: Any, ids: Tensor, arguments: Mapping[str, Any], positions: Tensor) -> bool:
    """Whether `generate` would have made these itself. A custom loop is not told whose they are."""
    if not hasattr(model, "_prepare_position_ids_for_generation"):  # the first releases hand on only the caller's
        return False
    default = model._prepare_position_ids_for_generation(ids, {"attention_mask": arguments.get("attention_mask")})
    alike = (default.ndim, default.shape[-1]) == (positions.ndim, positions.shape[-1])
    return alike and bool((default.to(positions.device) == positions).all())


def install_capturing_hooks(model: nn.Module) -> None:
    try:
        from transformers.utils.output_capturing import maybe_install_capturing_hooks
    except ImportError:  # the first releases wrap each layer's `forward` for the length of a call
        return
    maybe_install_capturing_hooks(model)


def keep_capturing_hooks_single(decoder: nn.Module) -> None:
    """Before asking a decoder for its states. If an encoder inside it has its hooks already, it would get them again.

    That encoder, as Phi-4-multimodal has one, would then report each layer twice, under stock `generate` too.
    """
    hooked = [own for own in decoder.modules() if getattr(own, "_output_capturing_hooks_installed", False)]
    if hooked and decoder not in hooked:
        before = {part: set(part._forward_hooks) for own in hooked for part in own.modules()}
        install_capturing_hooks(decoder)
        for part, keys in before.items():
            for key in part._forward_hooks.keys() - keys:
                del part._forward_hooks[key]


_reporting_states = threading.RLock()


def own_pass() -> AbstractContextManager[Any]:
    """Held around a model's own pass. The first releases patch its layers meanwhile, so threads must take turns."""
    return _reporting_states if _patches_layers() else nullcontext()


@cache
def _patches_layers() -> bool:
    return find_spec("transformers.utils.output_capturing") is None


def encoder_embeddings(encoder: nn.Module) -> Any:
    """The first releases keep CLIP's and SigLIP's one level down."""
    return getattr(getattr(encoder, "vision_model", encoder), "embeddings", None)


def layer_states(output: Any) -> Tensor:
    """In the first releases, some layers return a tuple."""
    states: Tensor = output[0] if isinstance(output, tuple) else output
    return states


def logit_divisor(model: Any) -> float:
    """Granite's `logits_scaling`, if this model applies it. LLaVA-NeXT does not up to 5.17 at least."""
    divisor = getattr(model.config.get_text_config(), "logits_scaling", None)
    return divisor if divisor and _names(model, "logits_scaling") else 1


def _names(module: nn.Module, name: str, method: str = "forward") -> bool:
    """Whether a method, or one that it overrides, has this name in its code."""
    kind: Any = type(module)
    return name in _code_words(kind, method)


@cache
def _code_words(kind: type, method: str) -> list[Any]:
    functions = [inspect.unwrap(vars(own)[method]) for own in kind.__mro__ if method in vars(own)]
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    return [word for code in codes for word in (*code.co_names, *code.co_consts)]


def position_arguments(attention: nn.Module, positions: Tensor) -> dict[str, Tensor]:
    """How a layer is told its tokens' `positions` [T]. The first releases also number them in the cache."""
    numbered = {"cache_position": positions} if _takes(attention, "cache_position") else {}
    return {"position_ids": positions[None], **numbered}


def window_order(encoder: Any, grid_thw: Tensor) -> Tensor:
    """The order into which Qwen2.5-VL's encoder sorts an image's tokens."""
    try:
        from transformers.vision_utils import get_vision_window_index
    except ImportError:  # up to 5.8
        return encoder.get_window_index(grid_thw)[0]
    return get_vision_window_index(grid_thw, encoder.spatial_merge_size, encoder.window_size, encoder.patch_size)[0]


def rotary_sections(rotary: Any) -> list[int] | None:
    """How many frequencies M-RoPE gives to each axis; `None` for a rotary module with one axis."""
    parameters = getattr(getattr(rotary, "config", None), "rope_parameters", None) or {}
    sections: list[int] | None = getattr(rotary, "mrope_section", None)
    return sections or (parameters.get("mrope_section") if attention_merges_axes(rotary) else None)


def attention_merges_axes(rotary: Any) -> bool:
    """Up to 5.12 at least, Qwen2-VL's rotary module gives a table for each axis, and its attention merges them."""
    return any(
        hasattr(sys.modules[kind.__module__], "apply_multimodal_rotary_pos_emb") for kind in type(rotary).__mro__
    )


def merged_axes(table: Tensor, sections: list[int]) -> Tensor:
    """A rotary module's table as [batch, T, size], if it came as [axes, batch, T, size]."""
    import torch

    if table.ndim == 3:
        return table
    return torch.cat([part[number % len(sections)] for number, part in enumerate(table.split(sections * 2, -1))], -1)


def deepstack_features(output: Any) -> list[Tensor]:
    """Of one image, for each of the decoder's first layers. Up to 5.17 at least they are not split by image."""
    return [own[0] if isinstance(own, tuple | list) else own for own in output.deepstack_features]


def deepstack_inputs(model: Any, embeds: Tensor, layers: Sequence[Tensor]) -> dict[str, Any]:
    """The forward arguments that give encoded images to `taking_encoded_images(model)`, a Qwen3-VL."""
    from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

    splits = _names(model.model, "deepstack_features", "get_image_features")
    fields: dict[str, Any] = {
        "pooler_output": [embeds],
        "deepstack_features": [(layer,) if splits else layer for layer in layers],
    }
    return encoded_inputs(model, BaseModelOutputWithDeepstackFeatures(**fields))


def encoded_inputs(model: Any, output: Any) -> dict[str, Any]:
    """The forward arguments that give an `output` of `get_image_features` to `taking_encoded_images(model)`."""
    return (
        {"mm_encoder_outputs": {"image": output}}
        if _takes(model.model, "mm_encoder_outputs")
        else {"pixel_values": output}
    )


def taking_encoded_images(model: Any) -> Any:
    """The model itself, or up to 5.17 at least a twin whose encoder hands on what it gets in the place of pixels."""
    if _takes(model.model, "mm_encoder_outputs"):
        return model
    inner = twin(model.model)
    vars(inner)["get_image_features"] = lambda pixel_values, *_, **__: pixel_values
    return twin(model, {**named_children(model), "model": inner})


def _takes(module: nn.Module, argument: str) -> bool:
    kind: Any = type(module)
    return argument in _forward_parameters(kind)


@cache
def _forward_parameters(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


def has_own_cache(decoder: nn.Module) -> bool:
    """Up to 5.3 at least, a hybrid decoder has a cache class of its own, and makes one when it is given none."""
    module = sys.modules[type(decoder).__module__]
    return any(name.endswith("DynamicCache") and name != "DynamicCache" for name in vars(module))


def gemma_windows_cut_images() -> bool:
    """Up to 5.12 at least, an image's tokens all see each other, however small the sliding window."""
    from transformers.models.gemma3 import modeling_gemma3

    return hasattr(modeling_gemma3, "create_masks_for_vision_model")


def emu3_shape(processor: Any) -> tuple[str, int]:
    """The ratio and the area in pixels that it draws by default. Up to 5.17 at least, they are no attributes."""
    return getattr(processor, "ratio", "1:1"), getattr(processor, "image_area", 518_400)


def attention_implementation(config: Any) -> str:
    return str(config._attn_implementation)


class AttentionConfig:
    """A config that names another attention function, and is otherwise the one given."""

    def __init__(self, config: Any, implementation: str) -> None:
        self._config = config
        self._attn_implementation = implementation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def prepare_generation(model: Any, ids: Tensor, mask: Tensor | None, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The ids, mask, logits processors, stopping criteria and config with which `generate` would enter its loop.

    transformers builds those only on the way there, so this is a custom loop that returns its arguments.
    """
    import torch
    from transformers import GenerationMixin

    def capture(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> tuple[Any, ...]:
        return input_ids, rest.get("attention_mask"), logits_processor, stopping_criteria, generation_config

    # Given positions keep Qwen from storing its own on the model.
    inputs = {"attention_mask": mask, "position_ids": torch.zeros_like(ids)}
    prepared: tuple[Any, ...] = GenerationMixin.generate(model, ids, custom_generate=capture, **inputs, **options)
    return prepared


def enter_generation(model: Any, inputs: Mapping[str, Any]) -> tuple[Any, Tensor, Any, dict[str, Any]]:
    """The module, ids, config and forward arguments with which a model's own `generate` enters its loop."""
    entered = []

    def capture(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Tensor:
        entered.append((model, input_ids, generation_config, rest))
        return input_ids

    one_row = {"num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1, "use_cache": True}
    # The model's generation config may hold what the caller has overridden, or what the engine applies itself.
    unset = dict.fromkeys(("max_length", "stop_strings", "cache_implementation", "prefill_chunk_size", "token_healing"))
    model.generate(**inputs, **one_row, **unset, custom_generate=capture)
    return entered[0]


def first_forward(model: Any, ids: Tensor, generation_config: Any, arguments: dict[str, Any]) -> Any:
    """The pass over the prompt, as `generate` makes it. The first releases add to `arguments`."""
    return model._prefill(ids, generation_config, arguments)


def changing_arguments(model: Any, arguments: Mapping[str, Any], output: Any) -> set[str]:
    """The forward arguments that `generate` replaces after each token."""
    following = model._update_model_kwargs_for_generation(output, dict(arguments), False)
    return {name for name, value in following.items() if value is not arguments.get(name)}


def next_forward(model: Any, ids: Tensor, new: int, arguments: dict[str, Any], last_output: Any) -> Any:
    """The pass over the last `new` of `ids`, as `generate` makes it. `arguments` are extended to cover them."""
    import torch

    held = arguments.get(cache_keyword())
    for _ in range(new):
        arguments.update(model._update_model_kwargs_for_generation(last_output, arguments, False))
    if held is not None:  # that of `last_output` may have been copied or joined to others since
        arguments[cache_keyword()] = held
    if (last := arguments.get("cache_position")) is not None:  # the first releases number the new tokens
        arguments["cache_position"] = last + torch.arange(1 - new, 1, device=last.device)
    sliced = {"next_sequence_length": new} if _slices_by_count() else {}
    return model(**model.prepare_inputs_for_generation(ids, **sliced, **arguments), return_dict=True)


@cache
def _slices_by_count() -> bool:
    from transformers import GenerationMixin

    return "next_sequence_length" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters


# torch


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def is_user_hook(hook: Any) -> bool:
    """transformers leaves hooks of its own behind, to capture outputs."""
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def registries(module: nn.Module) -> list[dict[str, Any]]:
    """Its own parameters, buffers and children, by name."""
    return [dict(module._parameters), dict(module._buffers), dict(module._modules)]


def user_hooks(module: nn.Module) -> bool:
    return any(map(is_user_hook, forward_hooks(module)))


def keyword_hooks(module: nn.Module) -> list[Any]:
    """Those that are handed the keyword arguments, such as the attention mask."""
    before = [hook for key, hook in module._forward_pre_hooks.items() if key in module._forward_pre_hooks_with_kwargs]
    return before + [hook for key, hook in module._forward_hooks.items() if key in module._forward_hooks_with_kwargs]


def global_hooks() -> bool:
    from torch.nn.modules import module

    return bool(module._global_forward_hooks or module._global_forward_pre_hooks)


def named_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike torch's own, with empty places and with a child that has two names."""
    return dict(module._modules)


def twin(
    module: M,
    children: Mapping[str, nn.Module | None] | None = None,
    own_buffers: bool = False,
    replace_hook: Callable[[Any], Any] = lambda hook: hook,
) -> M:
    """A shallow copy that shares the weights. It runs the original's hooks, and they see the original."""
    copied = copy.copy(module)
    for name, value in vars(module).items():
        # accelerate and peft replace `forward` on the instance with callables bound to it.
        if isinstance(value, MethodType | partial):
            vars(copied)[name] = rebound(value, module, copied)
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        hooks = vars(module)[name].items()
        vars(copied)[name] = OrderedDict(
            (key, partial(_on_original, replace_hook(hook), module)) for key, hook in hooks
        )
    if children is not None:
        copied._modules = dict(children)
    if own_buffers:
        copied._buffers = {name: None if value is None else value.clone() for name, value in module._buffers.items()}
    return copied


def rebound(function: Any, module: nn.Module, copied: nn.Module) -> Any:
    """For `copied`, a callable that may be bound to `module`."""
    if isinstance(function, MethodType) and function.__self__ is module:
        return MethodType(function.__func__, copied)
    if isinstance(function, partial) and function.args[:1] and function.args[0] is module:
        return update_wrapper(partial(function.func, copied, *function.args[1:], **function.keywords), function)
    return function


def has_fixed_forward(module: nn.Module) -> bool:
    """Whether a twin of it would run a `forward` that knows nothing of the twin, such as a closure."""
    forward = instance_forward(module)
    return forward is not None and rebound(forward, module, module) is forward


def _on_original(hook: Callable[..., Any], original: nn.Module, copied: nn.Module, *arguments: Any) -> Any:
    return hook(original, *arguments)


def mark_static_address(tensor: Tensor) -> None:
    import torch

    torch._dynamo.mark_static_address(tensor, guard=False)  # 2.8 guards by default, and would compile for each cache


def recompile_limit(graphs: int) -> AbstractContextManager[Any]:
    import torch

    return torch._dynamo.config.patch(recompile_limit=graphs)


def end_allocating_to_pool(device: torch.device, pool: Any) -> None:
    import torch

    torch._C._cuda_endAllocateToPool(device.index, pool)


def onednn_pack(weight: Tensor) -> Tensor:
    import torch

    return torch.ops.mkldnn._reorder_linear_weight(weight, 8)


def onednn_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    import torch

    operator = torch.ops.mkldnn._linear_pointwise
    return lambda hidden, weight, bias: operator(hidden, weight, bias, "none", [], "")


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """`parameters(recurse=False)`, which is slow enough to show in the time to a first token."""
    return [weight for weight in module._parameters.values() if weight is not None]


def edits_of(tensor: Tensor) -> int:
    """How often it was changed in place, other than through `.data`."""
    return tensor._version


def onednn_int8_linear(weight: Tensor, scales: Tensor) -> Callable[[Tensor], Tensor]:
    """From uint8 activations [n, inputs], whose zero is 128, to their float32 products with `weight` * `scales`."""
    import torch

    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, None), torch.zeros_like(scales, dtype=torch.int64)
    operator = torch.ops.onednn.qlinear_pointwise
    plain_output: Any = (None, 1.0, 0, torch.float32, "none", [], "")  # no bias, no requantising, no activation
    return lambda hidden: operator(hidden, 1.0, 128, packed, scales, zeros, *plain_output)


def cpu_features() -> tuple[object, ...]:
    """Those that decide which arithmetic is quickest."""
    import torch

    has_amx = torch.cpu._is_amx_tile_supported()
    return torch.backends.cpu.get_cpu_capability(), cpu_has_vnni(), cpu_has_avx_vnni(), cpu_has_bfloat16(), has_amx


def cpu_has_vnni() -> bool:
    import torch

    return torch.cpu._is_vnni_supported()


def cpu_has_avx_vnni() -> bool:
    """VNNI's 256-bit form, which Intel's laptop and desktop processors have had since 2021. Older torch cannot tell."""
    import torch

    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx_vnni"))


def cpu_has_bfloat16() -> bool:
    import torch

    return torch.cpu._is_avx512_bf16_supported()


# accelerate


def execution_hook(module: nn.Module) -> Any:
    """What accelerate runs around a module's `forward`, to move its inputs or to load its weights."""
    return getattr(module, "_hf_hook", None)


def execution_device(module: nn.Module) -> torch.device | str | int | None:
    return getattr(execution_hook(module), "execution_device", None)


def instance_forward(module: nn.Module) -> Any:
    """The `forward` that was set on this very module, if one was. accelerate's wrapper around it is looked through."""
    return vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")


def reset_process_state(state: Any) -> None:
    type(state)._reset_state()


# Ray

RAY_CLUSTER_SWITCH = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
RAY_API_SERVER = "ray._private.node.Node.start_api_server"
