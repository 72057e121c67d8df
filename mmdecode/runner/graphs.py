"""The tuned runtime with each bucket's decoding step captured once and then replayed, with no compiler.

A graph knows only addresses. The cache's stores last (`stores.py`), and a step's inputs are copied into the graph's
own buffers. All else that it depends on is in its key, or in the signature of the weights.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmdecode.core.model import Output, Runtime, StepContext
from mmdecode.runner import capture, changes
from mmdecode.runner.decode import DecodeContext, Rectangle
from mmdecode.runner.stack import Stack, home
from mmdecode.runner.stores import release_stores
from mmdecode.runner.tuned import Tuned

MOST_GRAPHS = 64  # per model; they leave by least recent use
MOST_TOKENS = 256  # in a captured step; a larger one is bound by arithmetic, and its logits would take much memory

Step = Callable[[DecodeContext], Output]


def obstacle(stack: Stack) -> str | None:
    """Why a decoder that the tuned runtime takes could not be captured, if it could not."""
    if changes.changed_parts(stack.norm):
        return "its final norm has hooks or patched code, which a replay would skip"
    if any(weight.device != home(stack.head) for weight in stack.norm.parameters()):
        return "its final norm is on another device than its layers"
    return None


def _inputs(step: DecodeContext) -> list[Tensor]:
    inputs: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        inputs.append(tensor)
        return tensor

    step.swapped(note)
    return inputs


def _rectangles(step: DecodeContext) -> list[tuple[range, Rectangle]]:
    return [(own.group.layers, rectangle) for own in dict.fromkeys(step.metadata) for rectangle in own.arrange()]


def _key(step: DecodeContext, inputs: Sequence[Tensor], taps: Collection[int]) -> Hashable:
    stores = [(layers, own.first_layer, own.store.data_ptr(), own.store.shape) for layers, own in _rectangles(step)]
    shapes = [(tensor.shape, tensor.dtype) for tensor in inputs]
    return tuple(stores), tuple(shapes), frozenset(taps)


def _erase_new_entries(step: DecodeContext) -> None:
    for _, own in _rectangles(step):
        own.store[:, :, own.lane, :, own.entry] = own.store.new_zeros(())


def _agree(replayed: Output, eager: Output) -> bool:
    """The kernels are the same, so this allows for no more than another order of summing."""
    pairs = [(replayed.logits, eager.logits), *((replayed.states[layer], own) for layer, own in eager.states.items())]
    for ours, expected in pairs:
        largest = float(expected.nan_to_num(0, 0, 0).abs().max())
        tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * largest
        if not torch.allclose(ours, expected, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True


class _Graph:
    """One captured step. It holds neither the model nor the stores, so it keeps neither alive."""

    def __init__(self, recorder: capture.Recorder, run: Step, step: DecodeContext) -> None:
        # Tensors made in inference mode could not be written to by a later call that is not in it.
        with torch.inference_mode(False), torch.no_grad():
            fixed = step.swapped(lambda tensor: tensor.new_zeros(tensor.shape))
            self._buffers = _inputs(fixed)
            self._replay, self._output = recorder.capture(partial(run, fixed))

    def __call__(self, inputs: Sequence[Tensor]) -> Output:
        for buffer, tensor in zip(self._buffers, inputs, strict=True):
            buffer.copy_(tensor)
        self._replay()
        # The next replay of any graph overwrites these, and callers keep views of what they are given.
        return Output(self._output.logits.clone(), {layer: own.clone() for layer, own in self._output.states.items()})


class StepGraphs:
    """The graphs of one set of weights. Threads may share them, since they take turns with the recorder."""

    def __init__(self, recorder: capture.Recorder, signature: Hashable) -> None:
        self.recorder = recorder
        self.signature = signature
        self.has_failed = False  # after which nothing more is captured
        self._graphs: dict[Hashable, _Graph] = {}  # in the order of their last use

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, run: Step, step: DecodeContext, taps: Collection[int]) -> Output:
        inputs = _inputs(step)
        key = _key(step, inputs, taps)
        with self.recorder.turn():
            if graph := self._graphs.pop(key, None):
                self._graphs[key] = graph
                return graph(inputs)
            if not self.has_failed and (output := self._add(key, run, step, inputs)):
                return output
        return run(step)

    def clear(self) -> None:
        with self.recorder.turn():
            self._graphs.clear()

    def _add(self, key: Hashable, run: Step, step: DecodeContext, inputs: Sequence[Tensor]) -> Output | None:
        """Capture and check a graph. If that fails it gives `None`, and the step must be run again."""
        eager = run(step)  # also the warm-up, in which libraries set up what they cannot during a capture
        try:
            graph = _Graph(self.recorder, run, step)
            _erase_new_entries(step)  # or a graph that does not write them would pass
            failure = None if _agree(graph(inputs), eager) else "it gave other results than the eager step"
        except Exception as error:  # whatever it is, the eager step has just worked
            failure = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        if failure:
            self.has_failed = True
            logging.getLogger(__name__).warning(
                "A CUDA graph failed (%s). This model's steps that have no graph yet will run eagerly.", failure
            )
            return None
        self._graphs[key] = graph
        if len(self._graphs) > MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return eager


_known: WeakKeyDictionary[nn.Module, StepGraphs] = WeakKeyDictionary()  # by output head


def of(head: nn.Module) -> StepGraphs:
    """The graphs of the model with this output head, once it has run with them."""
    return _known[head]


def _signature(runtime: Tuned, modules: Sequence[nn.Module], weights: Sequence[Tensor]) -> Hashable:
    """What a graph has fixed of the model. It reads the weights where they lie, so it follows an edit in place."""
    places = [(weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()) for weight in weights]
    parts = [part for module in modules for part in module.modules()]
    numbers = [value for part in parts for value in vars(part).values() if type(value) in (int, float)]
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None) or matmul.allow_tf32
    return (*places, *map(type, parts), *numbers, *runtime.specs, precision)


class Graphed(Tuned):
    def __init__(self, stack: Stack) -> None:
        recorder = capture.recorder_for(home(stack.head))
        super().__init__(stack, packs=False)
        self.static = True
        modules = (stack.layers, stack.norm, stack.head)
        # Held, so that an engine which outlives a change of the model never replays on freed memory.
        self._weights = [weight.detach() for module in modules for weight in (*module.parameters(), *module.buffers())]
        signature = _signature(self, modules, self._weights)
        with recorder.turn():
            known = _known.get(stack.head)
            if known is None or (known.recorder, known.signature) != (recorder, signature):
                known = _known[stack.head] = StepGraphs(recorder, signature)
        self.graphs: StepGraphs = known
        self.name = "tuned/graphs-failed" if known.has_failed else "tuned/graphs"

    def step(self, hidden: Tensor, step: StepContext, taps: Collection[int]) -> Output:
        assert isinstance(step, DecodeContext)

        def run(own: DecodeContext) -> Output:
            return Runtime.step(self, own.hidden, own, taps)

        if step.written_out or len(hidden) > MOST_TOKENS:
            return run(step)
        return self.graphs.run(run, step, taps)


def release() -> None:
    """Free the graphs and the idle caches that `runtime="graphs"` and `compile=True` keep between calls."""
    release_stores()
    for reference in _known.keyrefs():
        if (head := reference()) is not None:
            _known[head].clear()
