"""What the methods for video share."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Method
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.state import RequestState, Segment
from mmdecode.dropping.tokens import by_image, survivors
from mmdecode.errors import warn


class ForVideo(Method):
    """It leaves images alone, so that one run or one server can take both."""

    for_video = True

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        VisionAdapter.of(adapter).check_frames(self.name)

    def prepare(self, row: RequestState) -> Prompt:
        if not VisionAdapter.of(row.engine.adapter).videos(row.prompt):
            warn(f"{self.name} is for video, and changes nothing in a prompt that has none.")
        return row.prompt


class BeforeEncoder(ForVideo):
    """Leaves out whole frames, which saves the encoder as much as the decoder. It combines with any one dropper."""

    prepares_first = True  # so that no side request encodes the frames that go
    drops_frames = True

    @abstractmethod
    def choose(self, row: RequestState, frames: Sequence[Visual]) -> Sequence[int]:
        """Which of a video's frames stay. The first must."""

    def prepare(self, row: RequestState) -> Prompt:
        adapter, prompt = VisionAdapter.of(row.engine.adapter), super().prepare(row)
        dropped: set[int] = set()
        for video in adapter.videos(prompt):
            kept = self.choose(row, prompt.images[video.start : video.stop])
            dropped |= set(video) - {video[number] for number in kept}
            row.stats.count("frames_dropped", len(video) - len(kept))
        return self.without(adapter, prompt, dropped)

    def without(self, adapter: VisionAdapter, prompt: Prompt, dropped: Collection[int]) -> Prompt:
        return adapter.without_frames(prompt, dropped)


def frame_tokens(segment: Segment, videos: Sequence[range]) -> Iterator[Tensor]:
    """[frames, tokens] for each video. One is passed over if a guide has already cut its frames down."""
    tokens, prompt = by_image(segment.layout), segment.prompt or segment.row.prompt
    for video in videos:
        whole = prompt.images[video.start].tokens - (len(video) == 1)  # a video's last frame may hold a marker
        sizes = {len(tokens.get(image, ())) for image in video}
        if len(sizes) == 1 and min(sizes) >= max(1, whole):
            yield torch.stack([tokens[image] for image in video])


def keep_only(segment: Segment, videos: Sequence[Tensor], chosen: Sequence[Tensor], renumber: bool) -> None:
    """Of these videos' tokens, keep the `chosen`. Images keep all of theirs."""
    visual = segment.layout.visual
    others = visual[~torch.isin(visual, torch.cat([visual[:0], *(own.flatten() for own in videos)]))]
    segment.keep(survivors(segment.layout, [others, *chosen]), renumber)


def branch_videos(segment: Segment) -> list[range]:
    """Those of the segment's own prompt, which a guide may have given fewer frames or none."""
    return VisionAdapter.of(segment.row.engine.adapter).videos(segment.prompt or segment.row.prompt)
