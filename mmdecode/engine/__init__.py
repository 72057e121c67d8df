"""The engine: it schedules requests, runs them together, and hands back their tokens."""

from types import ModuleType

from mmdecode import moved


def __getattr__(name: str) -> ModuleType:
    if module := moved.find(__name__, name):
        return module
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
