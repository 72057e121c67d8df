"""Long use, long input, interruptions, half precision and machines that lack the fast kernels."""

import gc
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch

import mmdecode as mm
from mmdecode.runner.kernels import linears, native
from mmdecode.runner.kv_cache import KVCache
from tests.conftest import REPOSITORY
from tests.support import slow, tiny

SOURCE = str(REPOSITORY / "mmdecode")


def tensor_bytes():
    gc.collect()
    return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor)


def test_memory_is_flat_over_a_thousand_requests(tmp_path):
    vlm = tiny.vlm("llava")
    methods = ["vcd", "fastv", mm.NGram(capacity=300), mm.MSD(tiny.drafter("llava", tmp_path))]

    def work(numbers):
        for at in numbers:
            vlm.ask_many([tiny.picture(at + n) for n in range(10)], "Hm?", methods=methods, max_new_tokens=4, seed=at)
        gc.collect()

    others = tensor_bytes()  # whatever earlier tests hold
    work(range(0, 900, 10))
    before = tensor_bytes()
    tracemalloc.start()
    try:
        work(range(900, 950, 10))  # the bounded stores are full, but their entries were not traced yet
        first = tracemalloc.get_traced_memory()[0]
        work(range(950, 1000, 10))
        assert tracemalloc.get_traced_memory()[0] - first < 50_000
    finally:
        tracemalloc.stop()
    assert tensor_bytes() == before < others + 5e6


class Tripwire:
    """Raises at the n-th function call inside the package, which is also where Python delivers Ctrl-C."""

    def __init__(self, at, failure=None):
        self.at, self.failure, self.calls = at, failure, 0

    def __call__(self, frame, event, argument):
        if frame.f_code.co_filename.startswith(SOURCE) and not frame.f_code.co_flags & 0x20:  # not a generator
            self.calls += 1
            if self.calls == self.at:
                raise self.failure

    def run(self, work):
        sys.settrace(self)
        try:
            return work()
        finally:
            sys.settrace(None)


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
def test_an_interruption_anywhere_is_followed_by_a_correct_call(runtime, tmp_path):
    vlm = mm.wrap(*tiny.build("llava"))
    methods = ["vcd", "mustdrop", mm.NGram(nodes=6), mm.MSD(tiny.drafter("llava", tmp_path))]

    def work():
        options = {"max_new_tokens": 5, "temperature": 1.0, "seed": 1, "runtime": runtime}
        return [answer.tokens for answer in vlm.ask_many(tiny.QUESTIONS[:2], methods=methods, **options)]

    expected = work()
    (counter := Tripwire(0)).run(work)
    for number, at in enumerate(range(1, counter.calls * 3 // 4, counter.calls // 80)):
        failure = (KeyboardInterrupt, MemoryError)[number % 2]
        with pytest.raises(failure):
            Tripwire(at, failure).run(work)
        assert torch.is_grad_enabled() and not torch._C._len_torch_function_stack()
        assert work() == expected
    (thread := threading.Thread(target=work, daemon=True)).start()  # no lock was left held
    thread.join(60)
    assert not thread.is_alive()


def test_an_abandoned_stream_frees_its_cache_and_blocks_nothing(monkeypatch):
    vlm, caches, build = tiny.vlm("llava"), weakref.WeakSet(), KVCache.__init__
    monkeypatch.setattr(KVCache, "__init__", lambda cache, *given: (build(cache, *given), caches.add(cache))[0])
    options = {"methods": "vcd+ngram", "seed": 0, "max_new_tokens": 30, "eos_token_id": [1]}
    expected, stream = vlm.ask(tiny.picture(0), **options).text, vlm.stream(tiny.picture(0), **options)
    assert expected.startswith(next(stream)) and torch.is_grad_enabled()
    assert vlm.ask(tiny.picture(0), **options).text == expected and len(caches) == 1
    del stream
    assert not caches


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen3_vl"])
def test_a_long_prompt(name):
    model, processor = tiny.shared(name)
    long = ([tiny.picture(seed) for seed in range(10)], "What do all these have in common? " * 40)
    batch = tiny.inputs(processor, [long, tiny.QUESTIONS[0]])
    assert torch.equal(
        mm.generate(model, **batch, max_new_tokens=12, methods="ngram"), model.generate(**batch, max_new_tokens=12)
    )


def test_two_thousand_new_tokens(tmp_path):
    model, processor = tiny.shared("llava")
    batch, methods = tiny.inputs(processor), ["ngram", mm.MSD(tiny.drafter("llava", tmp_path))]
    tokens = mm.generate(model, **batch, methods=methods, max_new_tokens=2000, eos_token_id=None)[0, -2000:]
    logits = slow.forward(model, batch, tokens[:-1].tolist()).logits[0, -2000:]
    assert torch.equal(logits.argmax(-1), tokens)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", sorted(tiny.BUILDERS))
def test_half_precision_agrees_with_stock_up_to_rounding(name, dtype):
    model, processor = tiny.build(name)
    batch = tiny.inputs(processor, tiny.questions(name))
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    (exact,) = model.generate(**batch, **options).logits
    (stock,) = model.to(dtype).generate(**batch.to(dtype), **options).logits
    (ours,) = mm.generate(model, **batch, **options).logits
    assert (ours - exact).norm() < 2 * (stock - exact).norm()


def test_a_machine_without_a_compiler_or_the_packed_operators(monkeypatch, tmp_path):
    def missing(*_):
        raise AttributeError("no such operator")

    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.ops.quantized, "linear_prepack_fp16", missing)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", missing)
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    monkeypatch.setattr(linears, "works", linears.works.__wrapped__)
    model, processor = tiny.build("llava")
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    output = mm.generate(model, **batch, methods="ngram", max_new_tokens=12, return_dict_in_generate=True)
    assert output.stats[0].runtime == "tuned/plain"
    assert torch.equal(output.sequences, model.generate(**batch, max_new_tokens=12))
