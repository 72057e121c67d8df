"""Time and peak memory of contenders that take turns."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median
from typing import Any

import psutil
import torch

from mmdecode.checking.report import Timing
from mmdecode.errors import UnsupportedError

Contender = Callable[[], tuple[float, float]]  # runs once; gives seconds to the first token, and per later one

_ROUNDS = 3


class Stopwatch:
    """A streamer. It is handed tokens on the host, so the device has finished whatever it times."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._times: list[float] = []

    def put(self, tokens: Any) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def seconds(self) -> tuple[float, float]:
        _, first, *later = self._times  # the prompt comes first
        return first - self._began, (self._times[-1] - first) / max(1, len(later))


def peak_memory(work: Callable[[], object], device: torch.device) -> int | None:
    """Allocated on an accelerator, or resident in the whole process on a CPU."""
    if device.type == "cuda":
        devices = range(torch.cuda.device_count())
        used = [number for number in devices if torch.cuda.memory_allocated(number)]
        for number in used:
            torch.cuda.reset_peak_memory_stats(number)
        work()
        return sum(torch.cuda.max_memory_allocated(number) for number in used)
    process, done = psutil.Process(), threading.Event()
    read = torch.mps.current_allocated_memory if device.type == "mps" else lambda: process.memory_info().rss
    readings = [read()]

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(read())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(readings) if device.type in ("cpu", "mps") else None


def race(contenders: Mapping[str, Contender], device: torch.device, rounds: int = _ROUNDS) -> list[Timing]:
    """The run that measures memory is also the warm-up. A contender that the model refuses is left out."""
    peaks = {}
    for name, run in contenders.items():
        with suppress(UnsupportedError):
            peaks[name] = peak_memory(run, device)
    contenders = {name: contenders[name] for name in peaks}
    results = [[run() for run in contenders.values()] for _ in range(rounds)]
    timings = []
    for name, runs in zip(contenders, zip(*results, strict=True), strict=True):
        first, later = zip(*runs, strict=True)
        typical = max(median(later), 1e-9)
        timings.append(Timing(name, median(first), typical, (max(later) - min(later)) / typical, peaks[name]))
    return timings
