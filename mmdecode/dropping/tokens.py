"""Finding, ranking and averaging the visual tokens of a prefill. All indices are on the CPU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mmdecode.core.host import send
from mmdecode.core.prompt import Layout
from mmdecode.core.state import Segment
from mmdecode.dropping.budget import portion, spread


def by_image(layout: Layout) -> dict[int, Tensor]:
    return {image: (layout.image == image).nonzero()[:, 0] for image in layout.image[layout.visual].unique().tolist()}


def by_tile(layout: Layout, own: Tensor) -> list[Tensor]:
    """One image's tokens, split."""
    return [own[layout.tile[own] == tile] for tile in layout.tile[own].unique()]


def allot(layout: Layout, keep: float, per_tile: bool) -> Iterator[tuple[Tensor, int]]:
    """The tokens of each image, or of each tile that gets any, and how many of them may stay."""
    for own in by_image(layout).values():
        parts = by_tile(layout, own) if per_tile else [own]
        counts = spread(portion(keep, len(own)), [len(part) for part in parts])
        yield from ((part, count) for part, count in zip(parts, counts, strict=True) if count)


def top(scores: Tensor, count: int) -> Tensor:
    """Ties go to the earlier token, on every device."""
    return scores.argsort(descending=True, stable=True)[:count]


def survivors(layout: Layout, chosen: Iterable[Tensor]) -> Tensor:
    """The chosen visual tokens with all text and markers, in their order."""
    kept = layout.image < 0
    for index in chosen:
        kept[index] = True
    return kept.nonzero()[:, 0]


def question(layout: Layout) -> Tensor:
    """The tokens after the last image."""
    return torch.arange(int(layout.visual[-1]) + 1, len(layout))


def shape(boxes: Tensor) -> tuple[int, int]:
    """The rows and columns that one tile's tokens form; a single row if they are no whole grid."""
    rows, columns = len(boxes[:, 1].unique()), len(boxes[:, 0].unique())
    return (rows, columns) if rows * columns == len(boxes) else (1, len(boxes))


def group_means(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """[count, ...] in float32, with zeros for an empty group."""
    sizes = groups.bincount(minlength=count)[groups].view(-1, *[1] * (values.ndim - 1))
    shares = values.float() / send(sizes, values.device)
    return shares.new_zeros(count, *values.shape[1:]).index_add_(0, send(groups, values.device), shares)


def hulls(boxes: Tensor, groups: Tensor, count: int) -> Tensor:
    """[count, 4]: the box around each group."""
    outward = torch.tensor([-1, -1, 1, 1])
    farthest = torch.full((count, 4), -1.0).scatter_reduce(0, groups[:, None].expand(-1, 4), boxes * outward, "amax")
    return farthest * outward


def overwrite(segment: Segment, slots: Tensor, embeds: Tensor, boxes: Tensor, additions: Tensor | None = None) -> None:
    """Put other tokens in these places. The prefix is copied, as a guide may share it between requests."""
    prefix, index = segment.prefix, (send(slots, embeds.device),)
    layout = replace(prefix.layout, boxes=prefix.layout.boxes.index_put((slots,), boxes))
    segment.prefix = replace(prefix, layout=layout, embeds=prefix.embeds.index_put(index, embeds.to(prefix.embeds)))
    if prefix.additions is not None and additions is not None:
        additions = prefix.additions.index_put(index, additions.to(prefix.additions))
        segment.prefix = replace(segment.prefix, additions=additions)


def average(segment: Segment, members: Tensor, groups: Tensor) -> Tensor:
    """Turn each group's first member into the group's mean, and return those members. `groups` count from 0."""
    prefix, count = segment.prefix, int(groups.max()) + 1
    firsts = torch.full((count,), len(prefix)).scatter_reduce(0, groups, members, "amin")
    embeds = group_means(prefix.embeds[members], groups, count)
    additions = None if prefix.additions is None else group_means(prefix.additions[members], groups, count)
    overwrite(segment, firsts, embeds, hulls(prefix.layout.boxes[members], groups, count), additions)
    return firsts
