"""Video files, through PyAV. Only the stretches from a keyframe to a chosen frame are decoded."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import IO, Any

import av
import numpy as np
from PIL import Image

from mmdecode.errors import VideoError
from mmdecode.utils.progress import progress
from mmdecode.utils.video.frames import Video
from mmdecode.utils.video.packets import Packets
from mmdecode.utils.video.sampling import MAX_FRAME_PIXELS, Sampling, check_duration, check_size, shown_size
from mmdecode.utils.video.truncation import is_truncated
from mmdecode.utils.video.work import Work

# FFmpeg also knows playlists and scripts, which name other files and URLs. It gets an open file, formats that hold
# their own data, and no protocol with which to open anything else.
_CONFINED = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf", "protocol_whitelist": "none"}
_KNOWN = "MP4, MOV, MKV, WebM, AVI, MPEG-TS, MPEG-PS, FLV, Ogg or WMV"
_MATRICES = {1: "ITU709", 7: "SMPTE240M", 9: "ITU709", 10: "ITU709"}  # PyAV lacks BT.2020, which 709 is nearest to
_FULL_RANGE = 2
_SPARSE = 150  # seconds between frames, past which a nearby keyframe serves as well as the very middle
_SLACK = 0.05  # how near, as a share of that time


def read_container(file: IO[bytes], name: str, sampling: Sampling, work: Work, shows_progress: bool) -> Video:
    try:
        # Not `options`, with which PyAV crashes on a format that announces no streams in its header.
        container = av.open(file, "r", container_options=_CONFINED, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        raise VideoError(f"{name} is truncated or damaged, or is not a video in {_KNOWN} format.") from None
    try:
        if is_truncated(file, container.format.name):
            raise VideoError(f"{name} is truncated: it ends before the size that it states.")
        return _read(container, name, sampling, work, shows_progress)
    except av.FFmpegError as error:
        raise VideoError(f"{name} is truncated or damaged: {error.strerror}.") from None
    finally:
        container.close()


def _read(container: Any, name: str, sampling: Sampling, work: Work, shows_progress: bool) -> Video:
    stream = _pictures(container, name)
    packets = Packets(container, stream, name)
    duration = packets.seconds(packets.end)
    check_duration(duration, name)
    targets = [packets.start + math.floor(own / stream.time_base) for own in sampling.targets(duration, name)]
    if (spacing := duration / len(targets)) > _SPARSE:
        targets = packets.at_keyframes(targets, _SLACK * spacing * packets.second)

    def take(may_skip: bool) -> tuple[dict[int, Image.Image], bool]:
        """The chosen frames by their ticks, and whether each target has one from its own stretch."""
        taken: dict[int, Image.Image] = {}
        starts: dict[int, int] = {}
        shown_targets = progress(targets, "Reading frames", shows_progress)
        for frame, tick in _on_show(_decoded(packets, shown_targets, may_skip, starts, work), targets):
            if frame.is_corrupt:
                raise VideoError(f"{name} is damaged at {packets.seconds(tick):.1f} s.")
            check_size(frame.width, frame.height, name)
            taken[tick] = _upright(frame, stream.sample_aspect_ratio, len(targets))
        ticks = [-math.inf, *taken]
        return taken, all(ticks[bisect_right(ticks, target) - 1] >= start for target, start in starts.items())

    taken, is_complete = take(may_skip=True)
    if not is_complete:  # a stream with no whole keyframes rebuilds its picture over many frames, so decode them all
        packets.rewind(skips=False)
        taken, _ = take(may_skip=False)
    if not taken:
        raise VideoError(f"{name} is truncated or damaged: none of its frames can be decoded.")
    times = [*map(packets.seconds, taken)]
    size = next(iter(taken.values())).size
    frames = [own if own.size == size else own.resize(size) for own in taken.values()]  # a recorded call changes size
    return Video.of(frames, times, max(duration, times[-1]))


def _pictures(container: Any, name: str) -> Any:
    """The video stream. The cover of a song is none."""
    streams = [own for own in container.streams.video if not own.disposition & av.stream.Disposition.attached_pic]
    if not streams:
        raise VideoError(f"{name} has {'only sound, and ' if container.streams.audio else ''}no video in it.")
    best = container.streams.best("video")
    stream = best if best in streams else streams[0]
    if stream.codec_context is None:
        raise VideoError(f"{name} is in a codec that PyAV cannot decode. Save it as H.264.")
    if not stream.width or not stream.height:
        raise VideoError(f"{name} is truncated or damaged: it does not say how large its frames are.")
    check_size(stream.width, stream.height, name)
    stream.codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # frames may grow later on
    stream.thread_type = "AUTO"
    return stream


def _decoded(
    packets: Packets, targets: Iterable[int], may_skip: bool, starts: dict[int, int], work: Work
) -> Iterator[Any]:
    """Frames in their order, with the one that is on show at each target among them.

    `starts` gets the tick of the keyframe from which each target was reached.
    """
    decoder, size = packets.stream.codec_context, (packets.stream.width, packets.stream.height)
    done = start = packets.start
    for target in targets:
        if packets.is_far(target):
            yield from _drained(decoder, done)  # seeking would discard the frames that it still holds
            packets.seek(target)
        run_up, restarts = packets.up_to(target, may_skip)
        if restarts:
            yield from _drained(decoder, done)
            start = run_up[0].pts
        work.spend(len(run_up), size)
        for packet in run_up:
            yield from decoder.decode(packet)
        starts[target] = start
        done = target
    yield from _drained(decoder, math.inf)


def _drained(decoder: Any, last: float) -> Iterator[Any]:
    """What the decoder holds back, up to the tick `last`. After that, frames between them may not have been fed."""
    yield from (frame for frame in decoder.decode(None) if frame.pts is None or frame.pts <= last)
    decoder.flush_buffers()


def _on_show(frames: Iterable[Any], targets: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """The last frame that begins at or before each target, with its tick. None comes twice."""
    waiting = list(reversed(targets))
    shown: tuple[Any, int] | None = None
    for frame in frames:
        tick = frame.dts if frame.pts is None else frame.pts
        if tick is None or (shown is not None and tick <= shown[1]):
            continue
        if shown is not None and waiting and waiting[-1] < tick:
            yield shown
            waiting = [target for target in waiting if target >= tick]
        shown = frame, tick
    if shown is not None and waiting:
        yield shown


def _colours(frame: Any) -> dict[str, Any]:
    """PyAV takes all frames for old television's, unless it is given two matrices or two ranges that differ."""
    matrix, is_full = _MATRICES.get(frame.colorspace, "ITU601"), frame.color_range == _FULL_RANGE
    if frame.format.is_rgb or (matrix == "ITU601" and not is_full):
        return {}
    other = "ITU709" if matrix == "ITU601" else "ITU601"
    return {"src_colorspace": matrix, "dst_colorspace": other, "src_color_range": "JPEG" if is_full else "MPEG"}


def _upright(frame: Any, pixel_aspect: Fraction | None, count: int) -> Image.Image:
    """As a player shows it: with square pixels, and turned and mirrored as the file says."""
    width, height = shown_size(frame.width * float(pixel_aspect or 1), frame.height, count)
    resampling = {} if (width, height) == (frame.width, frame.height) else {"interpolation": "BICUBIC"}
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", **resampling, **_colours(frame))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # It takes the point (x, y) to (a x + c y, b x + d y).
        (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(b) > abs(a):
            pixels = pixels.swapaxes(0, 1)
            a, d = c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return Image.fromarray(np.ascontiguousarray(pixels))
