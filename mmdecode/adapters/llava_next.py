"""LLaVA-NeXT, as which Granite Vision 3 also loads, and LLaVA-OneVision.

An image is an overview, then its tiles joined into one grid. The grid loses the rows or columns that show only padding,
and each of its rows ends in a learnt newline. On OneVision, a frame is one tile whose grid is halved, and one newline
ends a video.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape, unpad_image

from mmdecode.adapters.features import Features, grid
from mmdecode.adapters.multipliers import MultiplierAdapter
from mmdecode.adapters.tiles import cut, overview, stitch
from mmdecode.core.prompt import Frame, Prompt, Visual
from mmdecode.errors import require


class LlavaNext(MultiplierAdapter):
    model_types: ClassVar[tuple[str, ...]] = ("llava_next",)
    inputs: ClassVar[tuple[str, ...]] = ("pixel_values", "image_sizes")

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.patch_side: int = model.config.vision_config.image_size // model.config.vision_config.patch_size
        self.side = self.patch_side  # of a tile, in tokens

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        require(inputs.get("image_sizes") is not None, "pixel_values needs image_sizes beside it.")
        config, pixels = self.model.config, inputs["pixel_values"]
        sizes = torch.as_tensor(inputs["image_sizes"]).tolist()
        require(pixels.ndim == 5 and len(pixels) == len(sizes), "image_sizes does not match pixel_values.")
        # OneVision gives no tiles to an image that shares its prompt with others.
        groups = inputs.get("batch_num_images")
        alone = [True] * len(sizes) if groups is None else [count == 1 for count in groups for _ in range(count)]
        for crops, size, tiled in zip(pixels, sizes, alone, strict=False):
            shape = get_anyres_image_grid_shape(size, config.image_grid_pinpoints, config.vision_config.image_size)
            height, width = shape if tiled else (0, 0)
            visual = Visual(crops[: 1 + height * width], 0, {"size": tuple(size), "tiling": (height, width)})
            lines, across = self._grid(visual)
            yield replace(visual, tokens=self.side**2 + lines * (across + 1))

    def tiling(self, visual: Visual) -> tuple[int, int]:
        tiling: tuple[int, int] = visual.extras["tiling"]
        return tiling

    def _patches(self, visual: Visual) -> Tensor:
        """[rows, columns]: the numbers of the tiles' patches that show the picture."""
        rows, columns = self.tiling(visual)
        if not rows:
            return torch.zeros(1, 0, dtype=torch.long)  # a newline alone
        numbers = torch.arange(rows * columns * self.side**2).view(-1, 1, self.side, self.side)
        return unpad_image(stitch(numbers, columns), visual.extras["size"])[0]

    def _grid(self, visual: Visual) -> tuple[int, int]:
        """The rows and columns of tokens after the overview, newlines aside."""
        rows, columns = self._patches(visual).shape
        return rows, columns

    def _options(self, visual: Visual) -> dict[str, Any]:
        return {}

    def encode(self, visual: Visual) -> Features:
        pixels, sizes = self.pixels(visual, self.encoder)[None], torch.tensor([visual.extras["size"]])
        output = self.model.model.get_image_features(pixels, sizes, return_dict=True, **self._options(visual))
        (rows, columns), patches = self._grid(visual), self._patches(visual)
        nearest = patches[_resample(rows, len(patches))][:, _resample(columns, patches.shape[1])]
        boxes = F.pad(grid(rows, columns).view(rows, columns, 4), (0, 0, 0, 1)).flatten(0, 1)
        tiles = F.pad(nearest // self.side**2, (0, 1)).flatten()
        first = torch.full((self.side**2,), len(visual.pixels) - 1)
        embeds, additions = self.decoder_inputs(output)
        return Features(embeds, torch.cat([grid(self.side, self.side), boxes]), torch.cat([first, tiles]), additions)

    def decoder_inputs(self, output: Any) -> tuple[Tensor, Tensor | None]:
        """`Features.embeds` and `Features.additions`, from the output of `get_image_features`."""
        return output.pooler_output[0], None

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        (rows, columns), patches, area = self._grid(visual), self._patches(visual), self.side**2
        places = F.pad(torch.arange(area), (0, (len(visual.pixels) - 1) * area), value=-1)
        lines = _resample(len(patches), rows)[:, None] * (columns + 1)
        places[area + patches] = area + lines + _resample(patches.shape[1], columns)
        cells = _resample(self.patch_side, self.side)
        places = places.view(-1, self.side, self.side)[:, cells][:, :, cells]  # [crops, patch rows, patch columns]
        return F.pad(places.flatten(1), (int(self.has_cls), 0), value=-1)

    def canvas(self, visual: Visual) -> Tensor:
        if len(visual.pixels) == 1:
            return visual.pixels[0]
        return unpad_image(stitch(visual.pixels[1:], self.tiling(visual)[1]), visual.extras["size"])

    def with_canvas(self, visual: Visual, canvas: Tensor) -> Visual:
        pixels = overview(canvas, visual.pixels)
        if len(visual.pixels) > 1:
            padded = stitch(visual.pixels[1:], self.tiling(visual)[1]).clone()
            unpad_image(padded, visual.extras["size"]).copy_(canvas)
            pixels = torch.cat([pixels, cut(padded, pixels)])
        return replace(visual, pixels=pixels, source=None)


class LlavaOnevision(LlavaNext):
    model_types = ("llava_onevision",)
    inputs = (*LlavaNext.inputs, "batch_num_images", "pixel_values_videos")
    reads_video = True
    stacks_videos = True

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.frame_side = -(-self.side // 2)  # in tokens
        self.video_token = model.config.video_token_id
        self.placeholders |= {model.config.video_token_id}

    def _grid(self, visual: Visual) -> tuple[int, int]:
        """A grid well past `vision_aspect_ratio`'s number of tiles is shrunk to it."""
        (rows, columns), most = super()._grid(visual), int(self.model.config.vision_aspect_ratio.rpartition("_")[2])
        excess = (rows * columns / (most * self.side**2)) ** 0.5
        return (int(rows // excess), int(columns // excess)) if excess > 1.1 else (rows, columns)

    def _options(self, visual: Visual) -> dict[str, Any]:
        return {"batch_num_images": [self._company(visual)]}

    def _company(self, visual: Visual) -> int:
        """A number of images in a prompt that gives this one the tiles that it has."""
        return 1 if len(visual.pixels) > 1 else 2

    def prepared(self, visual: Visual, image: Image) -> Tensor:
        images = [[image] * self._company(visual)]
        pixels: Tensor = self.processor.image_processor(images, return_tensors="pt")["pixel_values"][0]
        return pixels

    # Video

    @property
    def frame_tokens(self) -> int:
        return self.frame_side**2

    def frames(self, inputs: Mapping[str, Any]) -> Iterator[Visual]:
        if (videos := inputs.get("pixel_values_videos")) is None:
            return
        require(videos.ndim == 5, "pixel_values_videos must be [videos, frames, 3, height, width].")
        for video in videos:
            for number, pixels in enumerate(video.split(1)):
                yield self._frame(Visual(pixels, 0, frame=Frame(number)), is_last=number == len(video) - 1)

    def _frame(self, visual: Visual, is_last: bool) -> Visual:
        """The newline has a frame's placeholder, so it counts as a marker of the last."""
        return replace(visual, tokens=self.frame_tokens + is_last, extras={"tiling": (0, 0), "is_last": is_last})

    def pieces(self, visual: Visual) -> list[Visual]:
        return [self._frame(visual, is_last=False)] if visual.extras.get("is_last") else [visual]

    def join(self, visual: Visual, pieces: Sequence[Features]) -> Features:
        if not visual.extras.get("is_last"):
            return pieces[0]
        embeds, newline = pieces[0].embeds, self.model.model.image_newline
        return Features(torch.cat([embeds, newline[None].to(embeds)]), F.pad(pieces[0].boxes, (0, 0, 0, 1)))

    def encode(self, visual: Visual) -> Features:
        if visual.frame is None:
            return super().encode(visual)
        output = self.model.model.get_video_features(self.pixels(visual, self.encoder)[None], return_dict=True)
        return Features(output.pooler_output[0, : self.frame_tokens], grid(self.frame_side, self.frame_side))

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        if visual.frame is None:
            return super().patch_tokens(visual, tokens)
        cells = _resample(self.patch_side, self.frame_side)
        return F.pad((cells[:, None] * self.frame_side + cells).view(1, -1), (int(self.has_cls), 0), value=-1)

    def shortened(self, prompt: Prompt, video: range, dropped: Sequence[int]) -> Prompt:
        shorter = super().shortened(prompt, video, dropped)
        if video[-1] not in dropped:
            return shorter
        images, last = list(shorter.images), video[-1] - len(dropped)
        end = self.places(shorter)[last].stop
        images[last] = self._frame(images[last], is_last=True)
        return replace(shorter, ids=shorter.ids[:end] + shorter.ids[end - 1 :], images=tuple(images))


def _resample(count: int, among: int) -> Tensor:
    """For each of `count` equal steps, which of `among` equal steps it begins in."""
    return torch.arange(count) * among // max(count, 1)
