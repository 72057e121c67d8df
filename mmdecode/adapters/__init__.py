"""One file per model family. A subclass of `VisionAdapter` is found by its `model_types`, wherever it is defined."""

import pkgutil
import warnings
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from mmdecode import compat
from mmdecode.adapters.generic import GenericAdapter, obstacle
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.errors import UnsupportedError

ENTRY_POINTS = "mmdecode.adapters"


@cache
def _import_families() -> None:
    for module in pkgutil.iter_modules(__path__):
        if not module.ispkg:
            import_module(f"{__name__}.{module.name}")
    for point in entry_points(group=ENTRY_POINTS):
        try:
            point.load()
        except (ImportError, AttributeError) as error:  # it must not take the other families down with it
            warnings.warn(f"The plug-in adapter {point.value} failed to load: {error}", stacklevel=1)


def families() -> dict[str, type[VisionAdapter]]:
    _import_families()
    return VisionAdapter.registry


def family(model_type: str) -> type[VisionAdapter]:
    if model_type not in families():
        raise unsupported(model_type, "it has no adapter")
    return families()[model_type]


def unsupported(model_type: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"Models of type {model_type!r} are not supported: {reason}. Decoder-only vision-language models are, and "
        f"these types have every method: {', '.join(sorted(families()))}. docs/models.md lists all."
    )


def refusal(kind: type, config: Any) -> str | None:
    """Why a model of this class and config answers no questions here, if it does not."""
    return None if getattr(config, "model_type", None) in families() else obstacle(kind, config)


def unwrap(model: Any) -> Any:
    """The transformers model inside `torch.compile` and peft wrappers. LoRA layers stay in it."""
    model = compat.uncompiled(model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise UnsupportedError("peft's prompt and prefix tuning are not supported. LoRA and the like are.")
        if getattr(model.active_peft_config, "alora_invocation_tokens", None):
            raise UnsupportedError("peft's activated LoRA is not supported. Use model.generate for it.")
        model = model.get_base_model()
    return model


def adapt(model: Any, processor: Any = None) -> VisionAdapter:
    if isinstance(model, VisionAdapter):
        return model
    model = unwrap(model)
    config = getattr(model, "config", None)
    model_type = getattr(config, "model_type", type(model).__name__)
    if reason := refusal(type(model), config):
        raise unsupported(model_type, reason)
    try:
        return family(model_type).variant(config)(model, processor)
    except UnsupportedError:  # no adapter takes this type, or this make of it
        if obstacle(type(model), config):
            raise
    return GenericAdapter(model, processor)
