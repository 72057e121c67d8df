"""PAI, VISTA, ONLY and IAVA, which edit or read what happens inside the decoder."""

from dataclasses import dataclass
from functools import partial
from math import inf
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import mmdecode as mm
from mmdecode.hallucination.only import entropy_ratios, text_leaning
from mmdecode.hallucination.vista import steered
from mmdecode.runner.portable import Portable
from tests.hallucination import inside
from tests.hallucination.test_examples import Z, close, with_branch
from tests.hallucination.test_guides import decode
from tests.support import tiny
from tests.support.drafters import Oracle

RULES = {
    "pai:blocks=1-3": inside.pai,
    "vista:strength=0.1,states=2/3": inside.vista,
    "only:gamma=1.4": partial(inside.only, gamma=1.4),
}
ALL = [*RULES, "iava"]
# Tiles, three-axis positions with features added per layer, windows and extra norms, more norms, experts.
UNLIKE = ["llava", "idefics3", "qwen3_vl", "gemma3", "glm4v", "qwen3_vl_moe"]


def agrees(case, methods, rule, count):
    """Check the scores at every step, and that the unedited model would have chosen otherwise at some."""
    tokens, scores, _ = decode(case, methods, count, eos_token_id=None)
    expected = rule(case)(tokens[:-1])
    assert_close(scores, expected, atol=1e-3, rtol=1e-3)
    assert tokens == expected.argmax(-1).tolist() != case.logits(tokens[:-1]).argmax(-1).tolist()


def test_pai_example():
    site = SimpleNamespace(visual=torch.tensor([False, True, True, False]))
    scores = torch.tensor([[[2, 1, -1, 0.5]]])
    close(mm.PAI().edit_scores(scores, site)[0], [2, 1.5, -0.5, 0.5])
    masses = [float(mm.PAI().edit_scores(own, site).softmax(-1)[0, 0, 1:3].sum()) for own in (scores, scores - 4)]
    assert masses == pytest.approx([0.360203, 0.648362], abs=1e-5)
    close(with_branch(mm.PAI(), [2.5, 0.5, 0, -4, -1]), [1.95, 1.6, 0.55, -inf, -inf])
    assert list(mm.PAI().layers(32)) == list(range(2, 32))


def test_vista_example():
    close(steered(torch.tensor([[3.0, 4]]), torch.tensor([-1.0, 0]), 0.17), [1.896766, 4.626260])
    states = {1: torch.tensor([[1.0, 0, 0, 4, 0]]), 2: torch.tensor([[0.5, 2.5, 1, 0, -1]])}
    evidence = SimpleNamespace(logits=Z, hidden=states.get, runtime=SimpleNamespace(depth=3, head=lambda state: state))
    close(mm.VISTA(states=[1, 2], norm=False).guide(Z, evidence), [1.625, 1.425, 0.5, 0.25, -0.85])
    assert list(mm.VISTA().taps(32)) == list(range(26, 32))


def test_only_example():
    rows = [[0.2, 0.1, 0.1, 0.4, 0.02, 0.03, 0.05, 0.1], [0.2, 0.3, 0.02, 0.08, 0.07, 0.08, 0.09, 0.16]]
    arguments = torch.tensor(rows)[:, None], torch.arange(8) >= 4, torch.ones(1, 8, dtype=torch.bool)
    assert entropy_ratios(*arguments)[1].flatten().tolist() == pytest.approx([0.673185, 0.457661], abs=1e-5)
    assert_close(text_leaning(*arguments)[:, 0], torch.tensor([[0.2, 0.1, 0.1, 0, 0.02, 0.03, 0.05, 0], [0] * 8]))
    close(mm.ONLY().combine(Z, Z, torch.tensor([[1.9, 1.6, 0.5, -0.5, -1]])), [7.7, 6.3, 2, -inf, -inf])
    close(mm.ONLY().combine(Z, Z, torch.tensor([[2.5, 0.5, 0, -4, -1]])), [1.5, 2.5, 1, -inf, -inf])


def test_iava_example():
    general, asked = torch.tensor([[0.30, 0.25, 0.05, 0.20, 0.10, 0.10], [0.10, 0.30, 0.02, 0.15, 0.23, 0.20]])
    assert mm.IAVA().irrelevant(general, asked) == [0, 3]
    assert mm.IAVA(deviations=1).irrelevant(general, asked) == [0]


@pytest.mark.parametrize("methods", RULES)
@pytest.mark.parametrize("family", UNLIKE)
def test_greedy_equals_the_slow_version(family, methods):
    agrees(inside.eager_case(family), methods, RULES[methods], 24)


def test_vista_without_the_norm():
    agrees(inside.eager_case("llava"), "vista:strength=0.1,states=2/3,norm=false", partial(inside.vista, norm=False), 8)


def test_only_takes_both_cases():
    distances = []
    agrees(inside.eager_case("llava"), "only:gamma=1.4", partial(inside.only, gamma=1.4, distances=distances), 24)
    assert min(distances) < 1.4 < max(distances)


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_iava_equals_the_slow_version(family):
    agrees(inside.eager_case(family), "iava", inside.iava, 12)


