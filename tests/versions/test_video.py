"""Video processors and positions change between releases."""

import pytest
import torch

import mmdecode as mm
from tests.support import tiny
from tests.support.videos import FAMILIES, scenes, steps, stock_inputs
from tests.versions.releases import require_family

FIRST = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_video_equals_stock_and_takes_the_methods(family):
    """Older releases place a video rightly only if it has whole seconds to a pair, and fewer steps than columns."""
    require_family(family)
    vlm, video = tiny.vlm(family), scenes(1, 2, 3, 4, fps=2, size=(48, 16))
    inputs = stock_inputs(vlm.processor, [([video], "What?")])
    stock = vlm.model.generate(**inputs, **FIRST)
    torch.testing.assert_close(mm.generate(vlm, **inputs, **FIRST).logits, stock.logits, atol=1e-4, rtol=0)
    assert list(vlm.prompt(video, "What?").ids) == inputs["input_ids"][0].tolist()
    assert vlm.ask(video, "What?", max_new_tokens=1).tokens == stock.sequences[0, -1:].tolist()

    media = [steps(family, 1, 1, 2, 3), tiny.picture(0), scenes(4)]
    answer = vlm.ask(media, methods="framedrop+fastvid:keep=0.75+tcd:stride=2", max_new_tokens=2)
    assert answer.stats.counts == {"frames_dropped": 1, "frames": 4}
