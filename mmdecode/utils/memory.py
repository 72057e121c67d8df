"""How much memory is left for this process."""

import math
from pathlib import Path

import psutil
import torch

from mmdecode.utils import cgroups

# Each names the files or statistics of control groups in version 2, then in version 1.
_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_USAGE = ("memory.current", "memory.usage_in_bytes")
_PAGE_CACHE = ("active_file", "inactive_file"), ("total_active_file", "total_inactive_file")


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return available_memory() if device.type in ("cpu", "mps") else math.inf


def available_memory() -> int:
    """Bytes that can still be allocated. psutil alone tells of the whole machine, even inside a small container."""
    machine = psutil.virtual_memory()
    rooms = (_room(group, machine.total) for group in cgroups.folders("memory"))
    return min([machine.available, *rooms])


def _room(group: Path, total: int) -> int:
    limit = min([total, *_numbers(group, _LIMITS)])
    if limit == total:
        return total
    used = max(_numbers(group, _USAGE), default=0)
    held = max(0, used - _page_cache(group))
    return max(0, limit - held)


def _page_cache(group: Path) -> int:
    """Files that have been read, such as a checkpoint, count as used but give way to any allocation."""
    words = cgroups.words(group / "memory.stat")
    statistics = dict(zip(words[::2], words[1::2], strict=False))
    return max(sum(int(statistics.get(name, 0)) for name in names) for names in _PAGE_CACHE)


def _numbers(group: Path, names: tuple[str, ...]) -> list[int]:
    return [int(word) for name in names for word in cgroups.words(group / name) if word.isdigit()]
