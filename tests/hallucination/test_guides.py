"""Every guide against its slow version, under every search."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import mmdecode as mm
from mmdecode.core import noise
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.utils.images import open_image
from tests.hallucination import reference
from tests.hallucination.reference import RULES, SEED
from tests.support import slow, tiny
from tests.support.drafters import Oracle

CORE = ["vcd", "ritual:transform=vflip", "deco"]
OTHERS = ["ritual+vcd", "savcd:distortion=crop", "damro:top_k=3", "revisit:layers=1/3/4+dola+deco+fastv"]
on_llava = pytest.mark.parametrize("family", ["llava"])


def decode(case, methods, count, **options):
    """Our tokens, the scores that each was chosen from, and the model's own logits."""
    options |= dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits"), True)
    output = mm.generate(
        case.model, **case.inputs, methods=methods, seed=SEED, processor=case.processor, max_new_tokens=count, **options
    )
    tokens = output.sequences[0, case.inputs["input_ids"].shape[1] :].tolist()
    return tokens, torch.cat(output.scores), torch.cat(output.logits)


def agrees(case, methods, rule, count, tolerance=1e-3):
    """Check the scores at every step, and that the model alone would have chosen otherwise at some."""
    tokens, scores, logits = decode(case, methods, count, eos_token_id=None)
    expected = rule(case)(tokens[:-1])
    assert_close(scores, expected, atol=tolerance, rtol=1e-3)
    assert tokens == expected.argmax(-1).tolist() != logits.argmax(-1).tolist()


@pytest.mark.parametrize("methods", RULES)
def test_greedy_equals_the_slow_version(case, methods):
    agrees(case, methods, RULES[methods], 24)


@pytest.mark.parametrize("methods", CORE)
@pytest.mark.parametrize("family", sorted(tiny.BUILDERS))
def test_the_core_equals_the_slow_version_on_every_family(family, methods):
    """From the raw image, which the processor resizes and cuts into tiles."""
    case = reference.Case(*tiny.shared(family), tiny.picture(0, (64, 48)), "What?")
    options = {"seed": SEED, "max_new_tokens": 24, "eos_token_id": None, "explain": True}
    answer = tiny.vlm(family).ask(case.image, case.text, methods=methods, **options)
    chances, tokens = RULES[methods](case)(answer.tokens[:-1]).softmax(-1).max(-1)
    assert answer.tokens == tokens.tolist()
    assert [token.probability for token in answer.explanation] == pytest.approx(chances.tolist(), abs=1e-3)
    assert any(token.overridden for token in answer.explanation)


@pytest.mark.parametrize("methods", CORE)
def test_greedy_equals_the_slow_version_on_real_weights(smolvlm, photos, methods):
    image, options = open_image(photos[0]).resize((512, 512)), (("size", {"longest_edge": 512}),)
    real = reference.Case(smolvlm.model, smolvlm.processor, image, "Describe this image in detail.", options)
    rule = partial(reference.deco, layers=range(19, 27)) if methods == "deco" else RULES[methods]
    with FastOperators():  # only for the test's running time
        agrees(real, methods, rule, 40, tolerance=5e-3)


@on_llava
@pytest.mark.parametrize("methods", RULES)
def test_sampling_draws_from_the_slow_version(case, methods):
    tokens, *_ = decode(case, methods, 12, do_sample=True, temperature=0.7, top_k=0)
    expected = RULES[methods](case)(tokens[:-1]) / 0.7
    keys = [noise.derive(SEED, position) for position in range(len(tokens))]
    assert tokens == (expected + noise.gumbel(keys, expected.shape[1], expected.device)).argmax(-1).tolist()


@on_llava
@pytest.mark.parametrize("methods", RULES)
def test_beam_search_equals_stock_on_the_slow_version(case, methods):
    rule, length = RULES[methods](case), case.inputs["input_ids"].shape[1]

    def replace_scores(ids, scores):
        return torch.stack([rule(row[length:].tolist())[-1] for row in ids]).log_softmax(-1)

    stock = case.model.generate(**case.inputs, logits_processor=[replace_scores], num_beams=2, max_new_tokens=5)
    assert decode(case, methods, 5, num_beams=2)[0] == stock[0, length:].tolist()


def test_the_noised_branch_still_differs_at_late_steps(case):
    """A branch that shared the main cache would contrast the first token only."""
    tokens, scores, _ = decode(case, "vcd:beta=0", 40, eos_token_id=None)
    change = (scores - case.logits(tokens[:-1])).abs().amax(-1)
    assert len(change) == 40
    assert change.min() > 0.02


@pytest.mark.parametrize("methods", [*(spec for spec in RULES if "=" not in spec or "length" in spec), *OTHERS])
def test_batches_and_drafts_change_nothing(family, methods):
    model, processor = tiny.shared(family)
    seeds, batch = [3, 4, 5, 6], tiny.inputs(processor, tiny.QUESTIONS)
    run = partial(mm.generate, model, processor=processor, max_new_tokens=16, do_sample=True, top_k=0)
    alone = {}
    for seed, question in zip(seeds, tiny.QUESTIONS, strict=True):
        inputs = tiny.inputs(processor, [question])
        (alone[seed],) = slow.new_tokens(run(**inputs, methods=methods, seed=seed), inputs)
    output = run(**batch, methods=[methods, mm.NGram(), Oracle(alone)], seed=seeds, return_dict_in_generate=True)
    assert slow.new_tokens(output.sequences, batch) == list(alone.values())
    assert sum(stats.passes for stats in output.stats) < sum(
        len(tokens) + stats.counts.get("side_passes", 0)
        for tokens, stats in zip(alone.values(), output.stats, strict=True)
    )


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_damro_equals_the_slow_version(case):
    agrees(case, "damro:top_k=2", reference.damro, 24)


@pytest.mark.parametrize("methods", ["vcd:alpha=0", "ritual:alpha=0", "deco:alpha=0", "m3id:rate=0", "icd:alpha=0"])
def test_neutral_settings_equal_stock(family, methods):
    model, processor = tiny.shared(family)
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    ours = mm.generate(model, **batch, methods=methods, processor=processor, max_new_tokens=12)
    assert torch.equal(ours, model.generate(**batch, max_new_tokens=12))
