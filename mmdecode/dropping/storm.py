"""The two reductions in time of STORM (Jiang et al., 2025, arXiv 2503.04130), without its trained projector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmdecode.adapters.features import Features
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.method import Dropper
from mmdecode.core.prompt import Visual
from mmdecode.core.state import RequestState, Segment
from mmdecode.dropping.frames import BeforeEncoder


@dataclass(frozen=True)
class FrameStride(BeforeEncoder):
    """A baseline: keep every `stride`-th frame of a video, from the first, before the vision encoder.

    STORM's temporal sampling (Jiang et al., 2025, arXiv 2503.04130). Its trained projector, which spreads each frame
    into the others first, is not included, so the paper's accuracy does not carry over.
    """

    stride: int = 2

    def __post_init__(self) -> None:
        checks.count(self, "stride")

    def choose(self, row: RequestState, frames: Sequence[Visual]) -> Sequence[int]:
        return range(0, len(frames), self.stride)


@dataclass(frozen=True)
class FramePool(BeforeEncoder, Dropper):
    """A baseline: average each visual token over `frames` consecutive frames of a video.

    STORM's temporal pooling (Jiang et al., 2025, arXiv 2503.04130). Its trained projector is not included, and the
    model was not trained on averages, so the paper's accuracy does not carry over. A group keeps its first frame's
    time. `stride` keeps only every so-manyth group, as the paper samples after pooling; the others are not encoded.
    """

    frames: int = 4
    stride: int = 1

    before_decoder = True

    def __post_init__(self) -> None:
        checks.count(self, "frames")
        checks.count(self, "stride")

    def choose(self, row: RequestState, frames: Sequence[Visual]) -> Sequence[int]:
        return [number for number in range(len(frames)) if number // self.frames % self.stride == 0]

    def drop(self, segment: Segment) -> Iterator[int]:
        adapter, prompt = VisionAdapter.of(segment.row.engine.adapter), segment.prompt
        if prompt is None:  # a branch that a guide built from embeddings has no whole frames
            return
        videos = adapter.videos(prompt)
        groups = {
            video[at]: video[at : at + self.frames] for video in videos for at in range(0, len(video), self.frames)
        }
        folded = {image for group in groups.values() for image in group[1:]}
        if not folded:
            return
        encoded = [adapter.features(visual, segment.row.engine.memory) for visual in adapter.with_progress(prompt)]
        left = [image for image in range(len(encoded)) if image not in folded]
        pooled = [_mean([encoded[member] for member in groups.get(image, [image])]) for image in left]
        prefix = adapter.merge(adapter.without_frames(prompt, folded), pooled)
        # Its tokens go on naming their images as the request's prompt numbers them.
        images = torch.tensor([*left, -1])[prefix.layout.image]
        segment.prefix = replace(prefix, layout=replace(prefix.layout, image=images))
        yield from ()


def _mean(frames: Sequence[Features]) -> Features:
    """A marker that ends the video stays at the end of its last group."""
    last, count = frames[-1], len(frames[0].embeds)

    def mean(parts: Sequence[Tensor]) -> Tensor:
        average = torch.stack([part[:count] for part in parts]).float().mean(0)
        return torch.cat([average.to(parts[-1]), parts[-1][count:]])

    additions = [frame.additions for frame in frames if frame.additions is not None]
    return replace(last, embeds=mean([own.embeds for own in frames]), additions=mean(additions) if additions else None)
