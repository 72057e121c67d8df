"""A tiny random-weight model of every image-text-to-text type in transformers, on which stock `generate` runs."""

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.zoo import codes, fixed, gemmas, grids, others, tiles
from tests.zoo.kit import RECIPES, Specimen, Unbuildable

__all__ = ["TYPES", "Specimen", "Unbuildable", "build", "codes", "fixed", "gemmas", "grids", "others", "tiles"]

TYPES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def build(model_type):
    """A fresh specimen, the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # some models draw their buffers
        return RECIPES.get(model_type, guess)(model_type)


def guess(kind):
    """Try the commonest layouts on a type that has no recipe."""
    for attempt in (grids.plain, fixed.plain):
        try:
            specimen = attempt(kind)
            specimen.model.generate(**specimen.inputs(), max_new_tokens=2)
        except Exception as error:
            failure = error
        else:
            specimen.processor = None  # it is another family's
            return specimen
    raise Unbuildable("It has no recipe yet, and shrinking it automatically gives no working model.") from failure
