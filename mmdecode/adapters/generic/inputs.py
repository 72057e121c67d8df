"""The inputs of a model that has no adapter: what each name holds, and how a batch comes apart into its rows."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from mmdecode.errors import UnsupportedError

PIXELS = re.compile(r"(\w+_)?pixel_values(?!_videos)(_\w+)?|image_patches|flattened_patches")
PER_TOKEN = re.compile(r"\w*token_type_ids|(cross|image)_attention_mask|image_embeds_position_mask|\w+_indices")
_OTHER_MEDIA = re.compile(r"video|audio|input_features|input_values")

# What processors give. `mm.decoder` must name them before it sees a model, or transformers would use them up.
KNOWN_INPUTS = (
    *("pixel_values", "pixel_values_images", "pixel_values_local", "high_res_pixel_values", "image_pixel_values"),
    *("image_patches", "flattened_patches", "pixel_mask", "pixel_attention_mask", "image_sizes", "spatial_shapes"),
    *("image_grid_thw", "image_grid_hw", "image_grids", "image_merge_sizes", "image_position_ids", "image_num_crops"),
    *("image_token_pooling", "num_local_patches", "patches_grid", "target_sizes", "downsample_mode", "width", "height"),
    *("aspect_ratio_ids", "aspect_ratio_mask", "cross_attention_mask", "image_attention_mask", "fine_route"),
    *("image_embeds_position_mask", "image_patches_indices", "grounding_indices", "moe_mm_token_type_ids"),
)

Counts = Sequence[int]  # one per row
Cuts = list[int]  # where each row's share of an input begins, and where the last one's ends


@cache
def parameters(kind: Any) -> frozenset[str]:
    """The arguments that a model's forward pass names, or the step before it."""
    steps = [getattr(kind, name) for name in ("forward", "prepare_inputs_for_generation") if hasattr(kind, name)]
    named = [own for step in steps for own in inspect.signature(step).parameters.values()]
    return frozenset(own.name for own in named if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)) - {"self"}


def refuse_other_media(inputs: Mapping[str, Any]) -> None:
    for name, value in inputs.items():
        if isinstance(value, Tensor) and _OTHER_MEDIA.search(name):
            raise UnsupportedError(
                f"{name} is not supported: mmdecode takes text and images. Use model.generate for it."
            )


def is_per_token(name: str, value: Any, ids: Tensor) -> bool:
    return bool(PER_TOKEN.fullmatch(name)) and isinstance(value, Tensor) and value.shape[:2] == ids.shape


def split_images(inputs: Mapping[str, Any], tokens: Counts, places: Sequence[Counts]) -> list[dict[str, Any]]:
    """Each row's share of the image inputs. A row has `tokens` placeholders; `places` guess at its images.

    Processors lay images end to end, in the order of the prompts: whole, as tiles or as patches, with tables that say
    how many of those each image has. A model checks its placeholders against what it gets, so a share of the wrong
    size is an error there.
    """
    if len(tokens) == 1:
        return [dict(inputs)]
    listed = {name: value for name, value in inputs.items() if isinstance(value, Tensor | list) and _length(value)}
    cuts: dict[str, Cuts] = {}
    # The shortest come first, since they are the tables for the longer.
    for name in sorted(listed, key=lambda name: (len(listed[name]), not _is_table(listed[name]))):
        found = next(_candidates(listed[name], {own: listed[own] for own in cuts}, cuts, tokens, places), None)
        if found is None:
            raise UnsupportedError(
                f"This model has no adapter, and its {name} does not show which rows of the batch it belongs to. "
                "Give one row at a time, or use ask_many, which batches them."
            )
        cuts[name] = found
    shares = [{name: listed[name][own[row] : own[row + 1]] for name, own in cuts.items()} for row in range(len(tokens))]
    return [{**inputs, **share} for share in shares]


def _length(value: Any) -> int:
    return 0 if isinstance(value, Tensor) and not value.ndim else len(value)


def _is_table(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.ndim <= 2 and value[0].numel() <= 4


def _sizes(table: Tensor) -> Iterator[list[int]]:
    """What each line of a table may count: the cells of its grid, or those of two grids."""
    lines = table.reshape(len(table), -1)
    yield lines.prod(1).tolist()
    if lines.shape[1] == 4:
        yield lines.view(-1, 2, 2).prod(2).sum(1).tolist()


def _candidates(
    value: Any, earlier: Mapping[str, Any], cuts: Mapping[str, Cuts], tokens: Counts, places: Sequence[Counts]
) -> Iterator[Cuts]:
    """From the surest reading of `value` to the least sure."""
    length, rows = len(value), len(tokens)
    for name, other in earlier.items():
        for sizes in _sizes(other) if _is_table(other) else ():
            if sum(sizes) == length and len(other) != length:
                yield [sum(sizes[:cut]) for cut in cuts[name]]
    yield from (cuts[name] for name, other in earlier.items() if len(other) == length)
    if length == rows and (all(tokens) or not any(tokens)):
        yield list(range(rows + 1))
    if length == sum(map(bool, tokens)):
        yield list(accumulate(map(bool, tokens), initial=0))
    for sizes in [*(_sizes(value) if _is_table(value) else ()), [1] * length]:
        yield from _in_proportion(sizes, tokens)
    yield from (list(accumulate(counts, initial=0)) for counts in places if sum(counts) == length)


def _in_proportion(sizes: Sequence[int], tokens: Sequence[int]) -> Iterator[Cuts]:
    """The cuts under which every row has as many placeholders for a unit of size, if there are such."""
    ends = {end * sum(tokens): cut for cut, end in enumerate(accumulate(sizes, initial=0))}
    wanted = [end * sum(sizes) for end in accumulate(tokens, initial=0)]
    if all(sizes) and any(tokens) and all(end in ends for end in wanted):
        yield [ends[end] for end in wanted]


def realigned(values: Tensor, before: Sequence[int], after: Sequence[int], marked: Sequence[bool]) -> Tensor:
    """A value per token [T, ...] for a prompt whose words a method has changed. `marked` are the images' tokens.

    The start that both share keeps its values. After that, an image's tokens keep theirs, and words take the last's.
    """
    shared = next((at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), None)
    shared = min(len(before), len(after)) if shared is None else shared
    sources = {token: at for at, token in enumerate(before) if marked[at]}
    index = [*range(shared), *(sources.get(token, len(before) - 1) for token in after[shared:])]
    return values[torch.tensor(index, device=values.device)]


def runs(marked: Sequence[bool]) -> list[slice]:
    """The stretches where it is true."""
    edges = [at for at, (one, two) in enumerate(pairwise([False, *marked, False])) if one != two]
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
