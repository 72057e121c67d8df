"""Recording a function's kernels as a CUDA graph, and launching them again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from mmdecode import compat
from mmdecode.errors import UnsupportedError

T = TypeVar("T")
Replay = Callable[[], None]

# torch allows one capture at a time in a process, and older releases no replay during one.
_turn = threading.RLock()


class Recorder(Protocol):
    def turn(self) -> AbstractContextManager[None]:
        """Held while capturing, and from a replay until its result has been copied."""
        ...

    def capture(self, work: Callable[[], T]) -> tuple[Replay, T]:
        """Record `work` without running it. The result's tensors are filled by its replay, and spoilt by any other's.

        A replay does not keep alive the tensors that `work` reads.
        """
        ...


class CudaRecorder:
    """All graphs on one device. They share one memory pool, so they take only as much scratch space as the largest.

    Nothing but captures runs on its stream. cuBLAS therefore puts that stream's workspace into the pool, where it
    stays valid for our graphs when torch lets go of it, as it does whenever `torch.compile` records a graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # torch hands out a few streams per priority in rotation, and other code seldom asks for this priority.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._last_stream = torch.cuda.current_stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._anchor: Replay | None = None  # a pool cannot be used again once its last graph has gone

    @contextmanager
    def turn(self) -> Iterator[None]:
        with _turn:
            stream = torch.cuda.current_stream(self.device)
            if stream != self._last_stream:  # graphs that share a pool must not overlap
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    def capture(self, work: Callable[[], T]) -> tuple[Replay, T]:
        # Not `torch.cuda.graph`, which waits for the whole device, empties the allocator's cache, and stays on its
        # stream after a failure.
        caller = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(caller)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            if self._anchor is None:
                self._anchor, _ = self._record(self._one_kernel, self._pool)
            recorded = self._record(work, self._pool)
        caller.wait_stream(self._stream)
        return recorded

    def _one_kernel(self) -> None:
        torch.ones(1, device=self.device)

    def _record(self, work: Callable[[], T], pool: Any) -> tuple[Replay, T]:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread's allocation or read would fail, and spoil the capture too.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with suppress(RuntimeError):  # it would hide the cause
                self._end(graph, pool)
            raise
        self._end(graph, pool)
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            if pool is not None:
                self._recover(pool)
            raise

    def _recover(self, pool: Any) -> None:
        """After a capture that CUDA has rejected, older torch releases carry on as if it were still under way."""
        steps: list[Callable[[], object]] = [
            partial(compat.end_allocating_to_pool, self.device, pool),  # or the allocator frees nothing
            partial(self._record, self._one_kernel, None),  # or the random generator refuses to draw
        ]
        for step in steps:
            with suppress(RuntimeError, AttributeError):
                step()


_recorders: dict[torch.device, Recorder] = {}


def recorder_for(device: torch.device) -> Recorder:
    if device.type != "cuda":
        raise UnsupportedError(
            f"runtime='graphs' needs a CUDA device, not {device.type}. The default settings will work."
        )
    with _turn:
        if device not in _recorders:
            _recorders[device] = CudaRecorder(device)
        return _recorders[device]
