"""Which of a video's frames are shown, and at what size."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from mmdecode.defaults import ACCELERATOR_FRAME_BUDGET, FRAME_BUDGETS, MAX_FRAMES
from mmdecode.errors import VideoError, require

MAX_SECONDS = 24 * 3600
MAX_FRAME_PIXELS = 8192 * 4320

_CHOICES = ("frames", "fps")
_FEWEST = 4  # by default, so that a short clip still shows a change
_LONGEST_SIDE = 1920
_TOTAL_PIXELS = 400_000_000  # of a video's chosen frames
_INSTANT = 1e-6  # seconds; a time that falls on a frame's start must not round to the frame before


@dataclass(frozen=True)
class Sampling:
    """Evenly spaced frames: `frames` of them, `fps` a second, or else one a second up to `budget`."""

    frames: int | None = None
    fps: float | None = None
    budget: int = FRAME_BUDGETS["cpu"]
    most: int = MAX_FRAMES  # more are refused

    def __post_init__(self) -> None:
        frames, fps = self.frames, self.fps
        require(frames is None or fps is None, "frames and fps each choose the sampling. Give one of them.")
        is_count = isinstance(frames, Integral) and not isinstance(frames, bool) and 1 <= frames <= MAX_FRAMES
        require(frames is None or is_count, f"frames must be a whole number from 1 to {MAX_FRAMES}, not {frames!r}.")
        is_rate = isinstance(fps, Real) and not isinstance(fps, bool) and 0 < fps <= 1000
        require(fps is None or is_rate, f"fps must be a number above 0 and at most 1000, not {fps!r}.")

    @property
    def is_chosen(self) -> bool:
        return self.frames is not None or self.fps is not None

    def targets(self, duration: float, name: str) -> list[float]:
        """The middle of each of as many equal parts of the video as there are to be frames."""
        if self.frames is not None:
            count = int(self.frames)
        elif self.fps is not None:
            count = max(1, round(duration * self.fps))
        else:
            count = min(max(_FEWEST, round(duration)), self.budget, self.most)
        self.check_count(count, name)
        return [(part + 0.5) * duration / count + _INSTANT for part in range(count)]

    def choose(self, times: Sequence[float], duration: float, name: str) -> list[int]:
        """Which of the frames that begin at `times` are on show at the targets. None comes twice."""
        return sorted({max(0, bisect_right(times, target) - 1) for target in self.targets(duration, name)})

    def check_count(self, count: int, name: str) -> None:
        if count > self.most:
            raise VideoError(
                f"{name} would be shown as {count:,} frames, and the limit here is {self.most:,}. "
                "Ask for fewer, with frames or fps."
            )


def overlaid(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` over `options`. `frames` and `fps` are one choice, so a new one takes the place of either."""
    is_chosen = any(changes.get(name) is not None for name in _CHOICES)
    return {**{name: value for name, value in options.items() if not (is_chosen and name in _CHOICES)}, **changes}


def frame_budget(device: str) -> int:
    """`device` is a name such as "cuda:0"."""
    return FRAME_BUDGETS.get(device.partition(":")[0], ACCELERATOR_FRAME_BUDGET)


def check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise VideoError(
            f"{name} has frames of {width}x{height}, past the limit of {MAX_FRAME_PIXELS:,} pixels. Scale it down."
        )


def check_duration(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise VideoError(f"{name} is {seconds / 3600:,.1f} hours long, past the limit of 24. Cut it shorter.")


def shown_size(width: float, height: float, count: int) -> tuple[int, int]:
    """The size at which `count` such frames are held. No video model looks at them more closely."""
    scale = min(1, _LONGEST_SIDE / max(width, height), math.sqrt(_TOTAL_PIXELS / (count * width * height)))
    return max(1, round(width * scale)), max(1, round(height * scale))
