"""What older releases lack or get wrong. Nothing is excused on the newest."""

from importlib.util import find_spec

import pytest
import transformers as tf
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

NEWEST = (5, 27)
RELEASE = tuple(int(part) for part in tf.__version__.split(".")[:2])
MODEL_TYPES = {"granite_vision": "llava_next"}  # where a family's name is not one
STOCK_FAULTS = {
    ((5, 3), "qwen2_5_vl"): "stock multiplies an image's time by a video's frame rate",
    ((5, 20), "smolvlm"): "stock takes the patch size for the number of a tile's tokens",
}


def excuse(condition, reason):
    if condition and RELEASE < NEWEST:
        pytest.skip(f"transformers {tf.__version__}: {reason}")


def require_family(name):
    excuse(MODEL_TYPES.get(name, name) not in CONFIG_MAPPING_NAMES, f"there is no {name}")
    excuse(name == "fast_vlm" and not find_spec("timm"), "FastVLM needs timm, which is not installed")
    excuse((RELEASE, name) in STOCK_FAULTS, STOCK_FAULTS.get((RELEASE, name)))
