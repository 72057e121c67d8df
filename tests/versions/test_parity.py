"""Every adapter against stock, quickly enough to be run on each supported release of transformers and torch."""

import inspect
from dataclasses import dataclass, replace
from functools import cache, cached_property

import pytest
import torch

import mmdecode as mm
from tests.support import slow, tiny
from tests.versions.releases import NEWEST, RELEASE, require_family

LENGTH = {"max_new_tokens": 4, "min_new_tokens": 4}
LOGITS = {**LENGTH, "return_dict_in_generate": True, "output_logits": True}
RECURRENT = {"qwen3_5", "qwen3_5_moe"}
CLASS_TOKENS = {"llava", "llava_next", "internvl"}
# As in the published models, the window is wider than an image.
CHANGES = {"gemma3": {"window": 20}}


@dataclass
class Case:
    name: str
    model: object
    processor: object

    @cached_property
    def vlm(self):
        return mm.wrap(self.model, self.processor)

    @cached_property
    def batch(self):
        questions = tiny.questions(self.name)
        return tiny.inputs(self.processor, questions[2:3] if self.stock_counts_padding else questions)

    @property
    def stock_counts_padding(self):
        """The first releases scale Ministral 3's queries by their place in the cache, so only one row can be right."""
        if self.name != "ministral3" or RELEASE >= NEWEST:
            return False
        return "cache_position" in inspect.signature(self.vlm.adapter.decoder.layers[0].self_attn.forward).parameters

    @cached_property
    def stock(self):
        return self.model.generate(**self.batch, **LOGITS)

    @cached_property
    def single(self):
        return tiny.inputs(self.processor)

    @cached_property
    def stock_single(self):
        return self.model.generate(**self.single, **LENGTH)


@cache
def built(name):
    return Case(name, *tiny.build(name, **CHANGES.get(name, {})))


@pytest.fixture(params=sorted(tiny.EVERY_BUILDER))
def case(request):
    require_family(request.param)
    return built(request.param)


def assert_equal_outputs(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-3, rtol=1e-4)


def test_a_padded_batch(case):
    ran = []
    for runtime in ("auto", "portable", "generic"):
        if runtime not in ran and (runtime == "auto" or case.name not in RECURRENT):
            ours = mm.generate(case.model, **case.batch, **LOGITS, runtime=runtime)
            assert_equal_outputs(ours, case.stock)
            ran.append(ours.stats[0].runtime.partition("/")[0])
    assert ran[-2:] == (["generic"] if case.name in RECURRENT else ["portable", "generic"])


def test_drafts(case):
    drafted = mm.generate(case.model, **case.single, methods="ngram:nodes=4", **LENGTH)
    assert torch.equal(drafted, case.stock_single)


def test_beams(case):
    options = {**case.single, "num_beams": 2, "max_new_tokens": 3}
    assert torch.equal(mm.generate(case.model, **options), case.model.generate(**options))


def test_the_decoder_route(case):
    if case.name == "instructblip":  # its own `generate` hides the prompt from a custom loop
        with pytest.raises(mm.MMDecodeError, match=r"mm\.generate"):
            case.model.generate(**case.single, **LENGTH, custom_generate=mm.decoder())
    else:
        assert torch.equal(
            case.model.generate(**case.batch, **LENGTH, custom_generate=mm.decoder()), case.stock.sequences
        )


def test_asking(case):
    assert [case.vlm.ask(*tiny.QUESTIONS[0], **LENGTH).tokens] == slow.new_tokens(case.stock_single, case.single)


def test_methods_that_look_into_the_encoder(case):
    options = {"methods": "damro+visionzip:keep=0.5", "max_new_tokens": 1}
    if case.name == "instructblip":
        with pytest.raises(mm.MMDecodeError, match="vision encoder's attention"):
            case.vlm.ask(*tiny.QUESTIONS[0], **options)
        return
    assert case.vlm.adapter.has_cls == (case.name in CLASS_TOKENS)
    placeholders = int((case.single["input_ids"] == case.vlm.adapter.image_token).sum())
    kept = case.vlm.ask(*tiny.QUESTIONS[0], **options).stats.visual_tokens_kept
    assert placeholders / 3 < kept <= (placeholders + 1) / 2


def test_a_gemma_whose_window_is_narrower_than_an_image():
    """Releases differ on what its tokens see."""
    case = Case("gemma3", *tiny.shared("gemma3"))
    assert_equal_outputs(mm.generate(case.model, **case.batch, **LOGITS), case.stock)


@torch.no_grad()
def test_the_approximate_encoder_comes_close(case):
    exact = case.vlm.adapter
    if exact.encoder_obstacle:
        pytest.skip(exact.encoder_obstacle)
    (visual,) = case.vlm.prompt(*tiny.QUESTIONS[1]).images
    expected = exact.features(visual).embeds
    for options, keep, most in (({"encoder_precision": "int8"}, None, 0.06), ({}, 0.6, 1.0)):
        ours = mm.wrap(exact, **options).adapter.features(replace(visual, patch_keep=keep)).embeds
        assert 1e-4 < (ours - expected).norm() / expected.norm() < most
