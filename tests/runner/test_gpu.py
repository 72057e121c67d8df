"""The open engine on a GPU. In float32, each result equals stock's or its own solo run."""

import pytest
import torch

import mmdecode as mm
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
