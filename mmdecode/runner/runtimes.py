"""Two ways to run a decoder's layers: as modules (portable), or as a lean loop on their weights (tuned).

The tuned loop can also be replayed as CUDA graphs.
"""

from mmdecode.core.model import Runtime
from mmdecode.errors import UnsupportedError, unknown
from mmdecode.runner import changes, graphs
from mmdecode.runner.kernels.linears import INT8
from mmdecode.runner.layer_spec import NeedsOwnForward
from mmdecode.runner.portable import Portable
from mmdecode.runner.stack import Stack
from mmdecode.runner.tuned import Tuned, int8_obstacle, is_untouched, obstacle

RUNTIMES = ("auto", "tuned", "portable", "graphs")


class NoInt8DecoderError(UnsupportedError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The 8-bit decoder cannot be used: {self.reason}. Load the model with decoder_precision='exact'."


def require_eager(name: str, compile: bool, family: str) -> None:
    """For a family that has layers of its own."""
    if name not in RUNTIMES:
        raise unknown("runtime", name, RUNTIMES)
    if compile or name == "graphs":
        option = "compile=True" if compile else "runtime='graphs'"
        raise UnsupportedError(f"{option} needs a Llama-shaped decoder, which {family} is not. Leave it out.")


def choose_runtime(stack: Stack, name: str = "auto", compile: bool = False, precision: str | None = None) -> Runtime:
    if name not in RUNTIMES:
        raise unknown("runtime", name, RUNTIMES)
    _check_attention(stack)
    if precision == INT8 and name in ("auto", "tuned") and not compile:
        runtime = _int8(stack)
    else:
        runtime = _graphed(stack, compile) if name == "graphs" else _eager_or_compiled(stack, name, compile)
    runtime.tabulates = is_untouched(stack.rotary)
    return runtime


def _eager_or_compiled(stack: Stack, name: str, compile: bool) -> Runtime:
    reason = "the portable runtime was asked for" if name == "portable" else obstacle(stack)
    if reason is None:
        return Tuned(stack, compile)
    if compile or name == "tuned":
        option = "compile=True needs the tuned runtime, which" if compile else "The tuned runtime"
        raise UnsupportedError(f"{option} cannot be used here: {reason}. The default settings will work.")
    return Portable(stack)


def _int8(stack: Stack) -> Runtime:
    if reason := int8_obstacle(stack):
        raise NoInt8DecoderError(reason)
    return Tuned(stack, int8=True)


def _graphed(stack: Stack, compile: bool) -> Runtime:
    if compile:
        raise UnsupportedError("runtime='graphs' and compile=True each record the step their own way. Leave out one.")
    if reason := obstacle(stack) or graphs.obstacle(stack):
        raise UnsupportedError(f"runtime='graphs' cannot be used here: {reason}. The default settings will work.")
    return graphs.Graphed(stack)


def _check_attention(stack: Stack) -> None:
    """Both runtimes put their own attention, with its own mask, in the place of the model's."""
    attentions = [layer.get_submodule("self_attn") for layer in stack.layers if hasattr(layer, "self_attn")]
    if attentions and changes.own_attention(stack.config, attentions[0]):
        raise NeedsOwnForward("its attention function is not one of transformers' own")
    for module in (*stack.layers, *attentions):
        if argument := changes.withheld_argument(module):
            raise NeedsOwnForward(f"a hook or patch on its {type(module).__name__} uses {argument}")
