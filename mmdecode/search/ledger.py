"""How some drafters have fared: how far to trust them, how much to ask of them, and when to let them rest."""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from mmdecode.search.costs import Costs

MAX_NODES = 64  # per tree, when the size is chosen automatically
_FIRST_LIMIT, _LEAST_LIMIT = 15, 7  # guesses to ask for
_DECAY = 0.95  # per step, of what is known about how far the drafters' probabilities can be trusted
_PRIOR = 3.0  # tokens' worth of evidence that they can
_FADE = 0.005  # per step without a draft, of that distrust

# Time is counted in plain steps.
_SAVINGS = 16  # that drafting may lose again, since its gains come in bursts
_PATIENCE = 4  # that may be lost to bad luck, while the drafts still promise a gain
_STAKE = 0.01  # the share of all time that may go into trying drafters that keep losing
_FIRST_REST = 8  # times what was lost
_LONGEST_REST = 2048
_WAKING = 8  # steps at the end of a rest, which are timed for the next draft to be judged against

_known: WeakKeyDictionary[Costs, dict[Hashable, Ledger]] = WeakKeyDictionary()


class Ledger:
    def __init__(self) -> None:
        self._limit = _FIRST_LIMIT
        self._expected = self._accepted = _PRIOR  # running sums of tokens
        self._profit = 0.0  # the time that drafting has saved
        self._rest = 0  # steps still to go without drafting
        self._pause = 0  # how long the last rest was
        self._entry: float | None = None  # what the first draft after it lost; `None` until that is made

    @classmethod
    def of(cls, costs: Costs, reputation: Hashable) -> Ledger:
        """The one that outlasts a call, so that each new call need not find out again that drafting loses."""
        return _known.setdefault(costs, {}).setdefault(reputation, cls())

    @property
    def limit(self) -> int:
        """How many guesses to ask for; 0 during a rest."""
        return 0 if self._rest else self._limit

    @property
    def is_asleep(self) -> bool:
        return self._rest > _WAKING

    @property
    def trust(self) -> float:
        """Corrects the drafters' probabilities."""
        return self._accepted / self._expected

    def note_size(self, used: int) -> None:
        """Ask for twice what the largest tree used, and come down from more only slowly."""
        self._limit = min(MAX_NODES - 1, max(_LEAST_LIMIT, 2 * used + 1, self._limit * 3 // 4))

    def note_accuracy(self, expected: float | None, accepted: int) -> None:
        """`expected` is `None` for a step without a draft."""
        if expected is None:  # distrust fades, or it would keep the drafters from ever proving themselves
            self._accepted += _FADE * (self._expected - self._accepted)
        else:
            self._expected = _DECAY * self._expected + expected + (1 - _DECAY) * _PRIOR
            self._accepted = _DECAY * self._accepted + accepted + (1 - _DECAY) * _PRIOR

    def note_sleep(self) -> None:
        """For a step that was neither sized nor timed."""
        self._count_down()
        self.note_accuracy(None, 0)

    def note_saving(self, saved: float, promised: float) -> None:
        """Once drafting has lost a whole step's time, rest. `promised` is what a step like this saves on average."""
        if self._rest:
            self._count_down()
        elif self._entry is None:
            # The drafters first had to catch up with the text, which says nothing of whether they pay.
            self._entry = max(0.0, -saved)
        else:
            self._profit = min(self._profit + saved, _SAVINGS)
            if self._profit > 1:
                self._pause = 0
            elif self._profit < (-_PATIENCE if promised > 0 else -1):
                self._begin_rest(self._entry, lost=-self._profit)

    def _count_down(self) -> None:
        self._rest = max(0, self._rest - 1)  # another thread may have counted too

    def _begin_rest(self, entry: float, lost: float) -> None:
        """Each rest in a row is longer, until a try costs no more than its share of the time.

        The loss may have been bad luck. The `entry` is sure to come again, so it is paid off at once.
        """
        for_loss = min(4 * self._pause + _FIRST_REST * lost, lost / _STAKE)
        self._pause = int(min(for_loss + entry / _STAKE, _LONGEST_REST))
        self._rest = self._pause
        self._profit = -0.5
        self._entry = None
