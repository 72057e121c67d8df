"""The generic runner leans on transformers' own generation steps and caches, which change between releases."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import mmdecode as mm
from tests.support import tiny
from tests.versions.releases import require_family
from tests.zoo import sweep

# A two-way prefix, tiles, convolutions, cross-attention, positions kept on the model, a wrapped generate, recurrence.
KINDS = ["paligemma", "aya_vision", "lfm2_vl", "mllama", "paddleocr_vl", "blip-2", "qwen3_5"]


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_stock_and_takes_the_guides(kind):
    require_family(kind)
    assert sweep.examine(kind).remarks == (["Refuses `mm.decoder`."] if kind == "blip-2" else [])


@pytest.mark.parametrize("runtime", ["auto", "generic"])
def test_threads_may_share_a_model(runtime):
    """LLaVA reads a state from inside its encoder, for which the first releases patch the layers."""
    vlm, questions = mm.wrap(*tiny.build("llava")), tiny.QUESTIONS[:3] * 3

    def tokens(question):
        return vlm.ask(*question, methods="deco", runtime=runtime, max_new_tokens=2).tokens

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(tokens, questions)] == [*map(tokens, questions)]
