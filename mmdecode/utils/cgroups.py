"""Linux's control groups, through which containers and batch systems limit a process."""

import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

PROCESS = Path("/proc/self")
_FILE_SYSTEMS = {1: "cgroup", 2: "cgroup2"}


def folders(controller: str) -> tuple[Path, ...]:
    """This process's group and each visible one above it. All their limits hold. Empty on other systems."""
    return _folders(PROCESS, controller)


def words(path: Path) -> list[str]:
    """Of one of a group's files. Which files there are depends on the version and on the enabled controllers."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def cpu_quota() -> float:
    """How many cores' worth of time this process may use. The counts of the system and of torch ignore it."""
    return min(map(_quota, folders("cpu")), default=math.inf)


def _quota(group: Path) -> float:
    both = words(group / "cpu.max") or [*words(group / "cpu.cfs_quota_us"), *words(group / "cpu.cfs_period_us")]
    is_limited = len(both) == 2 and both[0].isdigit()  # no limit is "max" in version 2, and -1 in version 1
    return int(both[0]) / int(both[1]) if is_limited else math.inf


@cache
def _folders(process: Path, controller: str) -> tuple[Path, ...]:
    try:
        version, group = _membership(process, controller)
        mounts = list(_mounts(process, version, controller))
    except (OSError, ValueError, LookupError):
        return ()
    for root, mount_point in mounts:
        if group.is_relative_to(root) and ".." not in group.parts:
            inner = group.relative_to(root)
            return tuple(mount_point / level for level in (inner, *inner.parents))
    # A container may have its own group mounted, and yet be told a name from outside.
    return tuple(mount_point for _, mount_point in mounts[:1])


def _membership(process: Path, controller: str) -> tuple[int, Path]:
    """The version in charge of `controller`, and the group's name. Where both versions run, the first one is."""
    groups: dict[str, Path] = {}
    for line in _lines(process / "cgroup"):
        _, controllers, name = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), Path(name))
    return (1, groups[controller]) if controller in groups else (2, groups[""])


def _mounts(process: Path, version: int, controller: str) -> Iterator[tuple[Path, Path]]:
    """The topmost group that each mount shows, and its folder."""
    for line in _lines(process / "mountinfo"):
        place, _, system = line.partition(" - ")
        kind, *_, options = system.split()
        has_controller = version == 2 or controller in options.split(",")
        if kind == _FILE_SYSTEMS[version] and has_controller:
            root, mount_point = place.split()[3:5]
            yield _unescaped(root), _unescaped(mount_point)


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="surrogateescape").splitlines()


def _unescaped(name: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), name))
