"""Which models the generic route takes. It is told from the class and config, before any weight is loaded."""

from typing import Any

from mmdecode.adapters.generic.inputs import PIXELS, parameters

# Decoder-only, but their own `generate` does what no loop over next tokens would.
_OTHER_LOOPS = {
    "blip": "its own generate rewrites the prompt, and its decoder reads the image as an encoder-decoder does",
    "diffusion_gemma": "it writes by diffusion, not token by token",
    "molmo3": "its own generate steers pointing tokens with a state that it keeps beside the cache",
    "pi0": "it predicts a robot's actions, not text",
    "pi05": "it predicts a robot's actions, not text",
}


def obstacle(kind: type, config: Any) -> str | None:
    """Why a model of this class and config cannot run without an adapter, if it cannot."""
    if (model_type := getattr(config, "model_type", None)) in _OTHER_LOOPS:
        return _OTHER_LOOPS[model_type]
    if config is None or not any(map(PIXELS.fullmatch, parameters(kind))):
        return "it takes no images"
    if config.is_encoder_decoder or config.get_text_config().is_encoder_decoder:
        return "it is an encoder-decoder"
    if not hasattr(kind, "generate"):
        return "it has no language head, so load it with AutoModelForImageTextToText"
    return None
