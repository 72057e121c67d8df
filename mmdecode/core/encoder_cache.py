"""A bounded store for work that several requests share, above all encoded images."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from PIL.Image import Image
from torch import Tensor

from mmdecode.core.approximation import Approximation
from mmdecode.errors import require

T = TypeVar("T")

_ENTRY_BYTES = 4096  # Python's own overhead, so that tiny entries cannot pile up


def footprint(value: object) -> int:
    """Bytes held by the tensors and images inside `value`."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, Image):
        return 4 * value.width * value.height
    if is_dataclass(value):
        return sum(footprint(getattr(value, item.name)) for item in fields(value))
    if isinstance(value, Mapping):
        return sum(map(footprint, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(footprint, {id(item): item for item in value}.values()))
    return 0


class EncoderCache:
    """Least-recently-used values for one model whose weights do not change meanwhile.

    It holds `limit` bytes in `entries` values at most. Large values cannot push small ones out of half of that room:
    an image's pixels can be a hundred times the size of its encoding, which is dearer to make again.
    """

    # A run looks its next prompts up on a second thread. The lock is the class's, so that a cache can be copied.
    _lock = threading.RLock()

    def __init__(self, limit: int = 2**30, entries: int = 2**16) -> None:
        self.limit, self.entries = limit, entries
        self._pools: tuple[OrderedDict[Hashable, tuple[Any, int]], ...] = (OrderedDict(), OrderedDict())  # small, large
        self._used = [0, 0]
        self._approximation: Approximation | None = None

    def claim(self, approximation: Approximation) -> None:
        """Its keys do not say how an image was encoded, so it serves only one way of doing that."""
        self._approximation = self._approximation or approximation
        require(
            self._approximation == approximation,
            f"This memory holds images of a model that runs otherwise ({self._approximation}). Use a new one.",
        )

    @property
    def used(self) -> int:
        return sum(self._used)

    def get(self, key: Hashable) -> Any:
        with self._lock:
            for pool in self._pools:
                if key in pool:
                    pool.move_to_end(key)
                    return pool[key][0]
        return None

    def put(self, key: Hashable, value: object) -> None:
        with self._lock:
            self._store(key, value)

    def _store(self, key: Hashable, value: object) -> None:
        for kind, pool in enumerate(self._pools):
            self._used[kind] -= pool.pop(key, (None, 0))[1]
        size = footprint(value) + _ENTRY_BYTES
        if size > self.limit:
            return
        kind = int(size > self.limit // 64)
        self._pools[kind][key] = (value, size)
        self._used[kind] += size
        while self.used > self.limit:
            self._evict(int(self._used[0] <= self.limit // 2))
        while sum(map(len, self._pools)) > self.entries:
            self._evict(int(len(self._pools[1]) > len(self._pools[0])))

    def _evict(self, kind: int) -> None:
        self._used[kind] -= self._pools[kind].popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            for pool in self._pools:
                pool.clear()
            self._used = [0, 0]


def recall(memory: EncoderCache | None, key: Callable[[], Hashable], make: Callable[[], T]) -> T:
    """`make()`, or its stored result. The key is a callable because hashing is wasted without a memory."""
    if memory is None:
        return make()
    name = key()
    value: T | None = memory.get(name)
    if value is None:
        value = make()
        memory.put(name, value)
    return value
