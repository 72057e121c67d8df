"""SmolVLM and Idefics3. An image is a grid of tiles followed by an overview, with text markers between them.

SmolVLM2 takes video too. A frame is one tile after its time in words, and a sentence before the first counts them.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import BatchFeature

from mmdecode.adapters.chat_template import Messages
from mmdecode.adapters.features import Features
from mmdecode.adapters.tiles import TiledAdapter, merged_patches
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.errors import MMDecodeError, require
from mmdecode.runner.stack import home

_FRAME_LABEL = r"\nFrame from \d+:\d+:"
_LABEL_TOKENS = 13  # around a frame, with its time


class Idefics3(TiledAdapter):
    model_types = ("idefics3", "smolvlm")
    inputs = ("pixel_values", "pixel_attention_mask")
    margins = (2, 1)
    marks_tiles = True
    reads_video = True
    stacks_videos = True
    frame_labels = (re.compile(rf"following series of .+\n{_FRAME_LABEL}$"), re.compile(_FRAME_LABEL))

    @property
    def decoder(self) -> Any:
        return self.model.model.text_model

    @property
    def encoder(self) -> Any:
        return self.model.model.vision_model

    def fit(self, image: Image.Image, max_side: int | None) -> tuple[Image.Image, dict[str, Any]]:
        # The processor scales every image to its longest edge, up as well as down, so the cap goes there.
        usual = self.processor.image_processor.size["longest_edge"]
        return image, {} if max_side is None or max_side >= usual else {"size": {"longest_edge": max_side}}

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        config = self.model.config
        pixels = inputs["pixel_values"].flatten(0, 1)
        real = pixels.flatten(1).any(1)  # all-zero tiles are padding
        pixels = pixels[real]
        if (masks := inputs.get("pixel_attention_mask")) is not None:
            masks = masks.flatten(0, 1)[real].bool()
        per_tile = pixels.shape[2] * pixels.shape[3] // (config.vision_config.patch_size * config.scale_factor) ** 2
        used = 0
        for tiles, columns in (image for row in rows for image in self._grids(row, per_tile)):
            own = slice(used, used + tiles)
            used += tiles
            require(used <= len(pixels), "The prompt has placeholders for more tiles than pixel_values holds.")
            mask = None if masks is None or masks[own].all() else masks[own]
            yield Visual(pixels[own], tiles * per_tile, {"columns": columns, "mask": mask})
        require(used == len(pixels), "pixel_values holds more tiles than the prompt has placeholders for.")

    def _grids(self, row: Sequence[int], per_tile: int) -> Iterator[tuple[int, int]]:
        """(tiles, columns) per image, read from the markers.

        One delimiter opens each tile and one more closes an image; a row of tiles ends in a newline.
        """
        slots = [index for index, token in enumerate(row) if token == self.image_token]
        if not slots:
            return
        delimiter = row[min(slots[-1] + 1, len(row) - 1)]
        gaps = [row[a + per_tile : b] for a, b in pairwise(slots[::per_tile])]
        tiles, columns = 0, 0
        for gap in [*gaps, []]:
            tiles += 1
            if gap.count(delimiter) != 1:
                yield tiles, columns if columns and (tiles - 1) % columns == 0 else max(1, tiles - 1)
                tiles, columns = 0, 0
            elif not columns and gap[0] != delimiter:
                columns = tiles

    def _present(self, visual: Visual) -> list[int]:
        """The tiles that the prompt has placeholders for. A visual keeps the pixels of all, to remain a picture."""
        return list(visual.extras.get("present", range(len(visual.pixels))))

    def pieces(self, visual: Visual) -> list[Visual]:
        present, mask = self._present(visual), visual.extras["mask"]
        # One tile's activations stay in a CPU's cache, whereas an accelerator wants them all at once.
        if home(self.encoder).type != "cpu" or len(visual.pixels) == 1:
            return [visual]
        extras = [{"columns": 1, "mask": None if mask is None else mask[at, None]} for at in present]
        tokens = visual.tokens // len(present)
        return [
            Visual(visual.pixels[at, None], tokens, own, patch_keep=visual.patch_keep)
            for at, own in zip(present, extras, strict=True)
        ]

    def encode(self, visual: Visual) -> Features:
        present, mask = self._present(visual), visual.extras["mask"]
        pixels = self.pixels(replace(visual, pixels=visual.pixels[present]), self.encoder)
        size = self.model.config.vision_config.patch_size
        # Not `get_image_features`, which would take a tile that a method has blanked for padding.
        patches = None if mask is None else F.max_pool2d(mask[present].to(pixels), size) > 0
        states = self.encoder(pixel_values=pixels, patch_attention_mask=patches).last_hidden_state
        return Features.of_tiles(self.model.model.connector(states), self.tiling(visual), present)

    def join(self, visual: Visual, pieces: Sequence[Features]) -> Features:
        embeds, present = torch.cat([piece.embeds for piece in pieces]), self._present(visual)
        return Features.of_tiles(embeds.unflatten(0, (len(present), -1)), self.tiling(visual), present)

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        return merged_patches(len(self._present(visual)), tokens, self.model.config.scale_factor)

    def with_tiles(self, prompt: Prompt, image: int, tiles: Collection[int]) -> Prompt:
        """A tile leaves with its marker, and a row that is left without tiles loses its newline."""
        visual, ids = prompt.images[image], prompt.ids
        present, columns = self._present(visual), visual.extras["columns"]
        size, before = visual.tokens // len(present), sum(other.tokens for other in prompt.images[:image])
        slots = [at for at, token in enumerate(ids) if token == self.image_token][before : before + visual.tokens]
        ends = [first + size for first in slots[::size]]
        delimiter = ids[min(ends[-1], len(ids) - 1)]
        starts = [next((at for at in range(first, -1, -1) if ids[at] == delimiter), first) for first in slots[::size]]
        gaps = [ids[end:start] for end, start in zip(ends, starts[1:], strict=False)]
        # What follows a row's last tile ends that row; the last gap also leads to the overview.
        newlines = {tile // columns: gap for tile, gap in zip(present, gaps, strict=False)}
        kept = [tile for tile in present[:-1] if tile in tiles]
        text = list(ids[: starts[0]])
        for tile, following in pairwise([*kept, present[-1]]):
            text += ids[starts[present.index(tile)] : ends[present.index(tile)]]
            if following // columns != tile // columns:
                text += gaps[-1] if following == present[-1] else newlines[tile // columns]
        visual = replace(
            visual, tokens=size * (len(kept) + 1), extras={**visual.extras, "present": (*kept, present[-1])}
        )
        images = (*prompt.images[:image], visual, *prompt.images[image + 1 :])
        return replace(prompt, ids=(*text, *ids[starts[-1] :]), images=images)

    # Video

    @property
    def frame_tokens(self) -> int:
        return int(self.processor.image_seq_len) + _LABEL_TOKENS

    def process(self, chats: Sequence[Messages], images: Sequence[Sequence[Image.Image]], **options: Any) -> Any:
        """Given images and videos together, the processor loses one kind. So it gets each image in a call of its own.

        An image begins and ends with special tokens, and the parts are tokenised just as the whole would be.
        """
        if "videos" not in options:
            return super().process(chats, images, **options)
        (messages,), (stills,), (videos,) = chats, images, options["videos"]
        clips = iter(zip(videos, options["video_metadata"], strict=True))
        sizes = {"size": options["size"]} if "size" in options else {}
        call = partial(self.processor, return_tensors="pt", add_special_tokens=False)
        marker, parts = str(self.processor.image_token), []
        with self.processing:
            whole = self.processor_inputs([self.render(messages)], [[]])
            for number, text in enumerate(whole["text"][0].split(marker)):
                if number:
                    parts.append(call(text=marker, images=[[stills[number - 1]]], **sizes))
                own = [*islice(clips, text.count(self.processor.video_token))]
                opens = whole["add_special_tokens"] and not number
                if text or opens:
                    parts.append(call(text=[text], **self._frame_arguments(own, sizes), add_special_tokens=opens))
        pixels = [part["pixel_values"].flatten(0, 1) for part in parts if "pixel_values" in part]
        ids = torch.cat([part["input_ids"].long() for part in parts], 1)
        return BatchFeature({"input_ids": ids, "pixel_values": (torch.cat(pixels) if pixels[1:] else pixels[0])[None]})

    def _frame_arguments(self, clips: Sequence[tuple[Tensor, Any]], sizes: Mapping[str, Any]) -> dict[str, Any]:
        if not clips:
            return {}
        videos, metadata = [self._as_tiles(frames, sizes) for frames, _ in clips], [own for _, own in clips]
        idle = dict.fromkeys(("do_sample_frames", "do_resize", "do_pad"), False)
        return {"videos": [videos], "video_metadata": metadata, **idle}

    def _as_tiles(self, frames: Tensor, sizes: Mapping[str, Any]) -> Tensor:
        """One at a time. The processor would blow all frames up to 2048 pixels at once, before it shrinks them."""
        idle = dict.fromkeys(("do_sample_frames", "do_rescale", "do_normalize", "do_pad"), False)
        resize = partial(self.processor.video_processor, return_tensors="pt", **idle, **sizes)
        return torch.cat([resize([frame])["pixel_values"][0] for frame in frames.split(1)])

    def shortened(self, prompt: Prompt, video: range, dropped: Sequence[int]) -> Prompt:
        from num2words import num2words  # the processor of SmolVLM2 needs it too

        shorter, first = super().shortened(prompt, video, dropped), self.places(prompt)[video.start].start
        old, new = (self.tokenize(f" of {num2words(len(video) - less)} frames") for less in (0, len(dropped)))
        ids = shorter.ids
        at = next((at for at in range(first, -1, -1) if ids[at : at + len(old)] == old), None)
        if at is None:
            raise MMDecodeError("The sentence before this video does not count its frames as the processor's does.")
        return replace(shorter, ids=ids[:at] + new + ids[at + len(old) :])