def test_iava_has_nothing_to_contrast_under_its_own_instruction():
    ask = partial(tiny.vlm("llava").ask, tiny.picture(0), mm.IAVA().instruction, max_new_tokens=8)
    answer = ask(methods="iava")
    assert answer.tokens == ask().tokens
    assert answer.stats.counts == {"iava_tokens": 0}


@pytest.mark.parametrize("methods", RULES)
def test_beam_search_equals_stock_on_the_slow_version(methods):
    case = inside.eager_case("llava")
    rule, length = RULES[methods](case), case.inputs["input_ids"].shape[1]

    def replace_scores(ids, scores):
        return torch.stack([rule(row[length:].tolist())[-1] for row in ids]).log_softmax(-1)

    stock = case.model.generate(**case.inputs, logits_processor=[replace_scores], num_beams=2, max_new_tokens=4)
    assert decode(case, methods, 4, num_beams=2)[0] == stock[0, length:].tolist()


@pytest.mark.parametrize(
    "methods", ["pai:alpha=0,gamma=1,beta=0", "vista:strength=0,gamma=0", "only:alpha=0,contrast=0", "iava:alpha=0"]
)
def test_neutral_settings_equal_stock(methods):
    model, processor = tiny.shared("llava")
    batch = tiny.inputs(processor, tiny.QUESTIONS)
    ours = mm.generate(model, **batch, methods=methods, processor=processor, max_new_tokens=8)
    assert torch.equal(ours, model.generate(**batch, max_new_tokens=8))


@pytest.mark.parametrize("others", ["vcd", "fastv:layer=1+cntp:trials=2"])
def test_neighbours_chunks_and_preemption_change_nothing(others):
    """Requests with different methods share their passes, and some share their image's keys."""
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 40, "min_new_tokens": 40, "temperature": 1.0, "seed": 0}
    sets = [f"{methods}+{others}" for methods in (*ALL, "+".join(RULES))]
    requests = [vlm.request(*tiny.QUESTIONS[0], methods=own, tag=own, **options) for own in sets]
    config = mm.EngineConfig(prefill_tokens=20, cache_bytes=330_000)
    outputs = {output.tag: output for output in mm.Engine(vlm, config).run(requests)}
    assert any(output.stats.preemptions for output in outputs.values())
    for own in sets:
        assert outputs[own].tokens == vlm.ask(*tiny.QUESTIONS[0], methods=own, **options).tokens


@pytest.mark.parametrize("methods", ALL)
def test_the_runtimes_agree_with_drafts_and_leave_no_hook(methods):
    vlm = tiny.vlm("llava")
    ask = partial(vlm.ask, *tiny.QUESTIONS[0], max_new_tokens=12, seed=0)
    tuned = ask(methods=methods)
    portable = ask(methods=[methods, Oracle({0: tuned.tokens})], runtime="portable")
    assert portable.tokens == tuned.tokens
    assert portable.stats.passes < tuned.stats.passes
    assert mm.Engine(vlm).runner.runtime.name.startswith("tuned")  # which a hook would rule out


@dataclass(frozen=True)
class HalveMLP(mm.Intervention):
    edits_prompt = False

    def edit_mlp(self, output, site):
        return output / 2


@pytest.mark.parametrize("method", [HalveMLP(), mm.VISTA(), mm.ONLY()], ids=lambda method: method.name)
def test_a_runtime_that_hides_its_layers_parts_refuses(method):
    vlm = tiny.vlm("llava")
    runtime = Portable(vlm.adapter.runtime().stack)
    runtime.has_parts = False
    with pytest.raises(mm.MMDecodeError, match=f"{method.name} needs layers whose MLP"):
        vlm.ask(tiny.picture(0), methods=method, runtime=runtime)


def test_a_reading_of_the_wrong_shape_fails_its_request():
    class Sloppy(mm.Intervention):
        def read_attention(self, weights, values, site):
            return weights

    with pytest.raises(mm.MMDecodeError, match=r"Sloppy.read_attention must return"):
        tiny.vlm("llava").ask(tiny.picture(0), methods=Sloppy())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pai:gamma=0.5", "gamma must be"),
        ("pai:blocks=4", "outside this model's"),
        ("vista:states=4", "states must be between"),
        ("only:layer=4", "outside this model's"),
        ("iava:share=2", "share must be"),
    ],
)
def test_bad_settings_are_refused(spec, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        tiny.vlm("llava").ask_many([], methods=spec)


def test_controls_keep_only_the_cut_off():
    assert mm.PAI().controls() == [mm.Ablation("pai:alpha=0,gamma=1", mm.PAI(0, 1), 0.1)]
    assert mm.ONLY().controls() == [mm.Ablation("only:alpha=0,contrast=0", mm.ONLY(0, 0), 0.1), mm.Sharpening(4)]
    assert mm.IAVA().controls() == [mm.Ablation("iava:alpha=0", mm.IAVA(0), 0.1)]
    assert mm.VISTA().controls() == [mm.Ablation("vista:strength=0", mm.VISTA(0), label="no steering")]
