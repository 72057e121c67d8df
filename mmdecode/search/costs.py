"""What a step costs on this model and device, by its number of tokens, measured on the steps that really run."""

from __future__ import annotations

import math
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Sequence
from statistics import median_low
from weakref import WeakKeyDictionary

from torch import nn

_SIZES = sorted({base << shift for base in (2, 3) for shift in range(13)} | {1})  # tokens in a pass
_MOST_ROWS = 4096  # larger batches share these costs
_TRUSTED = 2  # timings before a size counts as measured: the first may include compilation
_RECENT = 30  # steps for which single timings are kept
_LIFETIME = 400  # steps after which a timing is forgotten, since load and context length drift
_DOUBT = 0.004  # the share of all time that may go into trying one size again, in case its timing was unlucky
_HOPE = 0.7  # the share of the slope so far at which the curve may go on

_known: WeakKeyDictionary[nn.Module, dict[Hashable, Costs]] = WeakKeyDictionary()


class Costs:
    """Seconds per step, by drafted tokens in it. Shared by all requests to one model."""

    def __init__(self, rows: int = 1) -> None:
        # One more token means nothing to a large batch, and trying it would show nothing but the cost of drafting.
        self._sizes = [0, *(size - rows for size in _SIZES if size > rows)]
        self._timings: dict[int, deque[float]] = {}
        self._typical: dict[int, float] = {}  # of the sizes that count as measured
        self._updated: dict[int, int] = {}
        self._steps = 0
        self._lock = threading.Lock()

    @classmethod
    def of(cls, model: nn.Module, setting: Hashable, rows: int) -> Costs:
        """Batches share theirs with all others up to the next power of two."""
        most = min(1 << (rows - 1).bit_length(), _MOST_ROWS)
        known = _known.setdefault(model, {})
        return known.get((setting, most)) or known.setdefault((setting, most), cls(most))

    def record(self, drafted: int, seconds: float) -> None:
        size = self._sizes[bisect_left(self._sizes, drafted, hi=len(self._sizes) - 1)]
        with self._lock:
            self._steps += 1
            if 2 * drafted < size:  # a few guesses in a large batch say nothing of its first size
                return
            if size in self._typical and self._steps - self._updated[size] > _RECENT:
                self._timings[size] = deque([self._typical[size]], maxlen=5)
            (timings := self._timings.setdefault(size, deque(maxlen=5))).append(seconds)
            if len(timings) >= _TRUSTED:
                self._typical[size] = median_low(timings)
            self._updated[size] = self._steps
            for stale in [size for size, step in self._updated.items() if self._steps - step > _LIFETIME]:
                del self._timings[stale], self._updated[stale]
                self._typical.pop(stale, None)

    def skip(self) -> None:
        """A step that was not timed still ages the timings."""
        with self._lock:
            self._steps += 1

    @property
    def plain(self) -> float:
        """Seconds for a step without a draft; 0 while nothing is measured.

        It is seldom timed while drafting goes on, so a quicker step since then shows that its timing was unlucky.
        """
        with self._lock:
            since = self._updated[0] if 0 in self._typical else 0
            return min((own for size, own in self._typical.items() if self._updated[size] >= since), default=0.0)

    def break_even(self, rows: int) -> float:
        """The least that a drafted token can cost at any size, in plain tokens."""
        plain, larger = self.plain, self.estimates(self._sizes[-1])[1:]
        cheapest = min(((seconds - plain) / drafted for drafted, seconds in larger), default=0.0)
        return cheapest * rows / plain if cheapest > 0 else 0.0

    def estimates(self, most: int) -> list[tuple[int, float]]:
        """(drafted tokens, seconds) for the sizes worth considering, up to `most`.

        A size that has not been measured is priced hopefully, from the sizes below it, so it gets tried if it could
        pay; the ones after it must wait their turn. A measured size moves towards that price while it goes unused, so
        one that nearly pays is tried again soon, and a hopeless one hardly ever.
        """
        measured = self._measured()
        options: list[tuple[int, float]] = []
        for drafted in self._sizes:
            seconds = _hopeful(options, drafted)
            if drafted in measured:
                typical, least = measured[drafted]
                seconds = min(typical, max(least, seconds))
            if drafted > most:  # a part of the way from the size below
                fewer, cheaper = options[-1]
                seconds = cheaper + (seconds - cheaper) * (most - fewer) / (drafted - fewer)
            options.append((min(drafted, most), seconds))
            if drafted >= most or drafted > max(measured, default=-1):
                break
        return options

    def _measured(self) -> dict[int, tuple[float, float]]:
        """By size, its seconds, and the least that they may be by now."""
        with self._lock:
            timed = {size: (self._typical[size], self._steps - self._updated[size]) for size in self._typical}
        rebate = _DOUBT * min((seconds for seconds, _ in timed.values()), default=0.0)
        # A large size is dear to try, so it gets the benefit of the doubt only once the one below it is in use.
        in_use = max((size for size, (_, age) in timed.items() if age <= _RECENT), default=0)
        doubted = next((size for size in self._sizes if size > in_use), in_use)

        measured, typical = {}, math.inf
        for size, (seconds, age) in sorted(timed.items(), reverse=True):
            # More tokens are never cheaper, so a larger size's timing corrects an unlucky one.
            typical = min(typical, seconds)
            least = max(seconds - rebate * age, seconds / 2) if size <= doubted else seconds
            measured[size] = typical, least
        return measured


def _hopeful(below: Sequence[tuple[int, float]], drafted: int) -> float:
    """Seconds for a size, if the curve of the sizes `below` it were to flatten somewhat."""
    if len(below) < 2:
        return below[0][1] if below else 1e-9
    last, seconds = below[-1]
    slope = max((seconds - cheaper) / (last - fewer) for fewer, cheaper in (below[0], below[-2]))
    return seconds + _HOPE * max(0.0, slope) * (drafted - last)
