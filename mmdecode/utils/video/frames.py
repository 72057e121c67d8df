"""A video as frames with times."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from numbers import Real
from typing import Any

from PIL.Image import Image

from mmdecode.defaults import MAX_FRAMES
from mmdecode.errors import require
from mmdecode.utils.images import ImageLike, open_image
from mmdecode.utils.video.sampling import Sampling, check_duration

_NAME = "The video"


class Video:
    """Frames of one size, in order, with the second at which each begins.

    Give their `times`, or the `fps` at which they follow each other. A frame is anything that `ask` takes as an
    image, so an array [frames, height, width, 3] works too. Without a `duration`, the last frame lasts as long as
    the others do on average.
    """

    frames: tuple[Image, ...]
    times: tuple[float, ...]
    duration: float

    def __init__(
        self,
        frames: Iterable[ImageLike],
        times: Iterable[float] | None = None,
        *,
        fps: float | None = None,
        duration: float | None = None,
    ) -> None:
        is_sequence = isinstance(frames, Iterable) and not isinstance(frames, str | bytes)
        require(
            is_sequence and getattr(frames, "ndim", 4) == 4, "A Video is made of frames. mm.read_video takes a file."
        )
        require((times is None) != (fps is None), "Give the frames' times in seconds, or their fps: one of the two.")
        given = list(islice(frames, MAX_FRAMES + 1))
        require(0 < len(given) <= MAX_FRAMES, f"A Video has from 1 to {MAX_FRAMES} frames.")

        if times is None:
            require(_is_finite(fps) and float(fps or 0) > 0, f"fps must be a number above 0, not {fps!r}.")
            step = 1 / float(fps or 1)
            self.times = tuple(number * step for number in range(len(given)))
        else:
            self.times = _checked_times(times, len(given))
            step = (self.times[-1] - self.times[0]) / max(1, len(given) - 1) or 1.0
        duration = self.times[-1] + step if duration is None else duration
        require(
            _is_finite(duration) and duration > 0 and duration >= self.times[-1],
            f"A video's duration is in seconds and reaches its last frame, unlike {duration!r}.",
        )
        self.duration = float(duration)
        check_duration(self.duration, _NAME)

        self.frames = tuple(map(open_image, given))
        sizes = sorted({frame.size for frame in self.frames})
        require(len(sizes) == 1, f"A video's frames must have one size, and these have {sizes[0]} and {sizes[-1]}.")

    @classmethod
    def of(cls, frames: Sequence[Image], times: Sequence[float], duration: float) -> Video:
        """From parts that are known to be right. Nothing is copied."""
        video = cls.__new__(cls)
        video.frames, video.times, video.duration = tuple(frames), tuple(times), duration
        return video

    def __repr__(self) -> str:
        return "Video({} frames of {}x{}, {:.1f} s)".format(len(self.frames), *self.size, self.duration)

    @property
    def size(self) -> tuple[int, int]:
        return self.frames[0].size

    def digest(self) -> bytes:
        """A hash of all that a model is shown of it."""
        hasher = hashlib.sha256(repr((self.size, self.times, self.duration)).encode())
        for frame in self.frames:
            hasher.update(frame.tobytes())
        return hasher.digest()

    def select(self, numbers: Sequence[int]) -> Video:
        """With only these frames, and as long as before."""
        return Video.of([self.frames[at] for at in numbers], [self.times[at] for at in numbers], self.duration)

    def map(self, change: Callable[[Image], Image]) -> Video:
        """With the same change to each frame."""
        return Video.of([change(frame) for frame in self.frames], self.times, self.duration)

    def sample(self, sampling: Sampling) -> Video:
        """Someone has chosen these frames, so all are shown unless fewer are asked for."""
        start = self._start
        duration = self.duration - start
        wanted = math.inf
        if sampling.is_chosen:
            wanted = sampling.frames or round(duration * (sampling.fps or 0))
        if wanted < len(self.frames):
            return self.select(sampling.choose([time - start for time in self.times], duration, _NAME))
        sampling.check_count(len(self.frames), _NAME)
        return self

    @property
    def _start(self) -> float:
        """Where sampling begins: at 0, or at the first frame of an excerpt that has kept its film's clock."""
        first = self.times[0]
        mean_step = (self.duration - first) / len(self.times)
        return first if first > mean_step else 0.0


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _checked_times(given: Iterable[float], count: int) -> tuple[float, ...]:
    require(isinstance(given, Iterable), "A video's times are a list of seconds, one for each frame.")
    times = list(islice(given, count + 1))
    require(len(times) == count, f"The video has {count} frames, and needs one time for each.")
    is_rising = all(map(_is_finite, times)) and times[0] >= 0 and all(one < two for one, two in pairwise(times))
    require(is_rising, "A video's times are seconds from 0 on, in rising order.")
    return tuple(map(float, times))
