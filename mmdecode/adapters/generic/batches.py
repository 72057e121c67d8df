"""Taking a processor's batch apart into its rows, with no knowledge of the model.

Processors lay images end to end, in the order of the prompts: whole, as tiles or as patches, with tables that say how
many of those each image has. A model checks its placeholders against the images that it gets, so a share of the wrong
size is an error there, and never a wrong result.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from mmdecode.errors import UnsupportedError

Counts = Sequence[int]  # one per row
Cuts = list[int]  # where each row's share of an input begins, and where the last one's ends


def split_images(inputs: Mapping[str, Any], tokens: Counts, guesses: Sequence[Counts]) -> list[dict[str, Any]]:
    """Each row's share of the image inputs. A row has `tokens` placeholders, and `guesses` count its images."""
    if len(tokens) == 1:
        return [dict(inputs)]
    batch = _Batch(inputs, tokens, guesses)
    # A row with no image may have been padded with an empty one.
    return [batch.share(row) if count or not any(tokens) else {} for row, count in enumerate(tokens)]


class _Batch:
    def __init__(self, inputs: Mapping[str, Any], tokens: Counts, guesses: Sequence[Counts]) -> None:
        self.inputs = inputs
        self.tokens = tokens
        self.guesses = guesses
        self.cuts: dict[str, Cuts] = {}
        listed = [name for name, value in inputs.items() if _has_items(value)]
        # Tables come first, since they tell how to cut the rest.
        for name in sorted(listed, key=lambda name: (not _is_table(inputs[name]), self._length(name))):
            if (cuts := next(self._readings(name), None)) is None:
                raise UnsupportedError(
                    f"This model has no adapter, and its {name} does not show which rows of the batch it belongs to. "
                    "Give one row at a time, or use ask_many, which batches them."
                )
            self.cuts[name] = cuts

    def share(self, row: int) -> dict[str, Any]:
        share = dict(self.inputs)
        for name, cuts in self.cuts.items():
            part = slice(cuts[row], cuts[row + 1])
            share[name] = share[name][..., part] if self._is_strip(name) else share[name][part]
            if part.start == part.stop:
                del share[name]
        if isinstance(share.get("image_sizes"), Tensor) and "pixel_values" in share:
            share["pixel_values"] = _without_padding(share["pixel_values"], share["image_sizes"])
        return share

    def _is_strip(self, name: str) -> bool:
        """MiniCPM-V lays its patches side by side in one picture [1, 3, patch, patches * patch]."""
        return name == "pixel_values" and "target_sizes" in self.inputs

    def _length(self, name: str) -> int:
        return int(self.inputs[name].shape[-1] if self._is_strip(name) else len(self.inputs[name]))

    def _readings(self, name: str) -> Iterator[Cuts]:
        """From the surest to the least sure."""
        value, length, rows = self.inputs[name], self._length(name), len(self.tokens)
        if self._is_nested() and length == rows:
            yield list(range(rows + 1))
        yield from self._by_tables(name)
        yield from (cuts for cuts in self.cuts.values() if cuts[-1] == length)
        if length == rows and not any(self.tokens):
            yield list(range(rows + 1))
        if length == sum(map(bool, self.tokens)):
            yield list(accumulate(map(bool, self.tokens), initial=0))
        for sizes in [*_sizes(value), [1] * length]:
            yield from _in_proportion(sizes, self.tokens)
        yield from (list(accumulate(counts, initial=0)) for counts in self.guesses if sum(counts) == length)

    def _is_nested(self) -> bool:
        """Whether the pixels are [rows, images or tiles, ...]. With `image_sizes`, the first axis counts images."""
        return getattr(self.inputs.get("pixel_values"), "ndim", 0) >= 5 and "image_sizes" not in self.inputs

    def _by_tables(self, name: str) -> Iterator[Cuts]:
        length = self._length(name)
        unit = self.inputs[name].shape[-2] if self._is_strip(name) else 1
        for table, cuts in self.cuts.items():
            # A count of local tiles may add up to the number of images by chance.
            if "local" not in table or (name != table and "local" in name):
                for sizes in _sizes(self.inputs[table]):
                    if unit * sum(sizes) == length:
                        yield [unit * sum(sizes[:cut]) for cut in cuts]


def _without_padding(pixels: Tensor, sizes: Tensor) -> Tensor:
    """Less the zeros that only larger images in other rows called for. They would change a guide's noise."""
    if pixels.ndim == 5:  # [images, tiles, 3, side, side]
        return pixels[:, : len(pixels[0]) - int(pixels.flatten(2).any(2).any(0).flip(0).long().argmax())]
    height, width = sizes.amax(0).tolist()
    is_padding = not (pixels[..., height:, :].any() or pixels[..., width:].any())
    return pixels[..., :height, :width] if is_padding else pixels


def _has_items(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def _is_table(value: Any) -> bool:
    is_small = isinstance(value, Tensor) and value.ndim <= 2 and value.shape[1:].numel() <= 4
    return is_small and len(value) > 0 and not value.is_floating_point()


def _sizes(value: Any) -> Iterator[list[int]]:
    """What each line of a table may count: the cells of its grid, or those of two grids."""
    if _is_table(value):
        lines = value.reshape(len(value), -1)
        if lines.shape[1] == 4:
            yield lines.view(-1, 2, 2).prod(2).sum(1).tolist()
        yield lines.prod(1).tolist()


def _in_proportion(sizes: Sequence[int], tokens: Counts) -> Iterator[Cuts]:
    """The cuts under which every row has as many placeholders for a unit of size, if there are such."""
    ends = {end * sum(tokens): cut for cut, end in enumerate(accumulate(sizes, initial=0))}
    wanted = [end * sum(sizes) for end in accumulate(tokens, initial=0)]
    if all(sizes) and any(tokens) and all(end in ends for end in wanted):
        yield [ends[end] for end in wanted]
