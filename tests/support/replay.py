"""A stand-in for CUDA graphs on a CPU, which is as unforgiving as they are.

It records the aten operators together with the memory that they read and write, and replays just those. No Python
runs again, so a number from the host is fixed for good, and a tensor that has been replaced is never seen.
"""

import threading
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_TRANSFERS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.allclose, aten.lift_fresh)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _memory(value):
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(value)}


def _pinned(value):
    """Aliases, which stay where they are when `tensor.data` is replaced."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, value)


class _NoReads(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            raise RuntimeError(f"{func.__name__} is not permitted during a capture")
        return func(*args, **(kwargs or {}))


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []  # operator, arguments, keywords, and the tensors that its results go to

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        masked = func.overloadpacket is aten.index and any(index.dtype == torch.bool for index in _tensors(args[1]))
        if func.overloadpacket in _TRANSFERS or masked:
            raise RuntimeError(f"{func} is not permitted during a capture")
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            self.kernels.append((func, *_pinned((args, kwargs)), None))
            return kwargs.get("out", args[0])  # a capture runs nothing
        result = func(*args, **kwargs)
        if not _memory(result) <= _memory((args, kwargs)):  # a view launches no kernel
            self.kernels.append((func, *_pinned((args, kwargs, _tensors(result)))))
        return result

    def replay(self):
        for func, args, kwargs, targets in self.kernels:
            result = func(*args, **kwargs)
            if targets is not None:
                for target, value in zip(targets, _tensors(result), strict=True):
                    target.copy_(value)

    def spoil(self):
        for *_, targets in self.kernels:
            for target in targets or ():
                target.fill_(torch.nan if target.is_floating_point() else 0)


class StandIn:
    """A `Recorder`. As in a shared memory pool, a graph's results last only until another is replayed."""

    def __init__(self):
        self.captures = self.replays = 0
        self._lock = threading.RLock()
        self._last = None

    def turn(self):
        return self._lock

    def capture(self, work):
        with _NoReads(), _Recording() as recording:
            result = work()
        recording.spoil()
        self.captures += 1

        def replay():
            if self._last not in (None, recording):
                self._last.spoil()
            self._last = recording
            self.replays += 1
            recording.replay()

        return replay, result


@contextmanager
def standing_in(recorder=None):
    """Let `runtime="graphs"` run on a CPU."""
    recorder = recorder or StandIn()
    with mock.patch("mmdecode.runner.capture.recorder_for", lambda device: recorder):
        yield recorder
