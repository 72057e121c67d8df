"""Loading a model, or wrapping one that is already loaded."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, overload

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
)

from mmdecode.adapters import adapt, refusal, unsupported, unwrap
from mmdecode.adapters.generators.base import NOT_ROUNDED, Generator
from mmdecode.adapters.generators.checkpoints import locate, refuse_keys, require_keys
from mmdecode.adapters.generators.families import CHECKPOINTS, PRETRAINED, from_checkpoint, pretrained
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api import hub_cache
from mmdecode.api.fast import check_for_drawing, rounded
from mmdecode.api.painter import Painter
from mmdecode.api.vlm import VLM
from mmdecode.core.approximation import FastOptions
from mmdecode.defaults import DEFAULT_MODEL, DEFAULT_PAINTER
from mmdecode.errors import MMDecodeError, UnsupportedError, require, unknown

Name = str | os.PathLike[str]

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "force_download")
_OLD_BUFFERS = r".*\.(attn\.(masked_)?bias|inv_freq|position_ids|codebook_used)"  # that earlier releases saved


def pick_device(device: str | torch.device | None) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device is None or device == "auto":
        return best
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise MMDecodeError(f"Unknown device {device!r}. Use cpu, cuda, cuda:N or mps.") from None
    present = chosen.type == best.type and (chosen.index or 0) < torch.accelerator.device_count()
    require(chosen.type == "cpu" or present, f"The device {device!r} is not available here; {best.type!r} is.")
    return chosen


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype | str:
    """By default float32 on a CPU, where half precision is often slower, and the checkpoint's own elsewhere."""
    if dtype is None or dtype == "auto":
        return torch.float32 if device.type == "cpu" else "auto"
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    return _DTYPES[name]


class Unified(VLM, Painter):
    """A model that both answers and draws."""

    def __init__(self, generator: Generator, **fast: Any) -> None:
        VLM.__init__(self, generator.model, generator.processor, **fast)
        Painter.__init__(self, generator)


def _check_use(name: str, obstacle: str | None, draws: bool, makes: str | None) -> None:
    """`obstacle` says why the model answers no questions."""
    if obstacle and not draws:
        raise UnsupportedError(
            f"{unsupported(name, obstacle)} Image generators: {', '.join(PRETRAINED)}, and the checkpoints of "
            f"{CHECKPOINTS}."
        )
    if makes == "text" and obstacle:
        raise UnsupportedError(f"{name!r} is an image generator, and answers no questions. Use `mmdecode draw`.")
    if makes == "image" and not draws:
        raise UnsupportedError(f"A {name!r} model cannot draw. Name an image generator, such as {DEFAULT_PAINTER}.")


def _loader(config: Any) -> tuple[Any, type]:
    """The auto class for a config, and the class that it makes. Phi-4-multimodal is listed as a language model."""
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return AutoModelForImageTextToText, object


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def _from_pretrained(
    name: str, dtype: torch.dtype | str, makes: str | None, quick: FastOptions, options: Mapping[str, Any]
) -> tuple[Any, Any]:
    """A transformers model and its processor. One of the wrong kind is refused before its weights are fetched."""
    hub = _hub_options(options)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    kind = config.model_type
    models, model_class = _loader(config)
    obstacle = refusal(model_class, config)
    _check_use(kind, obstacle, kind in PRETRAINED, makes)
    if quick and (obstacle or makes == "image"):
        raise UnsupportedError(NOT_ROUNDED)
    processors = AutoProcessor
    if kind in PRETRAINED:
        models, processors = pretrained(kind).model_loader, pretrained(kind).processor_loader
    processor = processors.from_pretrained(name, trust_remote_code=False, **hub)
    model, report = models.from_pretrained(name, dtype=dtype, output_loading_info=True, **options)
    # transformers would fill them with random values.
    require_keys(name, sorted(report["missing_keys"]))
    if kind in PRETRAINED:
        refuse_keys(name, report["unexpected_keys"], _OLD_BUFFERS)
    return model, processor


@contextmanager
def _naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except MMDecodeError:
        raise
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise MMDecodeError(f"Cannot load the model {name!r}: {error}") from error


