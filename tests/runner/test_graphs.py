"""Captured steps, through a stand-in that replays on fixed addresses. `test_gpu.py` has the real thing."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Barrier

import pytest
import torch

import mmdecode as mm
from mmdecode.errors import UnsupportedError
from mmdecode.runner import capture, decode, graphs, stores
from mmdecode.runner.stores import LastingStores
from tests.engine.test_engine import MIXED, NEVER_ENDS, finished
from tests.support import slow, tiny
from tests.support.drafters import Oracle
from tests.support.replay import StandIn, standing_in

OPTIONS = {"max_new_tokens": 8, "eos_token_id": None, "seed": 0}


@pytest.fixture
def recorder():
    with standing_in() as recorder:
        yield recorder


@pytest.fixture
def complaints(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == graphs.__name__]


class Case:
    """A model of its own, so that it starts with no graph and no store."""

    def __init__(self, family="llava", rows=1):
        self.model, self.processor = tiny.build(family)
        self.batch = tiny.inputs(self.processor, tiny.QUESTIONS[:rows])
        self.stores = LastingStores.of(self.model)

    def tokens(self, runtime="graphs", **options):
        return mm.generate(self.model, **self.batch, runtime=runtime, **{**OPTIONS, **options}).tolist()

    def agrees(self, **options):
        return self.tokens(**options) == self.tokens("tuned", **options)


# The stand-in catches what a GPU would punish


def test_the_stand_in_fixes_numbers_and_addresses():
    held = {"buffer": torch.ones(2), "factor": 2.0}
    counter = torch.zeros(())
    replay, (result, _) = StandIn().capture(lambda: (held["buffer"] * held["factor"], counter.add_(1)))
    assert result.isnan().all() and counter == 0  # nothing has run
    held["buffer"].fill_(3)
    held.update(buffer=torch.zeros(2), factor=5.0)
    replay()
    assert result.tolist() == [6, 6] and counter == 1


def test_the_stand_in_spoils_another_graphs_result():
    recorder, buffer = StandIn(), torch.ones(2)
    (first, result), (second, _) = recorder.capture(buffer.neg), recorder.capture(buffer.exp)
    first()
    assert result.tolist() == [-1, -1]
    second()
    assert result.isnan().all()


TRANSFERS = {
    "item": lambda values: values[0].item(),
    "branch": lambda values: bool(values.any()),
    "tolist": lambda values: values.tolist(),
    "mask": lambda values: values[values > 0],
    "upload": lambda values: values + torch.tensor([1.0, 2.0]),
}


@pytest.mark.parametrize("name", TRANSFERS)
def test_the_stand_in_refuses_transfers(name):
    values = torch.ones(2)
    with pytest.raises(RuntimeError, match="not permitted during a capture"):
        StandIn().capture(lambda: TRANSFERS[name](values))


def test_the_stand_in_catches_an_input_that_has_no_buffer(recorder, monkeypatch):
    swapped = decode.AttentionMetadata.swapped

    def forgetful(metadata, swap):
        return replace(swapped(replace(metadata, rotary=None), swap), rotary=metadata.rotary)

    monkeypatch.setattr(decode.AttentionMetadata, "swapped", forgetful)
    assert not Case().agrees()


def test_the_stand_in_catches_a_store_that_has_moved(recorder, monkeypatch):
    monkeypatch.setattr(graphs, "_key", lambda step, inputs, taps: "the same")
    case = Case()
    assert case.agrees()
    case.stores.release()
    case.batch = tiny.inputs(case.processor, tiny.QUESTIONS[1:2])
    assert not case.agrees()


# Results


def test_a_batch_equals_stock(family, recorder, complaints):
    case = Case(family, rows=3)
    output = mm.generate(case.model, **case.batch, runtime="graphs", return_dict_in_generate=True, **OPTIONS)
    assert torch.equal(output.sequences, case.model.generate(**case.batch, max_new_tokens=8, eos_token_id=None))
    assert output.stats[0].runtime == "tuned/graphs"
    assert (recorder.captures, recorder.replays, complaints()) == (1, 7, [])


@pytest.mark.parametrize(
    "options",
    [{"methods": "vcd", "do_sample": True}, {"methods": "deco"}, {"num_beams": 3}, {"methods": "vcd+fastv+deco"}],
    ids=str,
)
def test_methods(options, recorder, complaints):
    assert Case(rows=2).agrees(**options)
    assert recorder.replays >= 7 and not complaints()


def test_a_sliding_window(recorder, complaints):
    assert Case("llava_next").agrees()
    assert recorder.replays == 7 and not complaints()


def test_draft_trees(recorder, complaints):
    case, options = Case(rows=2), {"max_new_tokens": 16, "seed": [1, 2]}
    expected = case.tokens("tuned", methods="vcd", **options)
    oracle = Oracle(dict(zip((1, 2), slow.new_tokens(torch.tensor(expected), case.batch), strict=True)))
    assert case.tokens(methods=["vcd", oracle], **options) == expected
    assert 1 < recorder.captures < recorder.replays < 15 and not complaints()


def test_mixed_requests_that_come_and_go(recorder, complaints):
    vlm = mm.wrap(*tiny.build("llava"))
    requests = [
        vlm.request(*tiny.QUESTIONS[at % 4], **{"max_new_tokens": 5 + at, "seed": at, **NEVER_ENDS, **own})
        for at, own in enumerate(MIXED)
    ]
    expected = [output.tokens for output in finished(mm.Engine(vlm), requests)]
    for budget in ({"max_requests": 3}, {"cache_bytes": 12e5, "prefill_tokens": 32}):
        outputs = finished(mm.Engine(vlm, mm.EngineConfig(runtime="graphs", **budget)), requests)
        assert [output.error or output.tokens for output in outputs] == expected
    assert recorder.replays > 2 * recorder.captures and not complaints()


def test_a_cache_that_grows(recorder, monkeypatch):
    monkeypatch.setattr("mmdecode.runner.kv_cache._STATIC_ROOM", 1)
    monkeypatch.setattr("mmdecode.runner.kv_cache._FORESEEN", 1)
    assert Case().agrees(max_new_tokens=40)
    assert recorder.captures == 2


def test_what_outlives_a_step_is_not_overwritten(recorder):
    vlm = mm.wrap(*tiny.build("llava"))
    prompt, params = vlm.prompt(*tiny.QUESTIONS[0]), mm.SamplingParams(max_new_tokens=6)

    def logits(runtime):
        request = mm.Request(prompt, params, annotate=lambda choice: choice.logits)  # a view of the step's output
        (output,) = mm.Engine(vlm, mm.EngineConfig(runtime=runtime)).run([request])
        return torch.stack(output.notes)

    torch.testing.assert_close(logits("graphs"), logits("portable"), atol=1e-4, rtol=0)


class Damp(mm.Intervention):
    def layers(self, depth):
        return [1]

    def edit_hidden(self, hidden, site):
        return hidden / 2


@pytest.mark.parametrize("methods", ["opera:beams=2,candidates=2", Damp()], ids=["watched", "edited"])
def test_watched_and_edited_steps_are_eager(methods, recorder):
    assert Case().agrees(methods=methods)
    assert not recorder.captures


def test_a_large_step_is_eager(recorder, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_TOKENS", 1)
    assert Case(rows=2).agrees()
    assert not recorder.captures


# What lasts


def test_later_calls_capture_nothing(recorder):
    case = Case()
    with torch.inference_mode():  # what it leaves behind must serve a call outside it
        case.tokens()
    case.batch = tiny.inputs(case.processor, tiny.QUESTIONS[1:2])
    assert case.agrees()
    vlm = mm.wrap(case.model, case.processor)
    assert (
        vlm.ask(*tiny.QUESTIONS[3], runtime="graphs", **OPTIONS).tokens == vlm.ask(*tiny.QUESTIONS[3], **OPTIONS).tokens
    )
    assert (recorder.captures, len(case.stores.idle)) == (1, 1)


def test_a_store_comes_back_clean(recorder):
    case = Case()
    expected = case.tokens()
    case.stores.idle[0].fill_(torch.nan)
    assert case.tokens() == expected


def _edit_in_place(layer):
    layer.mlp.down_proj.weight.data.mul_(-3)


def _replace_data(layer):
    layer.mlp.down_proj.weight.data = -3 * layer.mlp.down_proj.weight.data


def _rescale(layer):
    layer.self_attn.scaling *= 9


@pytest.mark.parametrize(("change", "captures"), [(_edit_in_place, 1), (_replace_data, 2), (_rescale, 2)])
def test_a_changed_model_is_noticed(change, captures, recorder):
    case = Case()
    before = case.tokens()
    change(case.model.model.language_model.layers[1])
    assert before != case.tokens() == case.tokens("portable")
    assert recorder.captures == captures


def test_two_threads(recorder, complaints):
    case, barrier = Case(), Barrier(2, timeout=60)
    batches = [tiny.inputs(case.processor, [question]) for question in tiny.QUESTIONS[:2]]

    def in_step(ids, scores):
        barrier.wait()
        return scores

    def generate(batch, **options):
        return mm.generate(case.model, **batch, **OPTIONS, **options).tolist()

    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda batch: generate(batch, runtime="graphs", logits_processor=[in_step]), batches * 2)
        assert list(results) == [generate(batch) for batch in batches] * 2
    assert (recorder.captures, len(case.stores.idle), complaints()) == (2, 2, [])


def test_an_abandoned_engine_gives_its_store_back(recorder):
    case = Case()
    vlm = mm.wrap(case.model, case.processor)
    engine = mm.Engine(vlm, mm.EngineConfig(runtime="graphs"))
    engine.add(vlm.request(*tiny.QUESTIONS[0], **OPTIONS))
    engine.step(), engine.step()
    assert not case.stores.idle
    del engine
    gc.collect()
    assert len(case.stores.idle) == 1


def test_what_lasts_is_bounded(recorder, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    case = Case()
    case.tokens()
    lane = case.stores.idle[0].nbytes
    monkeypatch.setattr(stores, "free_memory", lambda device: 7 * lane - sum(own.nbytes for own in case.stores.idle))
    for rows in (2, 4):
        case.batch = tiny.inputs(case.processor, tiny.QUESTIONS[:rows])
        assert case.agrees()
    known = graphs.of(case.model.lm_head)
    assert (recorder.captures, len(known)) == (3, 2)
    assert sorted(own.nbytes for own in case.stores.idle) == [lane, 2 * lane]  # four lanes are more than half
    graphs.release()
    assert not len(known) and not case.stores.idle


def test_idle_stores_give_way_to_a_new_one(monkeypatch):
    lasting, holder, like = LastingStores(), Oracle({}), torch.zeros(1)
    lasting.give_back(lasting.borrow(holder, like, (4,)))

    def cramped(tensor, shape):
        if lasting.idle:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.empty(shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", cramped)
    assert lasting.borrow(holder, like, (8,)).tolist() == [0] * 8


def test_nothing_outlives_the_model(recorder):
    case = Case()
    case.tokens()
    held = [weakref.ref(own) for own in (case.model, case.stores, graphs.of(case.model.lm_head))]
    del case
    gc.collect()
    assert [own() for own in held] == [None] * 3


# Failures


class Refusing(StandIn):
    def capture(self, work):
        self.captures += 1
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSome advice.")


class Forgetful(StandIn):
    """Its graphs do not write to the cache."""

    def capture(self, work):
        replay, result = super().capture(work)
        (recording,) = (cell.cell_contents for cell in replay.__closure__ if hasattr(cell.cell_contents, "kernels"))
        recording.kernels = [own for own in recording.kernels if own[0].overloadpacket != torch.ops.aten.index_put_]
        return replay, result


@pytest.mark.parametrize(("kind", "cause"), [(Refusing, "stream is capturing"), (Forgetful, "other results")])
def test_a_failed_graph_is_logged_once_and_eager_runs(kind, cause, complaints):
    case = Case()
    with standing_in(kind()) as recorder:
        assert case.agrees() and case.agrees(methods="vcd")
        assert mm.wrap(case.model, case.processor).adapter.runtime("graphs").name == "tuned/graphs-failed"
    (line,) = complaints()
    assert cause in line and "eagerly" in line and "\n" not in line
    assert recorder.captures == 1


def test_refusals():
    case = Case()
    with pytest.raises(UnsupportedError, match="needs a CUDA device, not cpu"):
        case.tokens()
    with pytest.raises(UnsupportedError, match="Leave out one"):
        case.tokens(compile=True)
    decoder = case.model.model.language_model
    for module, reason in ((decoder.norm, "a replay would skip"), (decoder.layers[0].mlp, "has hooks")):
        module.register_forward_hook(lambda *given: None)
        with standing_in(), pytest.raises(UnsupportedError, match=reason):
            case.tokens()


class FakeCuda:
    """Notes the calls that `CudaRecorder` makes to `torch.cuda`. CUDA rejects the captures numbered in `rejects`."""

    def __init__(self, monkeypatch, rejects=()):
        self.calls, self.rejects, self.current = [], rejects, "caller"
        self.ends = 0
        for name in ("Stream", "current_stream", "CUDAGraph"):
            monkeypatch.setattr(torch.cuda, name, lambda *given, **named: self)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: "shared")
        monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
        monkeypatch.setattr(torch.cuda, "stream", self.on_side_stream)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_pool, raising=False)

    @contextmanager
    def on_side_stream(self, stream):
        self.current = "side"
        try:
            yield
        finally:
            self.current = "caller"

    def wait_stream(self, other):
        pass

    def replay(self):
        pass

    def end_pool(self, device, pool):
        self.calls.append(f"leave {pool}")

    def capture_begin(self, pool, capture_error_mode):
        assert (self.current, capture_error_mode) == ("side", "thread_local")
        self.calls.append(f"begin {pool}")

    def capture_end(self):
        self.calls.append("end")
        self.ends += 1
        if self.ends in self.rejects:
            raise RuntimeError("a previous error during capture")


@pytest.mark.parametrize("rejects", [(), (2,)], ids=["an error in Python", "an error in CUDA"])
def test_a_failed_capture_is_ended_and_keeps_its_cause(rejects, monkeypatch):
    cuda = FakeCuda(monkeypatch, rejects)
    recorder = capture.CudaRecorder(torch.device("cpu"))
    with recorder.turn(), pytest.raises(ZeroDivisionError):
        recorder.capture(lambda: 1 / 0)
    recovery = ["leave shared", "begin None", "end"] if rejects else []
    assert (cuda.calls, cuda.current) == (["begin shared", "end"] * 2 + recovery, "caller")
    assert recorder.capture(lambda: 5)[1] == 5
