"""A container's limits, read from copies of the files that Linux shows."""

import math
from types import SimpleNamespace

import psutil
import pytest

import mmdecode as mm
from mmdecode.utils import cgroups
from mmdecode.utils.memory import available_memory
from tests.support import tiny

MACHINE = SimpleNamespace(total=100_000, available=60_000)
UNLIMITED = 2**63 - 4096  # as version 1 writes it


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Lays out a process's groups. `mounts` are (root, folder, file system, options); `files` lie in those folders."""

    def lay_out(membership, mounts, files):
        lines = ["20 1 8:1 / / rw - ext4 /dev/sda rw"]
        for root, folder, kind, options in mounts:
            mount_point = str(tmp_path / folder).replace(" ", r"\040")
            lines.append(f"30 20 0:30 {root} {mount_point} rw shared:9 - {kind} cgroup {options}")
        for name, content in {"cgroup": membership, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: MACHINE)
    return lay_out


def version_2(system, files, group="/"):
    system(f"0::{group}", [("/", "all groups", "cgroup2", "rw")], {f"all groups/{k}": v for k, v in files.items()})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": 8000, "memory.current": 3000}, 5000),
        ({"memory.max": "max", "memory.current": 90_000}, 60_000),
        ({"memory.max": 90_000, "memory.current": 1000}, 60_000),
        ({"memory.max": "max", "memory.high": 4000, "memory.current": 3000}, 1000),
        ({"memory.high": 4000, "memory.current": 4100}, 0),
        ({"memory.max": 8000, "memory.current": 8000, "memory.stat": "file 7000\nactive_file 2000\nshmem 5000"}, 2000),
        ({"memory.max": 8000, "memory.current": 8000, "memory.stat": "active_file 200\ninactive_file 3000"}, 3200),
    ],
    ids=["limit", "no limit", "full machine", "throttled", "exceeded", "shared memory is held", "page cache is not"],
)
def test_version_2(system, files, expected):
    version_2(system, files)
    assert available_memory() == expected


@pytest.mark.parametrize(("used_by_all", "expected"), [(2000, 5000), (8500, 500)])
def test_the_tightest_of_nested_groups_counts(system, used_by_all, expected):
    files = {"pod/memory.max": 9000, "pod/memory.current": used_by_all}
    files |= {"pod/job/memory.max": 6000, "pod/job/memory.current": 1000, "pod/job/task/memory.max": "max"}
    version_2(system, {**files, "neighbour/memory.max": 10}, "/pod/job/task")
    assert available_memory() == expected


@pytest.mark.parametrize(
    ("group", "root", "folder"),
    [("/docker/abc", "/", "memory/docker/abc"), ("/docker/abc", "/docker/abc", "memory"), ("/", "/outside", "memory")],
    ids=["on the host", "in a container", "under another name"],
)
def test_version_1_beside_an_empty_version_2(system, group, root, folder):
    mounts = [("/", "unified", "cgroup2", "rw"), ("/", "pids", "cgroup", "rw,pids")]
    mounts.append((root, "memory", "cgroup", "rw,memory"))
    files = {"memory/memory.limit_in_bytes": UNLIMITED, f"{folder}/memory.limit_in_bytes": 8000}
    files[f"{folder}/memory.usage_in_bytes"] = 7000
    files[f"{folder}/memory.stat"] = "inactive_file 10\ntotal_inactive_file 1500\ntotal_active_file 500"
    system(f"5:pids:/\n4:memory:{group}\n0::/", mounts, files)
    assert available_memory() == 3000


def test_a_system_without_control_groups(system):
    assert (available_memory(), cgroups.cpu_quota()) == (MACHINE.available, math.inf)


def test_cpu_quota_in_version_2(system):
    version_2(system, {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, "/pod/job")
    assert cgroups.cpu_quota() == 2.5


def test_cpu_quota_in_version_1(system):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_quota_us": 150_000}
    files |= dict.fromkeys(["cpu/cpu.cfs_period_us", "cpu/job/cpu.cfs_period_us"], 50_000)
    system("2:cpu,cpuacct:/job", [("/", "cpu", "cgroup", "rw,cpu,cpuacct")], files)
    assert cgroups.cpu_quota() == 3


def test_the_engine_budgets_its_cache_by_the_container(system):
    version_2(system, {"memory.max": 8000, "memory.current": 3000})
    assert mm.Engine(tiny.vlm("llava")).scheduler.budget == 2500
