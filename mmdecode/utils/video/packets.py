"""Moving through a video stream without decoding it. Times are in ticks of the stream's clock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import av

from mmdecode.errors import VideoError

_NEAR = 20  # seconds; up to here, reading on is about as quick as seeking
_REORDERED = 32  # packets among which the first frame to be shown is found
_SLACK = 0.25  # seconds by which a whole file may fall short of the length that it states


class Packets:
    """A file's stated length and rate can be missing or wrong, so `start` and `end` are read from its packets.

    Only the two ends are looked at, and an hour costs no more than a minute.
    """

    def __init__(self, container: Any, stream: Any, name: str) -> None:
        self.container, self.stream, self.name = container, stream, name
        self.second = round(1 / stream.time_base) or 1
        self._ahead = self._read()
        opening = list(islice(self._ahead, _REORDERED))
        if not opening:
            raise VideoError(f"{name} is truncated or damaged: it has no frames.")
        # A clip that was cut without encoding it anew begins with frames that are decoded, and never shown.
        is_cut = all(packet.is_discard for packet in opening)
        self.start: int = stream.start_time or 0 if is_cut else min(own.pts for own in opening if not own.is_discard)
        self._first = min(map(_decoded_at, opening))
        self._position = self._first
        self._is_worth_seeking = True
        self.end = self._find_end()
        self._rewind()

    def is_far(self, target: int) -> bool:
        return self._is_worth_seeking and target - self._position > _NEAR * self.second

    def seek(self, target: int) -> None:
        """Go to a keyframe at or before `target`. Without an index FFmpeg may land after it, so try earlier too."""
        before, margin = self._position, 0
        while target - margin > self.start:
            if (keyframe := self._keyframe_from(target - margin)) is not None and keyframe.pts <= target:
                self._ahead = chain([keyframe], self._ahead)
                # With keyframes this rare, each seek would lead back to frames that were decoded already.
                self._is_worth_seeking = keyframe.pts > before or before == self._first
                return
            margin = max(2 * self.second, 4 * margin)
        self._rewind()
        self._is_worth_seeking = False

    def up_to(self, target: int) -> tuple[list[Any], bool]:
        """The packets to decode for the frame on show at `target`, and whether they start afresh from a keyframe."""
        run_up: list[Any] = []
        restarts = False
        for packet in self._ahead:
            if packet.is_keyframe and packet.pts <= target:
                run_up, restarts = [], True
            run_up.append(packet)
            self._position = _decoded_at(packet)
            if packet.dts is not None and packet.dts > target:
                break
        return run_up, restarts

    def _read(self) -> Iterator[Any]:
        return (packet for packet in self.container.demux(self.stream) if packet.size and _is_dated(packet))

    def _jump(self, tick: int) -> bool:
        with suppress(av.FFmpegError):
            self.container.seek(tick, stream=self.stream)
            self._ahead = self._read()
            return True
        return False

    def _keyframe_from(self, tick: int) -> Any:
        return next((packet for packet in self._ahead if packet.is_keyframe), None) if self._jump(tick) else None

    def _rewind(self) -> None:
        if not self._jump(self._first - self.second) and not self._jump(self._first) and not self._jump(self.start):
            raise VideoError(f"{self.name} is truncated or damaged: its start cannot be found again.")
        self._position = self._first

    def _find_end(self) -> int:
        stated = self._stated_end()
        tail = None
        if stated is not None and stated - self.start > _NEAR * self.second and self._jump(stated - 2 * self.second):
            tail = self._scan()
        if tail is None:
            self._rewind()
            tail = self._scan()
        if tail is None:
            raise VideoError(f"{self.name} is truncated or damaged: it has no frames.")
        end, furthest, step = tail
        if stated is not None and furthest < stated - max(_SLACK * self.second, 3 * step):
            found, whole = (float((tick - self.start) * self.stream.time_base) for tick in (end, stated))
            raise VideoError(f"{self.name} is truncated: it ends after {found:.1f} of its {whole:.1f} seconds.")
        return end

    def _stated_end(self) -> int | None:
        """Formats differ in whether a length counts a late start, so this is the earlier of the two readings."""
        stream, container = self.stream, self.container
        if container.format.name == "avi" and stream.frames:  # FFmpeg shortens its duration to what is there
            return int(stream.frames)
        if stream.duration:
            return int(stream.duration + self.start)
        if container.duration:
            return int(container.duration / av.time_base / stream.time_base + min(0, self.start))
        return None

    def _scan(self) -> tuple[int, float, float] | None:
        """From here on: where the frames end, where any stream ends, and the mean step between frames."""
        first = last = None
        count, furthest = 0, -float("inf")
        for packet in self.container.demux():
            if not packet.size or not _is_dated(packet):
                continue
            furthest = max(furthest, (packet.pts + (packet.duration or 0)) * packet.time_base / self.stream.time_base)
            if packet.stream is not self.stream or packet.is_discard:
                continue
            if packet.is_corrupt and self.container.format.name != "mpegts":  # a broadcast may be cut anywhere
                raise VideoError(f"{self.name} is truncated: it ends inside a frame.")
            first = packet if first is None else first
            last = packet if last is None or packet.pts > last.pts else last
            count += 1
        if first is None or last is None:
            return None
        step = (last.pts - first.pts) / max(1, count - 1)
        return last.pts + (last.duration or round(step) or self.second), furthest, step


def _is_dated(packet: Any) -> bool:
    """Some formats say only when a packet is decoded."""
    if packet.pts is None:
        packet.pts = packet.dts
    return packet.pts is not None


def _decoded_at(packet: Any) -> int:
    return int(packet.pts if packet.dts is None else packet.dts)
