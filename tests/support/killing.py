"""Killing a process at each step of its writing."""

import os
import signal
import warnings
from itertools import count

STEPS = ("fsync", "link", "replace", "unlink")  # between them lie all the states that a file goes through


def killed_at(step, work):
    """Run `work` in a copy of this process, which dies before that step. Returns whether it got so far."""
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            signal.alarm(60)
            steps = count(1)
            for name in STEPS:
                setattr(os, name, _deadly(getattr(os, name), lambda: next(steps) == step))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def _deadly(function, is_time):
    def call(*given, **named):
        if is_time():
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*given, **named)

    return call


def visible_files(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
