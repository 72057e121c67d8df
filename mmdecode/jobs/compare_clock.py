"""Sharing encoded images between sets, and timing each set as if it had run alone."""

import json
import time
from collections.abc import Hashable, Sized
from pathlib import Path
from typing import Any

import torch

from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.jobs.output import whole_lines, writing

_VERSION = 1


class Clock(EncoderCache):
    """One set's memory. Encoded images go into `shared` with what they cost, and every set that uses one pays that.

    Cached prompts stay private, since a prefill's time cannot be divided among the prompts in it.
    """

    def __init__(self, shared: EncoderCache, answers: Path) -> None:
        super().__init__(shared.limit)
        self.shared = shared
        self.path = answers.with_name(f"{answers.name}.times")
        self._stale = not answers.exists()  # times of answers that were deleted
        self._missed: tuple[Hashable, float] = (None, 0.0)  # the last encoding asked for, if it is being made
        self._paid: set[Hashable] = set()
        self._borrowed = 0.0

    def get(self, key: Hashable) -> Any:
        own = super().get(key)
        if own is not None or not (isinstance(key, tuple) and key[:1] == ("features",)):
            return own
        found = self.shared.get(key)
        self._missed = (key, _now()) if found is None else (None, 0.0)
        if found is None:
            return None
        features, seconds = found
        self._borrowed += 0.0 if key in self._paid else seconds
        self._paid.add(key)
        return features

    def put(self, key: Hashable, value: object) -> None:
        # An image that was joined from its tiles stays private too, so that no tile is paid for twice.
        if key != self._missed[0]:
            return super().put(key, value)
        self.shared.put(key, (value, _now() - self._missed[1]))
        self._paid.add(key)

    def clear(self) -> None:
        super().clear()
        self.shared.clear()

    def end_turn(self, tasks: Sized, seconds: float) -> None:
        """Log a turn. The next one is about other photos, so nothing private is kept."""
        turn = {"version": _VERSION, "records": len(tasks), "seconds": seconds, "borrowed": self._borrowed}
        if len(tasks):
            with writing(self.path), self.path.open("w" if self._stale else "a") as file:
                file.write(f"\n{json.dumps(turn)}")  # the line break ends a line that was torn
            self._stale = False
        super().clear()
        self._paid, self._borrowed = set(), 0.0

    def seconds_per_record(self) -> float | None:
        turns = [turn for turn in whole_lines(self.path) if turn.get("version") == _VERSION]
        records = sum(turn["records"] for turn in turns)
        return sum(turn["seconds"] + turn["borrowed"] for turn in turns) / records if records else None


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
