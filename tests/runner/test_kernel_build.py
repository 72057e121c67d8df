"""Finding a compiler and a folder for the native kernels, and saying why when there is none."""

import os
import shlex
import shutil
import sys

import pytest
import torch

from mmdecode.runner.kernels import build, linears, native
from mmdecode.utils.files import cache_folder
from tests.conftest import unavailable

BROKEN = "echo 'In file included from x.h:' >&2; echo 'x.h:1: fatal error: no math.h' >&2; exit 1"


@pytest.fixture(scope="module")
def working():
    """The script of a compiler that succeeds at once, by copying a finished build."""
    if native.library() is None:
        unavailable("the native kernels cannot be built here")
    finished = cache_folder() / build._file_name(build._flags())
    return f'while [ "$1" != -o ]; do shift; done; {shutil.which("cp")} {shlex.quote(str(finished))} "$2"'


class Machine:
    """Has an empty cache, and only the compilers that a test installs."""

    def __init__(self, folder):
        self.programs, self.cache, self._calls = folder / "bin", folder / "cache", folder / "calls"
        self.programs.mkdir()
        self._calls.touch()

    def install(self, **scripts):
        for name, script in scripts.items():
            (self.programs / name).write_text(f"#!/bin/sh\necho {name} >> {shlex.quote(str(self._calls))}\n{script}\n")
            (self.programs / name).chmod(0o755)

    def calls(self):
        return self._calls.read_text().split()


def new_process():
    native.library.cache_clear()
    linears.works.cache_clear()


@pytest.fixture
def machine(working, tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setenv("PATH", str(machine.programs))
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine.cache))
    for name in ("CC", "MMDECODE_KERNEL"):
        monkeypatch.delenv(name, raising=False)
    new_process()
    yield machine
    new_process()


def the_warning(caplog):
    """Of a process that asks for a kernel twice."""
    assert "native" not in (linears.best_kernel(), linears.best_kernel())
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "slower" in record.message and "\n" not in record.message
    return record.message


def test_compilers_are_tried_in_turn_and_only_by_the_first_process(machine, working, monkeypatch, caplog):
    machine.install(own=BROKEN, cc=BROKEN, gcc="exit 0", clang=working)
    monkeypatch.setenv("CC", "own --flag")
    for _ in range(2):
        new_process()
        assert linears.best_kernel() == "native"
    assert machine.calls() == ["own", "cc", "gcc", "clang"] and not caplog.records


def test_an_unusable_cache_costs_only_a_build(machine, working, monkeypatch, tmp_path, caplog):
    machine.install(cc=working)
    machine.cache.write_text("a file in the folder's place")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    assert linears.best_kernel() == "native"
    assert not caplog.records and not os.listdir(temporary)


def test_a_damaged_build_is_replaced(machine, working):
    machine.install(cc=working)
    cache_folder().mkdir(parents=True)
    (cache_folder() / build._file_name(build._flags())).write_bytes(b"")
    for _ in range(2):
        new_process()
        assert linears.best_kernel() == "native"
    assert machine.calls() == ["cc"]


def test_no_compiler(machine, caplog):
    assert "no C compiler was found" in the_warning(caplog)


def test_each_different_complaint_is_quoted(machine, monkeypatch, caplog):
    machine.install(cc=BROKEN, gcc=BROKEN, clang="exit 3")
    monkeypatch.setenv("CC", "missing")
    warning = the_warning(caplog)
    assert "`missing` failed" in warning and "`clang` failed (exit status 3)" in warning
    assert "`cc` failed (x.h:1: fatal error: no math.h)" in warning and "`gcc`" not in warning


def test_another_system(machine, monkeypatch, caplog):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "this is darwin" in the_warning(caplog)


def test_another_processor(machine, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    assert "torch reports SVE256" in the_warning(caplog)


def test_a_build_that_computes_wrongly(machine, working, monkeypatch, caplog):
    machine.install(cc=working)
    monkeypatch.setattr(native.Matrix, "__call__", lambda self, hidden: hidden.new_zeros(len(hidden), self.width))
    assert "wrong results" in the_warning(caplog)


def test_choosing_another_kernel_builds_nothing_and_is_quiet(machine, monkeypatch, caplog):
    machine.install(cc=BROKEN)
    monkeypatch.setenv("MMDECODE_KERNEL", "fbgemm")
    assert linears.best_kernel() != "native"
    assert not machine.calls() and not caplog.records
