"""The inputs of a model that has no adapter: what each name holds."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor

from mmdecode.errors import UnsupportedError

PIXELS = re.compile(r"(\w+_)?pixel_values(_\w+)?|image_patches|flattened_patches")
OF_VIDEO = re.compile(r"\w*video\w*|second_per_grid_ts")
_PER_TOKEN = re.compile(r"\w*token_type_ids|(cross|image)_attention_mask|image_embeds_position_mask|\w+_indices")
_OTHER_MEDIA = re.compile(r"audio|input_features|input_values")

# What processors give. `mm.decoder` must name them before it sees a model, or transformers would use them up.
KNOWN_INPUTS = (
    *("pixel_values", "pixel_values_images", "pixel_values_local", "high_res_pixel_values", "image_pixel_values"),
    *("image_patches", "flattened_patches", "pixel_mask", "pixel_attention_mask", "image_sizes", "spatial_shapes"),
    *("image_grid_thw", "image_grid_hw", "image_grids", "image_merge_sizes", "image_position_ids", "image_num_crops"),
    *("image_token_pooling", "num_local_patches", "patches_grid", "target_sizes", "downsample_mode", "width", "height"),
    *("aspect_ratio_ids", "aspect_ratio_mask", "cross_attention_mask", "image_attention_mask", "fine_route"),
    *("image_embeds_position_mask", "image_patches_indices", "grounding_indices", "moe_mm_token_type_ids"),
    *("pixel_values_videos", "video_grid_thw", "video_grids", "video_merge_sizes", "video_position_ids"),
    *("video_compression_mask", "video_token_pooling", "target_sizes_videos", "second_per_grid_ts"),
)


def parameters(kind: Any) -> frozenset[str]:
    """The arguments that a model's forward pass names, or the step before it."""
    steps = [getattr(kind, name) for name in ("forward", "prepare_inputs_for_generation") if hasattr(kind, name)]
    named = [own for step in steps for own in inspect.signature(step).parameters.values()]
    return frozenset(own.name for own in named if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)) - {"self"}


def refuse_other_media(inputs: Mapping[str, Any]) -> None:
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.numel() and _OTHER_MEDIA.search(name):
            raise UnsupportedError(
                f"{name} is not supported: mmdecode takes text, images and video. Use model.generate for it."
            )


def is_per_token(name: str, value: Any, ids: Tensor) -> bool:
    return bool(_PER_TOKEN.fullmatch(name)) and isinstance(value, Tensor) and value.shape[:2] == ids.shape


def realigned(values: Tensor, before: Sequence[int], after: Sequence[int], marks: Collection[int]) -> Tensor:
    """A value per token [T, ...] for a prompt whose words a method has changed. `marks` are the images' tokens.

    The start that both share keeps its values. After that, an image's tokens keep theirs, and words take the last's.
    """
    shared = sum(1 for _ in takewhile(bool, map(eq, before, after)))
    sources = {token: at for at, token in enumerate(before) if token in marks}
    index = [*range(shared), *(sources.get(token, len(before) - 1) for token in after[shared:])]
    return values[torch.tensor(index, device=values.device)]


def runs(marked: Sequence[bool]) -> list[slice]:
    """The stretches where it is true."""
    edges = [at for at, (one, two) in enumerate(pairwise([False, *marked, False])) if one != two]
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
