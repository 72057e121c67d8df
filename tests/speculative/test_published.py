"""Other people's drafters. Their mistakes would be silent, so every guess's odds are compared with a slow version's."""

import json
import warnings
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import mmdecode as mm
from mmdecode.api import specs
from mmdecode.core import noise
from mmdecode.jobs.set_specs import parse_sets
from mmdecode.speculative import published
from mmdecode.speculative.predicting import Predicting
from tests.speculative import layouts
from tests.speculative.spying import drafts_of
from tests.support import slow, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*hardly ever right")

CASES = [
    ("msd", "llava"),
    ("msd", "qwen2_5_vl"),
    ("vispec", "llava_next"),
    ("vispec", "qwen2_5_vl"),
    ("specforge", "qwen2_5_vl"),
    ("specforge_defaults", "deep"),
    ("angelslim", "qwen3_vl"),
    ("angelslim", "qwen2_5_vl"),
    ("speculators", "qwen3_vl"),
    ("speculators_with_everything", "llava"),
]


@cache
def target(family):
    return tiny.build("llava", num_hidden_layers=8) if family == "deep" else tiny.shared(family)


def assert_drafts_match(drafts, reference, model, batches, temperature):
    assert len(drafts) > 4 and max(len(path) for *_, odds in drafts for path in odds) >= 3
    for seed, tokens, odds in drafts:
        seen = layouts.Seen.of(model, batches[seed], tokens)
        for parent in {path[:-1] for path in odds}:
            scores = reference.after(seen, parent)
            if temperature:
                key = noise.derive(seed, len(tokens) + len(parent))
                scores = scores / temperature + noise.gumbel([key], reference.ids, scores.device)[0]
            chances = (1.4 * scores).softmax(0) * odds.get(parent, 1.0)
            found = {path[-1]: chance for path, chance in odds.items() if path[:-1] == parent}
            best, rows = chances.topk(len(found))
            assert found == pytest.approx(dict(zip(reference.ids[rows].tolist(), best.tolist(), strict=True)), rel=2e-3)


@pytest.mark.parametrize(("layout", "family"), CASES)
def test_drafts_equal_a_slow_forward_pass(layout, family, tmp_path, monkeypatch):
    (model, processor), questions = target(family), tiny.QUESTIONS[1:]
    reference, drafts = getattr(layouts, layout)(tmp_path, model), drafts_of(Predicting, monkeypatch)
    batch, options = tiny.inputs(processor, questions), {"max_new_tokens": 6, "seed": [0, 1, 2]}
    temperature = 0.8 * (family == "qwen2_5_vl")
    options |= {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    drafted = mm.generate(model, **batch, methods=mm.MSD(tmp_path, nodes=15, top_k=2, depth=3), **options)
    assert torch.equal(drafted, mm.generate(model, **batch, **options))
    assert_drafts_match(drafts, reference, model, [tiny.inputs(processor, [own]) for own in questions], temperature)


class Hint(mm.Drafter, mm.Proposer):
    """Knows the answer, so that several tokens are accepted between two drafts."""

    def __init__(self, answer):
        self.answer = answer

    def drafting(self, engine):
        return self

    def draft(self, rows, limit):
        return [
            [mm.Guess(at - 1, token, 1) for at, token in enumerate(self.answer[len(row.tokens) :][:2])] for row in rows
        ]


@pytest.mark.parametrize("layout", ["vispec", "speculators"])
def test_accepted_tokens_enter_with_their_true_states(layout, tmp_path, monkeypatch):
    model, processor = target("llava")
    reference, batch = getattr(layouts, layout)(tmp_path, model), tiny.inputs(processor)
    options = {"max_new_tokens": 18, "eos_token_id": None, "seed": 0}
    (answer,) = slow.new_tokens(mm.generate(model, **batch, **options), batch, end=None)
    drafts = drafts_of(Predicting, monkeypatch)
    mm.generate(model, **batch, methods=[mm.MSD(tmp_path, nodes=9, top_k=1, depth=3), Hint(answer)], **options)
    assert [len(tokens) for _, tokens, _ in drafts][:3] == [1, 4, 7]
    assert_drafts_match(drafts, reference, model, [batch], 0)


@pytest.mark.parametrize("layout", ["vispec", "angelslim"])
@pytest.mark.parametrize("others", ["vcd+fastv:layer=2", "divprune"])
def test_guides_and_droppers_keep_their_output(layout, others, tmp_path):
    vlm, options = tiny.vlm("qwen2_5_vl"), {"max_new_tokens": 8, "seed": 3, "temperature": 0.7}
    getattr(layouts, layout)(tmp_path, vlm.model)
    plain = vlm.ask_many(tiny.QUESTIONS, methods=others, **options)
    drafted = vlm.ask_many(tiny.QUESTIONS, methods=[others, mm.MSD(tmp_path, nodes=6)], **options)
    assert [own.tokens for own in drafted] == [own.tokens for own in plain]


@pytest.mark.parametrize("layout", ["vispec", "speculators_with_everything"])
def test_half_precision(layout, tmp_path):
    model, processor = tiny.build("llava")
    getattr(layouts, layout)(tmp_path, model)
    answer = mm.wrap(model.bfloat16(), processor).ask(tiny.picture(0), methods=mm.MSD(tmp_path, 4), max_new_tokens=4)
    assert len(answer.tokens) == 4


@pytest.mark.parametrize("layout", ["msd", "vispec", "speculators"])
def test_on_the_generic_runner(layout, tmp_path):
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 6, "runtime": "generic"}
    getattr(layouts, layout)(tmp_path, vlm.model)
    assert (
        vlm.ask(tiny.picture(0), methods=mm.MSD(tmp_path, 4), **options).tokens
        == vlm.ask(tiny.picture(0), **options).tokens
    )


