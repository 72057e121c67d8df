"""Compiles `kernels.c` for this CPU on first use, and loads it."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mmdecode import compat
from mmdecode.utils.files import atomic_write, cache_folder

_SOURCE = Path(__file__).with_name("kernels.c")
_COMPILERS = ("cc", "gcc", "clang")
_FLAGS = ["-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC"]
_TARGETS = {"AVX2": "-mavx2 -mfma -mf16c", "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx2 -mfma -mf16c"}
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's has these too
_LONGEST_COMPLAINT = 200  # characters


class UnavailableError(Exception):
    """Its message is the reason, in one line."""


def load() -> ctypes.CDLL:
    flags = _flags()
    openmp = _openmp_of_torch()
    name = _file_name(flags)
    kernels = _cached(name) or _built(name, flags)
    kernels.mm_use_openmp(*openmp)
    return kernels


def _flags() -> list[str]:
    if sys.platform != "linux":
        raise UnavailableError(f"it is written for Linux, and this is {sys.platform}")
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in _TARGETS:
        raise UnavailableError(f"it needs an x86 processor with AVX2 or AVX-512, and torch reports {capability}")
    return [*_FLAGS, *_TARGETS[capability].split(), *_vnni_flags(capability)]


def _vnni_flags(capability: str) -> list[str]:
    if capability == "AVX512":
        return ["-mavx512vnni"] if compat.cpu_has_vnni() else []
    return ["-DHAS_AVX_VNNI"] if compat.cpu_has_avx_vnni() else []


def _openmp_of_torch() -> list[object]:
    try:
        loaded = ctypes.CDLL("libtorch_cpu.so")  # a look-up also searches the libraries that it is linked to
        return [loaded[name] for name in _OPENMP]
    except (OSError, AttributeError):
        raise UnavailableError("it runs on torch's OpenMP threads, and this build of torch has none") from None


def _file_name(flags: list[str]) -> str:
    """The same whichever compiler succeeds, so that those before it are not tried by every process."""
    recipe = ascii((flags, os.environ.get("CC", ""))).encode()
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCE.parent.glob("*.[ch]")))
    return f"kernels-{hashlib.sha256(sources + recipe).hexdigest()[:16]}.so"


def _cached(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(cache_folder() / name))
    except (OSError, RuntimeError):  # the second if there is no home folder
        return None


def _built(name: str, flags: list[str]) -> ctypes.CDLL:
    complaints: dict[str, str] = {}  # `cc` is often `gcc`, and need not be quoted twice
    for compiler in _compilers():
        try:
            return _built_by(compiler, name, flags)
        except subprocess.CalledProcessError as error:
            complaints.setdefault(_complaint(error), compiler)
        except (OSError, ValueError) as error:  # the second for an unclosed quote in $CC
            complaints.setdefault(str(error), compiler)
    failures = "; ".join(f"`{compiler}` failed ({complaint})" for complaint, compiler in complaints.items())
    raise UnavailableError(failures or "no C compiler was found; install gcc or clang, or name one in $CC")


def _compilers() -> list[str]:
    named = os.environ.get("CC", "").strip()
    installed = [compiler for compiler in _COMPILERS if compiler != named and shutil.which(compiler)]
    return [named, *installed] if named else installed


def _built_by(compiler: str, name: str, flags: list[str]) -> ctypes.CDLL:
    """If the cache cannot hold or run the library, it is loaded from a private folder, which it outlives."""
    with TemporaryDirectory(prefix="mmdecode-", ignore_cleanup_errors=True) as folder:
        built = Path(folder) / name
        command = [*shlex.split(compiler), *flags, str(_SOURCE), "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        with suppress(OSError, RuntimeError):
            _store(built)
        return _cached(name) or ctypes.CDLL(str(built))


def _store(built: Path) -> None:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with atomic_write(cache_folder() / built.name) as scratch:
        shutil.copy(built, scratch)


def _complaint(error: subprocess.CalledProcessError) -> str:
    """The first line that names an error. Those before it tell only of includes and warnings."""
    lines = [line.strip() for line in error.stderr.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    complaint = [*errors, *lines, f"exit status {error.returncode}"][0]
    return complaint.replace(f"{_SOURCE.parent}{os.sep}", "")[:_LONGEST_COMPLAINT]
