"""Animated GIF, WebP and PNG. Pillow reads all three, and FFmpeg only two."""

from itertools import accumulate
from typing import IO

from PIL import Image, ImageSequence

from mmdecode.errors import VideoError
from mmdecode.utils.images import DAMAGED
from mmdecode.utils.pixels import as_shown
from mmdecode.utils.video.frames import Video
from mmdecode.utils.video.sampling import Sampling, check_duration, check_size, shown_size
from mmdecode.utils.video.work import Work

FORMATS = ("GIF", "WEBP", "PNG")

_SHORTEST_DELAY, _USUAL_DELAY = 10, 100  # ms; as in browsers, a delay of the first or less counts as the second


def read_animation(file: IO[bytes], name: str, sampling: Sampling, work: Work) -> Video:
    try:
        with Image.open(file, formats=FORMATS) as animation:
            return _read(animation, name, sampling, work)
    except VideoError:
        raise
    except Image.DecompressionBombError:
        raise VideoError(f"{name} has frames that are too large. Scale it down.") from None
    except DAMAGED as error:
        raise VideoError(f"{name} is truncated or damaged: {error}") from None


def _read(animation: Image.Image, name: str, sampling: Sampling, work: Work) -> Video:
    check_size(*animation.size, name)
    # A frame is drawn over the one before, so all are decoded: once for their delays, and once to take some.
    work.spend(2 * getattr(animation, "n_frames", 1), animation.size)
    *times, duration = (ms / 1000 for ms in accumulate(map(_delay, ImageSequence.Iterator(animation)), initial=0))
    check_duration(duration, name)
    chosen = sampling.choose(times, duration, name)

    size, frames = shown_size(*animation.size, len(chosen)), []
    for number in chosen:
        animation.seek(number)
        frames.append(as_shown(animation, lambda _: None).resize(size, Image.Resampling.BICUBIC))
    return Video.of(frames, [times[number] for number in chosen], duration)


def _delay(frame: Image.Image) -> float:
    frame.load()  # WebP tells only then
    delay = float(frame.info.get("duration", 0))
    return delay if delay > _SHORTEST_DELAY else _USUAL_DELAY
