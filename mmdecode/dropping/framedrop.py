from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.state import RequestState
from mmdecode.dropping.budget import portion
from mmdecode.dropping.frames import BeforeEncoder
from mmdecode.errors import require

_THRESHOLD = 0.06
_SIDE, _CELL = 64, 8  # pixels of a thumbnail, and of one of its cells
_HALVINGS = 20  # of the range in which a budget's threshold is looked for


def thumbnails(adapter: VisionAdapter, frame: Visual) -> Tensor:
    """[stills, 3, 64, 64] on the CPU, in colours from 0 to 1. Averaging takes out a sensor's noise."""
    canvases = torch.stack([adapter.canvas(still) for still in adapter.stills(frame)]).float()
    small = F.adaptive_avg_pool2d(canvases.cpu(), _SIDE)
    mean, deviation = adapter.normalisation_of(frame, small)
    return small * deviation + mean


def distance(frame: Tensor, earlier: Tensor) -> float:
    """The mean change in the cell that changed most. Over the whole picture, a small thing that enters would be lost.

    Both frames of a pair are compared with the later one of the earlier pair.
    """
    return float(F.avg_pool2d((frame - earlier[-1]).abs().mean(1, keepdim=True), _CELL).max())


def novel(frames: Sequence[Tensor], threshold: float) -> list[int]:
    """Each frame is compared with the last that was kept, so that a slow drift adds up."""
    kept = [0]
    for number in range(1, len(frames)):
        if distance(frames[number], frames[kept[-1]]) > threshold:
            kept.append(number)
    return kept


def within_budget(frames: Sequence[Tensor], count: int) -> list[int]:
    """The most frames, up to `count`, that a search for the threshold finds."""
    low, high, best = 0.0, 1.0, [0]
    for _ in range(_HALVINGS):
        kept = novel(frames, middle := (low + high) / 2)
        if len(kept) > count:
            low = middle
        else:
            high, best = middle, max(kept, best, key=len)
    return best


@dataclass(frozen=True)
class FrameDrop(BeforeEncoder):
    """Leave out the frames of a video that show nothing new, before the vision encoder.

    Our own method, on pixels. A frame stays if some part of it differs by more than `threshold`, 0.06 by default,
    from the last frame that stayed; colours run from 0 to 1. `keep` instead sets the share of the frames that may
    stay. `even` is the control: as many frames, evenly spaced. With `hold`, the decoder is given the last frame that
    stayed in the place of each one that went, so only the encoder is spared. It combines with any one dropper.
    """

    threshold: float | None = None
    keep: float | None = None
    even: bool = False
    hold: bool = False

    def __post_init__(self) -> None:
        checks.share(self, "keep", optional=True)
        checks.number(self, "threshold", high=1, optional=True)
        require(None in (self.threshold, self.keep), "FrameDrop's keep and threshold each set the budget. Give one.")

    @property
    def rereads(self) -> bool:  # type: ignore[override]
        return self.hold

    @property
    def drops_frames(self) -> bool:  # type: ignore[override]
        return not self.hold

    def without(self, adapter: VisionAdapter, prompt: Prompt, dropped: Collection[int]) -> Prompt:
        if not self.hold:
            return super().without(adapter, prompt, dropped)
        images = list(prompt.images)
        for image in sorted(dropped):
            if image - 1 not in dropped:
                held = self._ending(adapter, images[image - 1])
            images[image] = replace(images[image], pixels=held.pixels)  # equal pixels are encoded once
        return replace(prompt, images=tuple(images))

    def _ending(self, adapter: VisionAdapter, frame: Visual) -> Visual:
        """A pair in which something moves is held at its second frame, or the move would be seen again and again."""
        small = thumbnails(adapter, frame)
        return adapter.stills(frame)[-1] if distance(small, small) > (self.threshold or _THRESHOLD) else frame

    def choose(self, row: RequestState, frames: Sequence[Visual]) -> Sequence[int]:
        if self.keep == 1 or self.threshold == 0:
            return range(len(frames))
        adapter = VisionAdapter.of(row.engine.adapter)
        small = [*map(partial(thumbnails, adapter), frames)]
        if self.keep is None:
            kept = novel(small, self.threshold or _THRESHOLD)
        else:
            kept = within_budget(small, portion(self.keep, len(frames)))
        return torch.linspace(0, len(frames) - 1, len(kept)).round().long().tolist() if self.even else kept
