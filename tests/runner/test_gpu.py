"""The open engine and CUDA graphs on a GPU. In float32, each result equals stock's or its own solo run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mmdecode as mm
from mmdecode.checking.device import arithmetic
from mmdecode.runner import capture, graphs, tuned
from mmdecode.runner.stores import LastingStores
from tests.engine.test_engine import MIXED, NEVER_ENDS, finished
from tests.support import tiny

pytestmark = pytest.mark.gpu


def on_gpu(name, dtype=torch.float32, **changes):
    model, processor = tiny.build(name, **changes)
    return mm.wrap(model.to("cuda", dtype), processor)


@pytest.mark.parametrize("runtime", ["auto", "generic"])
@pytest.mark.parametrize("name", sorted(tiny.BUILDERS))
def test_every_family_equals_stock(name, runtime):
    vlm = on_gpu(name)
    batch = tiny.inputs(vlm.processor, tiny.questions(name)).to("cuda")
    stock = vlm.model.generate(**batch, max_new_tokens=12)
    assert torch.equal(mm.generate(vlm.model, **batch, max_new_tokens=12, runtime=runtime), stock)


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "gemma3"])
def test_mixed_requests_in_chunks_and_preempted(name):
    vlm = on_gpu(name)
    asked = [
        (tiny.QUESTIONS[at % 4], {"max_new_tokens": 8, "seed": at, **NEVER_ENDS, **own}) for at, own in enumerate(MIXED)
    ]
    alone = [vlm.ask(*question, **options).tokens for question, options in asked]
    requests = [vlm.request(*question, **options) for question, options in asked]
    for config in (mm.EngineConfig(), mm.EngineConfig(cache_bytes=4e5, prefill_tokens=16)):
        outputs = finished(mm.Engine(vlm, config), requests)
        assert [output.error or output.tokens for output in outputs] == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_chat_finds_its_last_turn(dtype):
    vlm, options = on_gpu("llava", dtype), {"methods": "vcd", "max_new_tokens": 6, "seed": 0}
    chat = vlm.chat(**options)
    first, second = chat.ask(tiny.picture(0), "What is this?"), chat.ask(None, "Why?")
    assert second.stats.cached_tokens >= first.stats.prompt_tokens
    if dtype == torch.float32:
        assert second.tokens == vlm.ask(None, chat.messages[:-1], **options).tokens


def test_a_long_prompt_takes_no_square_memory():
    vlm, question = on_gpu("llava", torch.bfloat16, max_position_embeddings=40_000), "word " * 3200
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    vlm.ask_many([tiny.picture(0)] * 2, [question, "Hm?"], max_new_tokens=2)
    assert torch.cuda.max_memory_allocated() - before < 16_000**2  # less than one square mask


def test_the_devices_arithmetic():
    assert "wrap" in arithmetic(torch.device("cuda"))


@pytest.mark.parametrize("methods", ["opera:beams=2,candidates=2", "revisit:beta=0.01"])
def test_methods_that_read_the_device_equal_the_cpu(methods):
    question, options = tiny.QUESTIONS[0], {"methods": methods, "max_new_tokens": 8}
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to TF32
        assert on_gpu("llava").ask(*question, **options).tokens == tiny.vlm("llava").ask(*question, **options).tokens


def test_a_plain_step_uses_flash_attention_and_not_cudnn():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no flash attention")
    vlm = on_gpu("llava", torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        vlm.ask(None, "Say something.", max_new_tokens=4, **NEVER_ENDS)
    kernels = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    assert kernels == {"aten::_scaled_dot_product_flash_attention"}
    assert torch.backends.cuda.cudnn_sdp_enabled()


# CUDA graphs

GRAPHED = {"runtime": "graphs", "max_new_tokens": 12, "seed": 0, **NEVER_ENDS}
EAGER = {**GRAPHED, "runtime": "tuned"}


def captured(vlm):
    """How many graphs the model has. All of them have passed their check."""
    known = graphs.of(vlm.model.get_output_embeddings())
    assert not known.has_failed
    return len(known)


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "llava_next", "qwen3_vl"])
def test_graphs_equal_stock_and_last(name):
    vlm = on_gpu(name)
    batch = tiny.inputs(vlm.processor, tiny.questions(name)).to("cuda")
    stock = vlm.model.generate(**batch, max_new_tokens=12, **NEVER_ENDS)
    with torch.inference_mode():
        assert torch.equal(mm.generate(vlm.model, **batch, **GRAPHED), stock)
    count = captured(vlm)
    torch.cuda.empty_cache()
    assert torch.equal(mm.generate(vlm.model, **batch, **GRAPHED), stock)
    assert captured(vlm) == count > 0


def test_graphs_under_mixed_requests():
    vlm = on_gpu("llava")
    requests = [
        vlm.request(*tiny.QUESTIONS[at % 4], **{"max_new_tokens": 8 + at, "seed": at, **NEVER_ENDS, **own})
        for at, own in enumerate([*MIXED, {"methods": "vcd+deco+ngram:nodes=6"}, {"num_beams": 3}])
    ]
    expected = [output.tokens for output in finished(mm.Engine(vlm), requests)]
    outputs = finished(mm.Engine(vlm, mm.EngineConfig(runtime="graphs", max_requests=3)), requests)
    assert [output.error or output.tokens for output in outputs] == expected
    assert captured(vlm) > 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_graphs_in_half_precision_repeat_themselves(dtype):
    vlm = on_gpu("qwen2_5_vl", dtype)
    first, second = (vlm.ask(*tiny.QUESTIONS[0], methods="vcd", **GRAPHED).tokens for _ in range(2))
    assert first == second and captured(vlm) == 1


def test_graphs_follow_changed_weights_and_give_their_memory_back():
    vlm = on_gpu("llava")
    before = vlm.ask(*tiny.QUESTIONS[0], **GRAPHED).tokens
    weight = vlm.model.model.language_model.layers[1].mlp.down_proj.weight
    weight.data = -3 * weight.data
    assert before != vlm.ask(*tiny.QUESTIONS[0], **GRAPHED).tokens == vlm.ask(*tiny.QUESTIONS[0], **EAGER).tokens
    held, idle = torch.cuda.memory_allocated(), sum(store.nbytes for store in LastingStores.of(vlm.model).idle)
    graphs.release()
    assert held - torch.cuda.memory_allocated() >= idle > 0


def test_graphs_in_two_threads_on_two_streams():
    vlm = on_gpu("llava")
    expected = [vlm.ask(*question, **EAGER).tokens for question in tiny.QUESTIONS]

    def ask_all(stream):
        with torch.cuda.stream(stream):
            return [vlm.ask(*question, **GRAPHED).tokens for question in tiny.QUESTIONS]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(ask_all, [torch.cuda.default_stream(), torch.cuda.Stream()])) == [expected] * 2
    assert captured(vlm) >= 2


def test_a_rejected_capture_leaves_the_device_usable(monkeypatch, caplog):
    vlm, norm = on_gpu("llava"), tuned._rms_norm
    expected = vlm.ask(*tiny.QUESTIONS[0], **EAGER).tokens

    def reading(hidden, weight, epsilon):
        hidden.sum().item()
        return norm(hidden, weight, epsilon)

    monkeypatch.setattr(tuned, "_rms_norm", reading)
    monkeypatch.setattr(capture, "_recorders", {})  # with a pool of its own, which the other tests do not need
    assert vlm.ask(*tiny.QUESTIONS[0], **GRAPHED).tokens == expected
    assert sum("A CUDA graph failed" in record.getMessage() for record in caplog.records) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(4, device="cuda").max() < 1
