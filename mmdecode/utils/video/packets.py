"""Moving through a video stream without decoding it. Times are in ticks of the stream's clock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import Any

import av

from mmdecode.errors import VideoError

_NEAR = 20  # seconds; up to here, reading on is about as quick as seeking
_REORDERED = 32  # packets among which the first frame to be shown is found


class Packets:
    """A file's stated length and rate can be missing or wrong, so `start` and `end` are read from its packets.

    Only the two ends are looked at, and an hour costs no more than a minute.
    """

    def __init__(self, container: Any, stream: Any, name: str) -> None:
        self.container, self.stream, self.name = container, stream, name
        self.second = round(1 / stream.time_base) or 1
        self._is_worth_seeking = True
        self._ahead = self._read()
        # A capture of a broadcast begins anywhere, and nothing before a keyframe can be decoded.
        opening = list(islice(dropwhile(lambda packet: not packet.is_keyframe, self._ahead), _REORDERED))
        if not opening:
            raise VideoError(f"{name} is truncated or damaged: it has no frames.")
        # A clip that was cut without encoding it anew begins with frames that are decoded, and never shown.
        shown = [packet.pts for packet in opening if not packet.is_discard]
        self.start: int = min(shown, default=stream.start_time or 0)
        self._first = self._position = _decoded_at(opening[0])
        self.end = self._find_end()
        self.rewind()

    def seconds(self, tick: int) -> float:
        return max(0.0, float((tick - self.start) * self.stream.time_base))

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
        self.rewind(skips=False)

    def at_keyframes(self, targets: Sequence[int], slack: float) -> list[int]:
        """Each target, or the keyframe before it if that is within `slack`. A keyframe costs one frame to decode."""
        moved = []
        for target in targets:
            self.seek(target)
            keyframe = next(self._ahead, None)
            is_near = keyframe is not None and max(self.start, target - slack) <= keyframe.pts <= target
            moved.append(keyframe.pts if keyframe is not None and is_near else target)
        self.rewind()
        return moved

    def rewind(self, skips: bool = True) -> None:
        """Go to the first keyframe. Without `skips`, no target counts as far from now on."""
        if not any(map(self._jump, (self._first - self.second, self._first, self.start))):
            raise VideoError(f"{self.name} is truncated or damaged: its start cannot be found again.")
        self._ahead = dropwhile(lambda packet: not packet.is_keyframe, self._ahead)
        self._position, self._is_worth_seeking = self._first, skips

    def up_to(self, target: int, may_skip: bool) -> tuple[list[Any], bool]:
        """The packets to decode for the frame on show at `target`, and whether they start afresh from a keyframe."""
        run_up: list[Any] = []
        restarts = False
        for packet in self._ahead:
            if may_skip and packet.is_keyframe and packet.pts <= target:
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

    def _find_end(self) -> int:
        stated = self._stated_end()
        if stated is not None and stated - self.start > _NEAR * self.second:
            self.seek(stated - 2 * self.second)
        else:
            self.rewind()
        first = last = None
        count = 0
        for packet in (packet for packet in self._ahead if not packet.is_discard):
            first = packet if first is None else first
            last = packet if last is None or packet.pts > last.pts else last
            count += 1
        if first is None or last is None:
            return stated or self.start + self.second
        mean_step = round((last.pts - first.pts) / max(1, count - 1))
        return int(last.pts + (last.duration or mean_step or self.second))

    def _stated_end(self) -> int | None:
        """Only a place to start looking from."""
        if self.stream.duration:
            return int(self.stream.duration + self.start)
        return int(self.container.duration / av.time_base / self.stream.time_base) if self.container.duration else None


def _is_dated(packet: Any) -> bool:
    """Some formats say only when a packet is decoded."""
    if packet.pts is None:
        packet.pts = packet.dts
    return packet.pts is not None


def _decoded_at(packet: Any) -> int:
    return int(packet.pts if packet.dts is None else packet.dts)
