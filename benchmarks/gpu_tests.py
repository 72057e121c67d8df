"""Running the tests marked `gpu` within a time limit, shared out among processes, since some of them compile.

This module is also the pytest plugin that gives each process its share.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

_ROOT = Path(__file__).parents[1]
_SHARE = "MMDECODE_TEST_SHARE"
_GRACE = 10  # seconds


def pytest_collection_finish(session: Any) -> None:
    number, count = map(int, os.environ[_SHARE].split("/"))
    slowest_last = sorted(session.items, key=lambda item: "compile" in item.name)
    session.items[:] = slowest_last[number::count]


def run_tests(processes: int, seconds: float) -> bool:
    """Prints what they say. Whether all have finished and none has failed."""
    # Collecting the other files would import packages that a GPU machine need not have.
    files = [path for path in sorted(_ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8")]
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--disable-warnings"]
    command += ["-p", __name__, "-p", "no:cacheprovider", *map(str, files)]
    deadline, started = time.monotonic() + seconds, []
    with ExitStack() as stack:
        for number in range(processes):
            log = stack.enter_context(TemporaryFile("w+", errors="replace"))
            variables = {**os.environ, _SHARE: f"{number}/{processes}", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
            process = stack.enter_context(subprocess.Popen(command, cwd=_ROOT, env=variables, stdout=log, stderr=log))
            stack.callback(process.kill)
            started.append((process, log))
        late = _still_running([process for process, _ in started], deadline)
        for process in late:
            process.send_signal(signal.SIGINT)  # pytest then still reports on the tests that it has run
        _still_running(late, time.monotonic() + _GRACE)
        for _, log in started:
            log.seek(0)
            print(log.read().strip(), flush=True)
    if late:
        print("Stopped at the time limit. `python -m pytest -m gpu` has none.", flush=True)
    return not late and all(process.returncode == 0 for process, _ in started)


def _still_running(processes: list[subprocess.Popen[bytes]], deadline: float) -> list[subprocess.Popen[bytes]]:
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
    return [process for process in processes if process.poll() is None]
