"""The generic runner leans on transformers' own generation steps and caches, which change between releases."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers as tf

import mmdecode as mm
from mmdecode.adapters.generic import GenericAdapter
from tests.support import tiny
from tests.versions.releases import excuse, require_family
from tests.zoo import sweep

# A two-way prefix, tiles, convolutions, cross-attention, a wrapped generate, recurrence.
KINDS = ["paligemma", "aya_vision", "lfm2_vl", "mllama", "blip-2", "qwen3_5"]


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_stock_and_takes_the_guides(kind):
    require_family(kind)
    excuse(kind == "lfm2_vl" and not hasattr(tf, "Lfm2VlImageProcessor"), "its image processor has another name")
    assert sweep.examine(kind).remarks == (["Refuses `mm.decoder`."] if kind == "blip-2" else [])


def test_requests_keep_their_own_positions_where_the_model_would_remember_them():
    own, questions = tiny.vlm("qwen2_vl"), list(tiny.QUESTIONS)
    generic = mm.wrap(GenericAdapter(own.model, own.processor))
    ours, expected = (vlm.ask_many(questions, methods="m3id", max_new_tokens=6) for vlm in (generic, own))
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in expected]


@pytest.mark.parametrize("runtime", ["auto", "generic"])
def test_threads_may_share_a_model(runtime):
    """LLaVA reads a state from inside its encoder, for which the first releases patch the layers."""
    vlm, questions = mm.wrap(*tiny.build("llava")), tiny.QUESTIONS[:3] * 3

    def tokens(question):
        return vlm.ask(*question, methods="deco", runtime=runtime, max_new_tokens=2).tokens

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(tokens, questions)] == [*map(tokens, questions)]
