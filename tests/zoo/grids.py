"""Families that cut an image of any shape into a grid of patches, as Qwen2-VL does."""

import transformers as tf

from tests.zoo.kit import assemble, make, recipe, words

PIXELS = {"size": {"shortest_edge": 256, "longest_edge": 1280}, "patch_size": 4}
QWEN = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}


def rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*sections], **more}}


def plain(kind, name="Qwen3VL", images="Qwen2VL", marks=QWEN, pixels=(), vision=(), **changes):
    """`marks` names the tokens before an image, after it and within it, in that order, and then any others."""
    start, end, image, *_ = marks.values()
    images = getattr(tf, f"{images}ImageProcessor")(**PIXELS | dict(pixels))
    processor = assemble(name, words(**marks), images, start + image + end)
    return make(kind, processor, vision={"patch_size": 4, **dict(vision)}, **changes)


@recipe("qwen3_5", "qwen3_5_moe")
def qwen3_5(kind):
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2}
    return plain(kind, text=layers | rope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5))
