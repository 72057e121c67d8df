"""Preparing the next items of a stream on a second thread, while the caller works on the earlier ones."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREAD_NAME = "mmdecode-look-ahead"


@dataclass
class Prepared(Generic[T, R]):
    item: T
    outcome: Future[R] = field(default_factory=Future)
    seconds: float = 0.0  # that preparing it took
    size: int = 0

    def result(self) -> R:
        """What was made of the item, handed over once. If that failed, the error is raised here."""
        try:
            return self.outcome.result()
        finally:
            del self.outcome  # an error's traceback leads back here, and the cycle would keep its images alive

    def start_time(self) -> float:
        """On the clock of `perf_counter`, had it been prepared just now. Its wait in the queue does not count."""
        return time.perf_counter() - self.seconds


def look_ahead(
    prepare: Callable[[T], R], items: Iterable[T], *, depth: int, room: int, size: Callable[[R], int]
) -> Generator[Prepared[T, R], None, None]:
    """Each item in order, once `prepare` is done with it. Close the generator, which waits for the thread to end.

    `prepare` runs on one item at a time and at most `depth` items ahead. It pauses while the results that wait have
    a `size` of `room` or more. `items` is read on the caller's thread, and with a depth of 0 there is no other.
    """
    preparer = _Preparer(prepare, room, size)
    entries = (Prepared[T, R](item) for item in items)
    if not depth:
        for entry in entries:
            preparer.fill(entry)
            yield entry
        return
    try:
        window = deque(map(preparer.submit, islice(entries, depth)))
        while window:
            entry = window.popleft()
            preparer.collect(entry)
            window.extend(map(preparer.submit, islice(entries, 1)))
            yield entry
    finally:
        preparer.stop()


class _Preparer(Generic[T, R]):
    """Its thread ends whenever there is nothing to do, which a thread pool's would not.

    A thread that has used torch keeps a team of OpenMP threads. While there are more of those than cores, the model's
    team sleeps between operations instead of spinning.
    """

    def __init__(self, prepare: Callable[[T], R], room: int, size: Callable[[R], int]) -> None:
        self._prepare = prepare
        self._room = room
        self._size = size
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # for the three below
        self._queue: deque[Prepared[T, R]] = deque()
        self._held = 0  # the size of the results that wait
        self._is_working = False

    def submit(self, entry: Prepared[T, R]) -> Prepared[T, R]:
        with self._lock:
            self._queue.append(entry)
        self._resume()
        return entry

    def collect(self, entry: Prepared[T, R]) -> None:
        """Wait for the oldest entry, and give its room to the next ones."""
        entry.outcome.exception()
        with self._lock:
            self._held -= entry.size
        self._resume()

    def stop(self) -> None:
        with self._lock:
            self._queue.clear()
        self._join()

    def fill(self, entry: Prepared[T, R]) -> None:
        began = time.perf_counter()
        try:
            result = self._prepare(entry.item)
            self._hold(entry, self._size(result))
        except BaseException as error:  # whatever it is, the caller must not be left waiting
            self._hold(entry, self._room)  # there is no telling how much its traceback holds
            entry.outcome.set_exception(error)
        else:
            entry.seconds = time.perf_counter() - began
            entry.outcome.set_result(result)

    def _hold(self, entry: Prepared[T, R], size: int) -> None:
        entry.size = size
        with self._lock:
            self._held += size

    def _resume(self) -> None:
        with self._lock:
            if self._is_working or not self._has_work():
                return
            self._is_working = True
        self._join()
        self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _join(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def _has_work(self) -> bool:
        return bool(self._queue) and self._held < self._room

    def _work(self) -> None:
        while entry := self._next():
            self.fill(entry)

    def _next(self) -> Prepared[T, R] | None:
        with self._lock:
            self._is_working = self._has_work()
            return self._queue.popleft() if self._is_working else None
