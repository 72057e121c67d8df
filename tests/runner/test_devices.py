"""What can be shown about accelerators on a CPU, and what needs one."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmdecode as mm
from mmdecode.adapters import adapt
from mmdecode.core import cutoffs, noise
from mmdecode.core.host import argmax
from mmdecode.core.prompt import Prompt
from mmdecode.core.prompt_state import PromptState
from mmdecode.core.tree import Tree
from mmdecode.runner.interface import DecodeItem, PrefillItem
from mmdecode.runner.kernels import packing
from mmdecode.runner.selection import make_runner
from mmdecode.search import sampler
from tests.support import calls, slow, tiny
from tests.support.drafters import Oracle

aten = torch.ops.aten


class HostReads(TorchDispatchMode):
    """Counts what would make the host wait for a device. `tolist` and `numpy` bypass the dispatcher on a CPU."""

    SYNCING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.unique_dim)

    def __init__(self, monkeypatch):
        super().__init__()
        self.count = 0
        monkeypatch.setattr(cutoffs, "suits_numpy", lambda scores: False)  # as on an accelerator
        for name in ("tolist", "numpy"):
            monkeypatch.setattr(torch.Tensor, name, self._counted(getattr(torch.Tensor, name)))

    def _counted(self, method):
        def counted(tensor, **options):
            self.count += 1
            return method(tensor, **options)

        return counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func.overloadpacket is aten.index and any(i is not None and i.dtype == torch.bool for i in args[1])
        self.count += func.overloadpacket in self.SYNCING or masked
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
@pytest.mark.parametrize(
    ("methods", "per_step"),
    [([], 1), (["vcd", "fastv", "ngram:nodes=8,recycle=false"], 1), (["ngram:nodes=8"], 2)],
    ids=["plain", "all", "recycling reads its candidates"],
)
def test_host_reads_per_step(family, methods, per_step, runtime, monkeypatch):
    monkeypatch.setenv("MMDECODE_KERNEL", "plain")
    asking = calls.call(tiny.vlm(family), methods, temperature=0.8, top_p=0.9, max_new_tokens=20, runtime=runtime)
    requests = [asking.ask(*question, seed) for seed, question in enumerate(tiny.QUESTIONS)]
    asking.engine.intake.methods_for(requests[0]).search.eager = True  # as on an accelerator
    monkeypatch.setattr(sampler, "argmax", partial(torch.argmax, dim=-1))  # likewise; the meta device runs that branch
    passes = asking.engine.steps(requests)
    next(passes)
    while asking.engine.scheduler.prefilling():
        next(passes)
    with HostReads(monkeypatch) as reads:
        steps = sum(1 for _ in passes)
    assert steps > 5 and reads.count == per_step * steps


class OneDevice(TorchDispatchMode):
    """Fails on any operator that mixes a CPU tensor into the device's work, other than a copy to it."""

    def __init__(self):
        super().__init__()
        self.operators = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{func} mixes devices"
        assert all(tensor.is_meta or tensor.numel() < 1000 for tensor in tensors if tensor.is_floating_point()), func
        self.operators[func.overloadpacket] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
def test_passes_on_the_meta_device(family, runtime):
    model, _ = tiny.build(family)
    adapter = adapt(model.to("meta"))
    with torch.no_grad(), OneDevice() as mode:
        runner = make_runner(adapter, runtime)
        assert not mode.operators  # no weight was copied, or even read
        assert not any(layer in packing._packs for layer in adapter.decoder.layers)

        # The runner alone, since a meta tensor has no token to read back. The third prompt gets a pool of its own.
        embedded = [partial(adapter.prefix, Prompt(tuple(20 + n % 9 for n in range(size)))) for size in (10, 15, 200)]
        prompts = [PromptState(embed, adapter.depth, runner) for embed in embedded]
        items = [PrefillItem(runner.create(), prompt, len(prompt.prefix), room=40) for prompt in prompts]
        runner.prefill(items)
        trees = [Tree() for _ in items]
        for tree, guesses in zip(trees, (3, 1, 2), strict=True):
            for token in range(guesses):
                tree.grow([21, 30 + token])
        logits = runner.decode(
            [DecodeItem.of(item.seq, tree) for item, tree in zip(items, trees, strict=True)]
        ).output.logits
        scores = mm.contrast(logits, logits, logits.flip(0), 1.0, 0.1) + noise.gumbel(
            range(9), logits.shape[1], logits.device
        )
        assert argmax(scores).is_meta
        runner.keep(items[0].seq, [0, 2], settle=2)
        runner.free(runner.fork(items[0].seq, 12))
        assert noise.normal([1], (3, 40, 40), adapter.device).is_meta
    assert [pool.store.shape[2:5] for pool in runner.cache.pools] == [(2, 2, 48), (1, 2, 256)]  # 200 + its answer


def test_the_cache_grows_with_the_output():
    model, processor = tiny.shared("llava")
    batch, options = tiny.inputs(processor), {"max_new_tokens": 600, "eos_token_id": None}
    assert torch.equal(mm.generate(model, **batch, methods="ngram", **options), model.generate(**batch, **options))


def test_compiled_steps_have_no_graph_break_and_stay_warm():
    model, processor = tiny.build("llava", num_hidden_layers=2)
    counters = torch._dynamo.utils.counters
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "seed": [1, 2]}

    def check(questions):
        batch = tiny.inputs(processor, questions)
        expected = mm.generate(model, **batch, methods="vcd", **options)
        oracle = Oracle(dict(zip((1, 2), slow.new_tokens(expected, batch), strict=True)))
        output = mm.generate(
            model, **batch, methods=["vcd", oracle], compile=True, return_dict_in_generate=True, **options
        )
        assert output.stats[0].runtime == "tuned/compiled"
        assert torch.equal(output.sequences, expected)

    before = counters["stats"]["unique_graphs"]
    check(tiny.QUESTIONS[:2])
    assert 0 < counters["stats"]["unique_graphs"] - before <= 4  # one per bucket of nodes; fullgraph forbids breaks
    with torch._dynamo.config.patch(error_on_recompile=True):
        check([([tiny.picture(8)], "Other words, and more of them."), ([tiny.picture(9)], "Few.")])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"runtime": "portable"}, {"runtime": "tuned"}, {"compile": True}], ids=str)
def test_on_a_gpu(family, options):
    model, processor = tiny.build(family)
    batch = tiny.inputs(processor, tiny.QUESTIONS).to("cuda")
    stock = model.cuda().generate(**batch, max_new_tokens=24)
    assert torch.equal(mm.generate(model, **batch, max_new_tokens=24, methods="ngram", **options), stock)
    guided = {"max_new_tokens": 24, "do_sample": True, "seed": 0, **options}
    expected = mm.generate(model, **batch, methods="vcd+fastv", **guided)
    assert torch.equal(mm.generate(model, **batch, methods="vcd+fastv+ngram", **guided), expected)
