"""Opening what a user shows a model: images, and videos as far as the model takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmdecode.adapters.video import Medium
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Method
from mmdecode.defaults import DEFAULT_VIDEO_MODEL
from mmdecode.errors import UnsupportedError, require
from mmdecode.utils.images import open_image
from mmdecode.utils.video import Sampling, Video, VideoFile, find_video
from mmdecode.utils.video.sampling import frame_budget

_NO_VIDEO = (
    f"This model takes no video. Use one that does, such as {DEFAULT_VIDEO_MODEL}; or show it some frames as images, "
    "from mm.read_video(file).frames."
)


@dataclass(frozen=True)
class MediaReader:
    sampling: Sampling | None = None  # `None` for a model that takes no video
    shows_progress: bool = True

    @classmethod
    def of(
        cls,
        adapter: VisionAdapter,
        frames: int | None = None,
        fps: float | None = None,
        methods: Sequence[Method] = (),
    ) -> MediaReader:
        asked = Sampling(frames, fps)
        if not adapter.takes_video:
            if asked.is_chosen:
                raise UnsupportedError(f"frames and fps are for video. {_NO_VIDEO}")
            return cls()
        reader = cls(replace(asked, budget=frame_budget(adapter.device.type)), adapter.shows_progress)
        # Frames that cannot fit the context are refused before they are decoded.
        if adapter.context and adapter.frame_tokens and not any(method.drops_frames for method in methods):
            return reader.at_most(max(1, adapter.context // adapter.frame_tokens))
        return reader

    def at_most(self, frames: int) -> MediaReader:
        """One that refuses to show more of a video."""
        sampling = self.sampling and replace(self.sampling, most=min(self.sampling.most, frames))
        return replace(self, sampling=sampling)

    def is_video(self, given: Any) -> bool:
        return self._video(given) is not None

    def open(self, given: Any, as_video: bool = False) -> Medium:
        """An image, or a video's chosen frames. With `as_video`, it is not looked at to see which it is."""
        if as_video:
            require(not isinstance(given, list | tuple), "Frames need times. Give mm.Video(frames, times).")
            video: Video | VideoFile | None = given if isinstance(given, Video) else VideoFile.of(given)
        else:
            require(getattr(given, "ndim", 0) != 4, "An array of frames needs times. Give mm.Video(frames, times).")
            video = self._video(given)
        if video is None:
            return open_image(given.source if isinstance(given, VideoFile) else given)
        if isinstance(video, VideoFile):
            video.check()
        if self.sampling is None:
            raise UnsupportedError(_NO_VIDEO)
        if isinstance(video, Video):
            return video.sample(self.sampling)
        return video.sample(self.sampling, self.shows_progress)

    def _video(self, given: Any) -> Video | VideoFile | None:
        """To a model that takes no video, an animation is the image that it begins with."""
        video = find_video(given)
        return None if self.sampling is None and isinstance(video, VideoFile) and video.is_picture else video
