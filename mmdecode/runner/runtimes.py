"""Two ways to run a transformers decoder: its own layers (portable), or a lean loop on its weights (tuned)."""

from mmdecode.core.model import Runtime
from mmdecode.errors import UnsupportedError, unknown
from mmdecode.runner.portable import Portable
from mmdecode.runner.stack import Stack
from mmdecode.runner.tuned import Tuned, obstacle

RUNTIMES = ("auto", "tuned", "portable")


def choose_runtime(stack: Stack, name: str = "auto", compile: bool = False) -> Runtime:
    if name not in RUNTIMES:
        raise unknown("runtime", name, RUNTIMES)
    reason = "the portable runtime was asked for" if name == "portable" else obstacle(stack)
    if reason is None:
        return Tuned(stack, compile)
    if compile or name == "tuned":
        option = "compile=True needs the tuned runtime, which" if compile else "The tuned runtime"
        raise UnsupportedError(f"{option} cannot be used here: {reason}. The default settings will work.")
    return Portable(stack)
