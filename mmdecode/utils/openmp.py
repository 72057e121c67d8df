"""Giving back the OpenMP threads that torch has started for a thread.

Each thread that uses torch gets a team of its own. While GNU's runtime has more threads than there are cores, idle
teams included, they sleep at every barrier instead of spinning, and decoding takes over twice as long.
"""

import ctypes
from collections.abc import Callable
from functools import cache

_SOFT_PAUSE = 1


def release_team() -> None:
    """End the calling thread's team. It gets a new one when it next needs it."""
    if pause := _pause():
        pause(_SOFT_PAUSE)


@cache
def _pause() -> Callable[[int], int] | None:
    try:
        loaded = ctypes.CDLL("libtorch_cpu.so")  # a look-up also searches the libraries that it is linked to
    except OSError:
        return None
    is_gnu = not hasattr(loaded, "__kmpc_fork_call")  # LLVM's and Intel's would pause every thread's team
    return getattr(loaded, "omp_pause_resource_all", None) if is_gnu else None