def test_d2t_holds_offsets():
    marks = torch.isin(torch.arange(12), torch.tensor([0, 1, 5, 10]))
    assert published._drafted_ids(torch.tensor([0, 0, 3, 7]), marks, 4, 12).tolist() == [0, 1, 5, 10]


def test_layers_overrides_the_config(tmp_path, monkeypatch):
    model, processor = target("llava")
    reference, drafts = layouts.speculators(tmp_path, model), drafts_of(Predicting, monkeypatch)
    reference.taps, batch = (4, 0, 2), tiny.inputs(processor)
    spec = f"msd:path={tmp_path},layers=4/0/2,nodes=4,top_k=1"
    mm.generate(model, **batch, methods=spec, max_new_tokens=7, eos_token_id=None, seed=0)
    assert_drafts_match(drafts, reference, model, [batch], 0)


def edited(changes):
    return lambda config, weights: config.update(changes)


def edited_layer(changes):
    return lambda config, weights: config["transformer_layer_config"].update(changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda config, weights: weights.update(mask_hidden=torch.ones(3)),
            "unknown to the EAGLE-3 layout: mask_hidden",
        ),
        (lambda config, weights: weights.pop("norm.weight"), "lacks tensors of the EAGLE-3 layout: norm.weight"),
        (lambda config, weights: weights.pop("d2t"), "it has no d2t"),
        (lambda config, weights: weights["d2t"][3:].add_(1000), "leads outside the vocabulary"),
        (lambda config, weights: weights["t2d"].copy_(weights["t2d"].roll(1)), "d2t and t2d name different"),
        (edited({"norm_before_fc": True}), "lacks tensors of the EAGLE-3 layout: input_norm"),
        (edited({"speculators_model_type": "dflash"}), "'dflash' speculator"),
        (edited({"eagle_aux_hidden_state_layer_ids": [1, 2]}), "size mismatch for fc.weight"),
        (edited({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}), "this model has 4 layers"),
        (edited({"eagle_aux_hidden_state_layer_ids": "123"}), "cannot be '123'"),
        (edited({"target_model_type": "qwen3_vl"}), "this model's type is llava"),
        (edited({"embed_requires_grad": True}), "embed_tokens.weight is missing"),
        (edited_layer({"hidden_act": "gelu"}), "only silu"),
        (edited_layer({"num_hidden_layers": 10**9}), "num_hidden_layers cannot be"),
        (edited_layer({"rope_parameters": {"rope_type": "dynamic"}}), "rotary scaling is 'dynamic'"),
        (edited_layer({"rope_parameters": {"mrope_section": [1, 2, 3]}}), "does not divide 16"),
        (lambda config, weights: weights.update({"embed_tokens.weight": torch.ones(40, 64)}), "sizes that its config"),
        (edited_layer({"rope_parameters": {"rope_type": "linear", "factor": "x"}}), "Cannot load"),
        (edited_layer({"vocab_size": 32000}), "its vocabulary has 32,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_understood_is_refused(damage, message, tmp_path):
    vlm = tiny.vlm("llava")
    config = layouts.speculators(tmp_path, vlm.model).config
    weights = {name: own.clone() for name, own in load_file(tmp_path / "model.safetensors").items()}
    damage(config, weights)
    layouts.write(tmp_path, config, weights)
    with pytest.raises(mm.MMDecodeError, match=message):
        vlm.ask(tiny.picture(0), methods=mm.MSD(tmp_path))


def test_settings_for_another_kind_are_refused(tmp_path):
    vlm = tiny.vlm("llava")
    layouts.vispec(tmp_path, vlm.model)
    for settings, message in [
        ({"visual": "absent"}, "sees images as ViSpec does"),
        ({"layers": (1, 2, 3)}, "layers is for EAGLE-3"),
        ({"revision": "main"}, "is a folder, which has no revisions"),
    ]:
        with pytest.raises(mm.MMDecodeError, match=message):
            vlm.ask(tiny.picture(0), methods=mm.MSD(tmp_path, **settings))


def test_a_token_is_never_written_down(tmp_path):
    vlm, folder = tiny.vlm("llava"), tmp_path / "drafter"
    layouts.speculators(folder, vlm.model)
    tiny.picture(0).save(tmp_path / "a.png")
    method = specs.parse(f"msd:path={folder},token=hf_secret")
    mm.run([{"image": str(tmp_path / "a.png")}], tmp_path / "out.jsonl", model=vlm, methods=method, max_new_tokens=2)
    manifest = (tmp_path / "out.jsonl.manifest.json").read_text()
    assert method.token == "hf_secret" and "hf_secret" not in f"{manifest} {method!r} {specs.spec(method)}"
    assert [name for name, *_ in parse_sets([f"msd:path={folder},token=hf_secret"], {})] == [f"msd:path={folder}"]
    for mistake in ("msd:token=hf_secret", f"msd:path={folder},token=hf_secret+vdc", "msd:token=hf_secret,nodes={1,2}"):
        with pytest.raises(mm.MMDecodeError) as caught:
            specs.resolve(mistake)
        assert "hf_secret" not in str(caught.value)
    # As release 0.1 wrote it, so that its runs resume.
    assert json.loads(manifest)["settings"]["methods"] == [f"msd:path={folder},nodes=none,visual=none,depth=6,top_k=10"]


def test_a_drafter_that_is_hardly_ever_right_is_reported(tmp_path):
    vlm = tiny.vlm("llava")
    layouts.speculators(tmp_path, vlm.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vlm.ask(tiny.picture(0), methods=mm.MSD(tmp_path, nodes=3), max_new_tokens=40, min_new_tokens=40)
    (warning,) = [str(own.message) for own in caught if "hardly ever right" in str(own.message)]
    assert str(tmp_path) in warning and "layers" in warning
    report = mm.check(vlm, methods=mm.MSD(tmp_path), speed=False, max_new_tokens=24)
    (finding,) = [own for own in report.findings if own.name == "MSD"]
    assert "tokens per pass" in finding.detail and "hardly ever right" in finding.detail