@overload
def load(name: Name = ..., *, makes: Literal["text"], **options: Any) -> VLM: ...
@overload
def load(name: Name = ..., *, makes: Literal["image"], **options: Any) -> Painter: ...
@overload
def load(name: Name = ..., **options: Any) -> Any: ...
def load(
    name: Name = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    makes: Literal["text", "image"] | None = None,
    fast: bool = False,
    encoder_precision: str | None = None,
    decoder_precision: str | None = None,
    **options: Any,
) -> Any:
    """Load a model by hub name or from a folder, on the best device unless one is named.

    The result is a `VLM`, a `Painter`, or both at once; `makes` refuses the wrong kind before it is downloaded.
    `fast` and the precisions are those of `wrap`. Other options, such as `device_map`, `quantization_config` and
    `revision`, go to `from_pretrained`. For those of generators' checkpoints, see `docs/image-generation.md`.
    """
    name = os.path.expanduser(name)
    require(makes in (None, "text", "image"), f"makes must be 'text' or 'image', not {makes!r}.")
    require(device is None or "device_map" not in options, "Give device or device_map, not both.")
    quick = FastOptions(fast, encoder_precision, decoder_precision)
    mapped = options.get("device_map")
    target = pick_device("cpu" if mapped in ("cpu", {"": "cpu"}) else device)
    picked = pick_dtype(options.pop("torch_dtype", dtype), target)
    hub = _hub_options(options)
    with _naming_failures(name):
        if checkpoint := locate(name, hub, {key: value for key, value in options.items() if key not in hub}):
            _check_use(name, "it only draws", True, makes)
            check_for_drawing(quick)
            generator = from_checkpoint(checkpoint, target, None if isinstance(picked, str) else picked)
            return Painter(rounded(quick, generator))
        if target.type != "cpu":
            options.setdefault("device_map", target)
        fetch = partial(_from_pretrained, name, picked, makes, quick)
        model, processor = hub_cache.cache_first(name, options, fetch)
    return wrap(model, processor, **asdict(quick))


def without_weights(name: Name, revision: str | None = None) -> VisionAdapter:
    """A model's adapter that can make prompts and nothing else. Only its config and its processor are read."""
    name = os.path.expanduser(name)

    def build(options: Mapping[str, Any]) -> VisionAdapter:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
        models, model_class = _loader(config)
        _check_use(config.model_type, refusal(model_class, config), config.model_type in PRETRAINED, "text")
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False, **options)
        with torch.device("meta"):
            model = models.from_config(config)
        return adapt(model, processor)

    hub = {} if revision is None else {"revision": revision}
    with _naming_failures(name):
        return build({**hub, "local_files_only": True} if hub_cache.is_complete(name, hub) else hub)


def wrap(
    model: Any,
    processor: Any = None,
    *,
    fast: bool = False,
    encoder_precision: str | None = None,
    decoder_precision: str | None = None,
) -> Any:
    """Use a model that is already loaded, or an adapter of your own. It is neither copied nor changed.

    The result is a `VLM`, a `Painter`, or both at once. `fast` answers sooner and only nearly the same, in whatever
    ways suit this model and device; `vlm.approximation` says which. `encoder_precision` ("int8", "bfloat16") and
    `decoder_precision` ("int8") set one part, and may also be "auto" or "exact". See `docs/fast.md`.
    """
    quick = FastOptions(fast, encoder_precision, decoder_precision)
    if isinstance(model, Generator | VisionAdapter):
        require(processor is None, "An adapter has its processor already. Give only the adapter.")
        return Painter(rounded(quick, model)) if isinstance(model, Generator) else VLM(model, **asdict(quick))
    inner = unwrap(model)
    config = getattr(inner, "config", None)
    kind = getattr(config, "model_type", type(model).__name__)
    obstacle = refusal(type(inner), config)
    _check_use(kind, obstacle, kind in PRETRAINED, None)
    if kind not in PRETRAINED:
        return VLM(model, processor, **asdict(quick))
    generator = pretrained(kind)(inner, processor)
    return Painter(rounded(quick, generator)) if obstacle else Unified(generator, **asdict(quick))
