"""Cache stores that outlast their sequences and their engine, since a recorded step reads fixed addresses."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmdecode.errors import is_out_of_memory
from mmdecode.utils.memory import free_memory

MOST_IDLE = 16  # stores per model


@dataclass(eq=False)
class _Loan:
    store: Tensor
    stream: Hashable  # work that its last holder has queued is in order only on that stream
    holder: weakref.ref[object] | None  # weak, so that an abandoned engine's stores come back

    @property
    def is_idle(self) -> bool:
        return self.holder is None or self.holder() is None


class LastingStores:
    """One model's stores. Each is lent to one holder at a time, so threads may share them.

    The idle ones take at most half of the memory that would be free without them, and leave by least recent use.
    """

    def __init__(self) -> None:
        self._loans: list[_Loan] = []  # in the order of their last use
        self._lock = threading.Lock()

    @classmethod
    def of(cls, model: nn.Module) -> LastingStores:
        return _known.setdefault(model, cls())

    @property
    def idle(self) -> list[Tensor]:
        return [loan.store for loan in self._idle()]

    def borrow(self, holder: object, like: Tensor, shape: Sequence[int]) -> Tensor:
        """Zeros, at an address that has been used before if there is one of this shape."""
        stream = torch.cuda.current_stream(like.device) if like.is_cuda else None
        with self._lock:
            self._keep_idle([own for own in self._idle() if _are_alike(own.store, like)])  # the model may have moved
            suitable = (own for own in self._idle() if own.store.shape == tuple(shape) and own.stream == stream)
            # The latest, so that a thread tends to get the store whose graphs it has just used.
            loan = next(reversed([*suitable]), None)
            if loan is None:
                loan = _Loan(self._allocate(like, shape), stream, None)
                self._loans.append(loan)
            loan.holder = weakref.ref(holder)
        return loan.store.zero_()

    def give_back(self, store: Tensor) -> None:
        """One that was not borrowed here is ignored."""
        with self._lock:
            if loan := next((own for own in self._loans if own.store is store), None):
                self._loans.remove(loan)
                self._loans.append(loan)
                loan.holder = None
                self._keep_to_budget(store.device)

    def release(self) -> None:
        """Free the idle ones."""
        with self._lock:
            self._keep_idle([])

    def _idle(self) -> list[_Loan]:
        return [loan for loan in self._loans if loan.is_idle]

    def _keep_idle(self, kept: Sequence[_Loan]) -> None:
        self._loans = [loan for loan in self._loans if loan in kept or not loan.is_idle]

    def _keep_to_budget(self, device: torch.device) -> None:
        idle = self._idle()
        budget = (free_memory(device) + _nbytes(idle)) / 2
        idle = [loan for loan in idle if loan.store.nbytes <= budget]
        while len(idle) > MOST_IDLE or _nbytes(idle) > budget:
            del idle[0]
        self._keep_idle(idle)

    def _allocate(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        # A tensor made in inference mode could not be written to by a later call that is not in it.
        with torch.inference_mode(False):
            try:
                return like.new_empty(shape)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._keep_idle([])
            return like.new_empty(shape)


def _are_alike(store: Tensor, like: Tensor) -> bool:
    return (store.device, store.dtype) == (like.device, like.dtype)


def _nbytes(loans: Sequence[_Loan]) -> int:
    return sum(loan.store.nbytes for loan in loans)


_known: WeakKeyDictionary[nn.Module, LastingStores] = WeakKeyDictionary()


def release_stores() -> None:
    """Free every model's idle stores."""
    for reference in _known.keyrefs():
        if (model := reference()) is not None:
            _known[model].release()
