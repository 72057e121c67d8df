"""What a step costs on this model and device, by its number of tokens, measured on the steps that really run."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Hashable
from itertools import accumulate
from statistics import median_low
from weakref import WeakKeyDictionary

from torch import nn

_SIZES = sorted({base << shift for base in (2, 3) for shift in range(13)} | {1})
_TRUSTED = 2  # timings before a size counts as measured: the first may include compilation
_RECENT = 30  # steps for which single timings are kept
_LIFETIME = 400  # steps after which a timing is forgotten, since load and context length drift
_DOUBT = 0.004  # the share of all time that may go into trying one size again, in case its timing was unlucky

_known: WeakKeyDictionary[nn.Module, dict[Hashable, Costs]] = WeakKeyDictionary()


class Costs:
    """Seconds per step, by drafted tokens in it. Shared by all requests to one model."""

    def __init__(self) -> None:
        self._timings: dict[int, deque[float]] = {}
        self._typical: dict[int, float] = {}  # of the sizes that count as measured
        self._updated: dict[int, int] = {}
        self._steps = 0
        self._lock = threading.Lock()

    @classmethod
    def of(cls, model: nn.Module, setting: Hashable) -> Costs:
        return _known.setdefault(model, {}).setdefault(setting, cls())

    def record(self, drafted: int, seconds: float) -> None:
        size = _SIZES[bisect_right(_SIZES, drafted, hi=len(_SIZES) - 1)] - 1
        with self._lock:
            self._steps += 1
            if size in self._typical and self._steps - self._updated[size] > _RECENT:
                self._timings[size] = deque([self._typical[size]], maxlen=5)
            (timings := self._timings.setdefault(size, deque(maxlen=5))).append(seconds)
            if len(timings) >= _TRUSTED:
                self._typical[size] = median_low(timings)
            self._updated[size] = self._steps
            for stale in [size for size, step in self._updated.items() if self._steps - step > _LIFETIME]:
                del self._timings[stale], self._updated[stale]
                self._typical.pop(stale, None)

    @property
    def plain(self) -> float:
        """Seconds for a step without a draft; 0 while nothing is measured."""
        with self._lock:
            return self._typical.get(0) or min(self._typical.values(), default=0.0)

    def estimates(self, most: int) -> list[tuple[int, float]]:
        """(drafted tokens, seconds) for the sizes worth considering, up to `most`.

        A size that has not been measured is priced hopefully, at half the slope of the sizes below it, so it gets
        tried if it could pay; the ones after it must wait their turn. A measured size looks cheaper the longer it
        goes unused, so one that nearly pays is tried again soon, and a hopeless one hardly ever.
        """
        with self._lock:
            sizes = sorted(self._typical, reverse=True)
            rebate = _DOUBT * min(self._typical.values(), default=0.0)
            aged = ((self._typical[size], self._steps - self._updated[size]) for size in sizes)
            hoped = (max(seconds - rebate * age, seconds / 2) for seconds, age in aged)
            # More tokens are never cheaper, so a larger size's timing corrects an unlucky one.
            measured = dict(zip(sizes, accumulate(hoped, min), strict=True))
        options: list[tuple[int, float]] = []
        for size in _SIZES:
            drafted = size - 1
            if drafted in measured:
                seconds = measured[drafted]
            elif len(options) > 1:
                (fewer, cheaper), (below, seconds) = options[-2:]
                seconds += max(0.0, seconds - cheaper) / (below - fewer) * (drafted - below) / 2
            else:
                seconds = options[-1][1] if options else 1e-9
            options.append((min(drafted, most), seconds))
            if drafted >= most or not sizes or drafted > sizes[0]:
                break
        return options
