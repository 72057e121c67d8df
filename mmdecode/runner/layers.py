"""The runner that calls a decoder's layers itself, with all sequences packed into one pass."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from itertools import chain

from torch import Tensor

from mmdecode.core.model import Adapter, Feature, Output, Runtime
from mmdecode.core.prompt_state import PromptState
from mmdecode.runner.attention import without_cudnn
from mmdecode.runner.decode import DecodeContext
from mmdecode.runner.interface import DecodeItem, ModelRunner, PassOutput, PrefillItem, SeqId
from mmdecode.runner.kv_cache import KVCache
from mmdecode.runner.prefill import PrefillContext, read_attention
from mmdecode.runner.rotary import RotaryTables
from mmdecode.runner.stores import LastingStores


class LayerRunner(ModelRunner):
    """Over any `Runtime`."""

    def __init__(self, adapter: Adapter, runtime: Runtime) -> None:
        self.adapter = adapter
        self.runtime = runtime
        self.supports = frozenset(Feature) if runtime.has_parts else frozenset(Feature) - {Feature.PARTS}
        self.cache = KVCache(LastingStores.of(adapter.model) if runtime.static else None, runtime.gathers)
        self._tables = RotaryTables(runtime)
        self._kernels = without_cudnn if adapter.device.type == "cuda" else nullcontext()

    def create(self) -> SeqId:
        return self.cache.create()

    def prefill(self, items: Sequence[PrefillItem], taps: Collection[int] = ()) -> PassOutput:
        kinds: dict[bool, list[PrefillItem]] = {}
        for item in items:
            kinds.setdefault(self._rounds(item), []).append(item)
        with self._kernels:
            outputs = [PrefillContext(self.runtime, self.cache, own, rounds).run(taps) for rounds, own in kinds.items()]
        rows = {item: row for row, item in enumerate(chain(*kinds.values()))}
        return PassOutput(outputs[0] if len(outputs) == 1 else Output.join(outputs), [rows[item] for item in items])

    def _rounds(self, item: PrefillItem) -> bool:
        """An edit of many tokens is worked out by torch, whose last bits depend on where a prompt is cut."""
        return self.runtime.rounds_prompts and not any(edit.is_private for edit in item.edits)

    def decode(self, items: Sequence[DecodeItem], taps: Collection[int] = ()) -> PassOutput:
        if len({item.stores for item in items}) == 1:
            return self._decode(items, taps)
        # Those that store nothing go first, so that an error in the others leaves all as they were.
        outputs: list[Output] = []
        starts: dict[DecodeItem, int] = {}
        for stores in (False, True):
            own = [item for item in items if item.stores == stores]
            before, result = sum(len(output.logits) for output in outputs), self._decode(own, taps)
            starts |= {item: before + start for item, start in zip(own, result.starts, strict=True)}
            outputs.append(result.output)
        return PassOutput(Output.join(outputs), [starts[item] for item in items])

    def decode_through(self, items: Sequence[DecodeItem], layers: Sequence[int]) -> PassOutput:
        def step(context: DecodeContext) -> Output:
            hidden = context.hidden
            for layer in layers:
                hidden = self.runtime.layer(layer, hidden, context)
            return Output(self.runtime.head(self.runtime.norm(hidden)), {})

        return self._pass(items, step)

    def _decode(self, items: Sequence[DecodeItem], taps: Collection[int]) -> PassOutput:
        # A runtime's own `step` knows nothing of edits.
        step = Runtime.step if any(item.edits for item in items) else type(self.runtime).step
        return self._pass(items, lambda context: step(self.runtime, context.hidden, context, taps))

    def _pass(self, items: Sequence[DecodeItem], step: Callable[[DecodeContext], Output]) -> PassOutput:
        sequences = self.cache.sequences
        stored = {item.seq: len(item.inputs) if item.stores else 0 for item in items}
        self.cache.prepare(stored)
        # In the order of their lanes, the tokens usually form attention's rectangle as they are.
        ordered = sorted(items, key=lambda item: sequences[item.seq].slots[0].lane)
        context = DecodeContext(self.adapter, self._tables, self.cache, ordered)
        with self._kernels:
            output = step(context)
        output.readings = context.readings
        for seq, nodes in stored.items():
            sequences[seq].nodes += nodes
        starts = dict(zip(ordered, context.packing.starts.tolist(), strict=True))
        return PassOutput(output, [starts[item] for item in items])

    def keep(self, seq: SeqId, nodes: Sequence[int], settle: int = 0) -> None:
        self.cache.keep(seq, nodes, settle)

    def fork(self, seq: SeqId, length: int, capacity: int = 0) -> SeqId:
        return self.cache.fork(seq, length, capacity)

    def truncate(self, seq: SeqId, length: int) -> None:
        sequence = self.cache.sequences[seq]
        sequence.length = min(sequence.length, sequence.prompt_tokens + length)
        sequence.nodes = 0

    def free(self, seq: SeqId) -> None:
        self.cache.free(seq)

    def used_bytes(self, seq: SeqId) -> int:
        sequence = self.cache.sequences[seq]
        return sum(slot.store[:, :, :, : sequence.entries(slot)].nbytes for slot in sequence.slots)

    @property
    def allocated_bytes(self) -> int:
        return self.cache.nbytes

    @property
    def sequences(self) -> int:
        return len(self.cache.sequences)

    def trim(self) -> None:
        self.cache.trim()

    def read_attention(self, prompt: PromptState, queries: Tensor, upcoming: bool) -> Tensor:
        return read_attention(self.runtime, prompt, queries, upcoming)
