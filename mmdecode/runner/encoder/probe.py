"""Finding out which arithmetic is quickest on this processor. Its name says little: see `docs/fast.md`."""

import json
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.core import noise
from mmdecode.core.prompt import digest
from mmdecode.runner.encoder.arithmetic import ARITHMETICS, Arithmetic
from mmdecode.runner.kernels.linears import Linear, best_kernel
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.utils.files import atomic_write, cache_folder

_TOKENS, _WIDTH, _HEADS = 384, 768, 12
_TRIALS = 5
_MOST_ERROR = 0.05  # relative to float32
_LEAST_GAIN = 1.2  # over a more exact or earlier candidate, so that the noise of a timing does not decide
_FLOAT32 = "float32"


def quickest(device: torch.device, precision: str | None = None) -> Arithmetic | None:
    """Of one precision, and `None` if that does not work; or of any, and `None` if float32 is as quick."""
    if device.type != "cpu":
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return ARITHMETICS["torch"] if precision == "bfloat16" or (precision is None and has_bfloat16) else None
    seconds = _seconds(best_kernel())
    best = None
    least = torch.inf if precision else seconds[_FLOAT32]
    for kernel, arithmetic in ARITHMETICS.items():
        if precision in (None, arithmetic.precision) and seconds.get(kernel, torch.inf) * _LEAST_GAIN < least:
            best, least = arithmetic, seconds[kernel]
    return best


@cache
def _seconds(float_kernel: str) -> dict[str, float]:
    """For each kernel that works. They are kept on disk, so that a seed keeps its tokens from one run to the next."""
    machine = (platform.machine(), compat.cpu_features(), torch.__version__, float_kernel, sorted(ARITHMETICS))
    name = f"arithmetic-1-{digest(machine).hex()[:16]}.json"
    with suppress(OSError, RuntimeError):  # the second if there is no home folder
        path = cache_folder() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Workers that start together must neither disturb each other's timings nor choose differently.
        with FileLock(path.with_suffix(".lock")):
            return _stored(path) or _measured_into(path)
    return _measure()


def _stored(path: Path) -> dict[str, float] | None:
    with suppress(OSError, ValueError, TypeError, LookupError):
        stored = json.loads(path.read_bytes())
        return {kernel: float(stored[kernel]) for kernel in {_FLOAT32, *stored}}
    return None


def _measured_into(path: Path) -> dict[str, float]:
    seconds = _measure()
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(seconds))
    return seconds


def _trial(linear: Linear, operators: Callable[[], FastOperators], hidden: Tensor) -> Callable[[], Tensor]:
    """Products and attention, in about the proportion that an encoder has them."""

    def run() -> Tensor:
        with operators():
            query, key, value = (linear(hidden).view(1, _TOKENS, _HEADS, -1).transpose(1, 2) for _ in range(3))
            return linear(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))

    return run


@torch.no_grad()
def _measure() -> dict[str, float]:
    cpu = torch.device("cpu")
    values = noise.uniform([0], (_TOKENS + _WIDTH) * _WIDTH, cpu).float().view(-1, _WIDTH) - 0.5
    hidden, weight = values.split([_TOKENS, _WIDTH])
    module = nn.Linear(_WIDTH, _WIDTH, bias=False, device="meta")  # which leaves the global generator alone
    module.weight = nn.Parameter(weight / 4)

    trials = {_FLOAT32: _trial(module, FastOperators, hidden)}
    expected = trials[_FLOAT32]()
    for kernel, arithmetic in ARITHMETICS.items():
        with suppress(RuntimeError, AttributeError, NotImplementedError):  # the operators are private
            if arithmetic.is_offered():
                trial = _trial(arithmetic.linear(module), arithmetic.operators, hidden)
                if (trial() - expected).norm() < _MOST_ERROR * expected.norm():
                    trials[kernel] = trial

    seconds = dict.fromkeys(trials, torch.inf)
    for _ in range(_TRIALS):
        for kernel, trial in trials.items():
            began = time.perf_counter()
            trial()
            seconds[kernel] = min(seconds[kernel], time.perf_counter() - began)
    return seconds
