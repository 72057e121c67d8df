import json
from pathlib import Path

import numpy as np
import pytest
import torch

import mmdecode as mm
from mmdecode.cli import main
from mmdecode.hallucination import probe_file
from mmdecode.hallucination.probe_file import FittedProbe
from mmdecode.jobs import regression
from tests.hallucination.reference import Case
from tests.hallucination.test_examples import Z
from tests.support import probes, slow, tiny
from tests.support.drafters import Oracle

TEMPLATE = "Look. {prompt} Be brief."
ASKED = {"Is it red?": "yes", "Is there a dog in it?": "no"}


@pytest.fixture(scope="module")
def vlm():
    return tiny.vlm("llava")


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for number in range(8):
        tiny.picture(number).save(folder / f"{number}.png")
    lines = [f"{number}.png,{question},{label}" for number in range(8) for question, label in ASKED.items()]
    (folder / "questions.csv").write_text("\n".join(["image,question,label", *lines]))
    return folder / "questions.csv"


@pytest.fixture(scope="module")
def fitted(vlm, labelled):
    path = labelled.with_name("probe.json")
    mm.fit_probe(labelled, path, model=vlm, prompt_template=TEMPLATE)
    return str(path)


def test_example():
    probe = FittedProbe(torch.tensor([0.5, -1, 0, 0.2, 0]), 0.3, "", "", "", "", "", [])
    assert probe.probability(Z[0]) == pytest.approx(0.425557, abs=1e-5)


def test_a_search_leaves_the_logits_that_it_was_fitted_on(vlm, tmp_path):
    probe = mm.Probe(probes.saved(vlm, tmp_path / "probe.json"), threshold=1, opening="No")
    search = mm.CLIPGuided(lambda _, sentences: [0.0] * len(sentences))
    assert vlm.ask(tiny.picture(0), "What?", methods=[probe, search], max_new_tokens=2).text == "No"


@pytest.mark.parametrize("others", [[], ["vcd:alpha=0,beta=1"]], ids=["alone", "guided"])
def test_a_batch_with_drafts_equals_the_slow_version(vlm, tmp_path, others):
    cases = [Case(*tiny.shared("llava"), tiny.picture(number), "What?") for number in range(4)]
    weights = torch.randn(vlm.adapter.vocabulary, generator=torch.Generator().manual_seed(0)) / 10
    margins = torch.stack([case.logits([])[0] @ weights for case in cases])
    bias, opening = -float(margins.sort().values[1:3].mean()), list(vlm.adapter.tokenize("No, as"))
    expected = []
    for case, margin in zip(cases, margins, strict=True):
        start = opening if margin + bias < 0 else []
        expected.append(start + slow.greedy(lambda own, c=case, s=start: c.logits(s + own)[-1], 10 - len(start), 3))
    probe = mm.Probe(probes.saved(vlm, tmp_path / "probe.json", weights, bias), opening="No, as")
    methods = [probe, *others, Oracle(dict(enumerate(expected)))]
    questions = [(case.image, case.text) for case in cases]
    answers = vlm.ask_many(questions, methods=methods, seed=[0, 1, 2, 3], max_new_tokens=10)
    assert [answer.tokens for answer in answers] == expected
    assert sorted(answer.stats.counts["probe_below"] for answer in answers) == [0, 0, 1, 1]
    found = [answer.stats.counts["probe_permille"] for answer in answers]
    assert found == pytest.approx((1000 * (margins + bias).sigmoid()).tolist(), abs=0.6)


def test_threshold_0_changes_nothing(vlm, tmp_path):
    probe = mm.Probe(probes.saved(vlm, tmp_path / "probe.json", bias=-1e3), threshold=0)
    answer = vlm.ask(tiny.picture(0), methods=probe, max_new_tokens=8)
    assert answer.tokens == vlm.ask(tiny.picture(0), max_new_tokens=8).tokens


def test_the_fit_is_the_optimum_on_stock_logits(fitted):
    """At the minimum of the log loss plus half the squared weights, the weights are the logits times the errors."""
    pairs = [(number, question) for number in range(8) for question in ASKED]
    cases = [Case(*tiny.shared("llava"), tiny.picture(n), TEMPLATE.format(prompt=text)) for n, text in pairs]
    logits, probe = torch.stack([case.logits([])[0] for case in cases]), FittedProbe.load(fitted)
    errors = torch.tensor([ASKED[text] == "yes" for _, text in pairs]).float()
    errors -= (logits @ probe.weights + probe.bias).sigmoid()
    assert probe.weights.abs().max() > 0.05
    torch.testing.assert_close(probe.weights, errors @ (logits - logits.mean(0)), atol=5e-3, rtol=0)
    assert abs(errors.sum()) < 5e-3
    assert (probe.about["held_out"]["photos"], probe.about["held_out"]["records"]) == (2, 4)


def test_a_fitted_probe_answers(vlm, fitted):
    probe = mm.Probe(fitted, opening="no", otherwise="yes")
    for question, label in ASKED.items():
        assert vlm.ask(tiny.picture(0), TEMPLATE.format(prompt=question), methods=probe).text.startswith(label)


def test_held_out_scores_cannot_come_from_knowing_a_photo():
    """Each photo has a label by chance, and all its records have the same logits."""
    random = np.random.default_rng(0)
    logits = random.normal(size=(80, 200)).astype(np.float32).repeat(4, 0)
    labels, photos = (random.random(80) < 0.5).repeat(4), [{bytes([number // 4])} for number in range(320)]
    weights, bias = regression.fit(logits, labels)
    assert ((logits @ weights + bias > 0) == labels).all()
    assert regression.held_out_scores(logits, labels, photos, 0.5, 0)["accuracy"] < 0.7
    seen, unseen = regression.split([{b"a"}, {b"b"}, {b"a", b"b"}], 0.5, 0)
    assert (seen.sum(), unseen.sum(), seen[2], unseen[2]) == (1, 1, False, False)


def test_the_command_takes_a_runs_own_settings(tiny_folder, labelled, fitted, tmp_path, capsys):
    run, output = tmp_path / "run.jsonl", tmp_path / "probe.json"
    mm.run(labelled, run, model=tiny_folder, prompt_template=TEMPLATE, max_new_tokens=1)
    arguments = ["fit-probe", str(run), "-o", str(output), "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    assert json.loads(capsys.readouterr().out)["records"] == 16
    ours, expected = FittedProbe.load(output), FittedProbe.load(fitted)
    assert (ours.before, ours.after, ours.fingerprint) == (expected.before, expected.after, expected.fingerprint)
    torch.testing.assert_close(ours.weights, expected.weights, atol=1e-3, rtol=0)


def test_a_mismatch_is_refused(vlm, labelled, fitted, tmp_path):
    question = (tiny.picture(0), TEMPLATE.format(prompt="Why?"))
    model, processor = tiny.build("llava")
    model.get_decoder().layers[2].mlp.up_proj.weight.data *= 1.1
    with pytest.raises(mm.MMDecodeError, match="fitted on another model"):
        mm.wrap(model, processor).ask(*question, methods=mm.Probe(fitted))
    with pytest.raises(mm.MMDecodeError, match=r"prompts of the form 'u:Look. \{prompt\} Be brief"):
        vlm.ask(tiny.picture(0), "Why?", methods=mm.Probe(fitted))
    with pytest.raises(mm.MMDecodeError, match="prompts of the form"):
        vlm.ask(*question, methods=mm.Probe(fitted), system="Be kind.")
    with pytest.raises(mm.MMDecodeError, match="here fastv"):
        vlm.ask(*question, methods=[mm.Probe(fitted), "fastv"])

    mm.fit_probe(labelled, tmp_path / "dropped.json", model=vlm, methods="fastv", held_out=0)
    dropped = mm.Probe(tmp_path / "dropped.json")
    assert "probe_permille" in vlm.ask(*question, methods=[dropped, "fastv"], max_new_tokens=1).stats.counts
    for others in ([], ["fastv:layer=1"]):
        with pytest.raises(mm.MMDecodeError, match="logits that fastv"):
            vlm.ask(*question, methods=[dropped, *others])


def test_its_key_follows_the_weights(vlm, tmp_path):
    keys = [mm.Probe(probes.saved(vlm, tmp_path / "probe.json", bias=bias)).key() for bias in (0.0, 0.0, 1.0)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "another kind of file"),
        ({"weights": [1, "2"]}, "must be numbers"),
        ({"bias": float("nan")}, "must be finite"),
        ({"before": None}, "before is missing"),
        ({"weights": [1, 2]}, "has 2 weights"),
    ],
)
def test_a_damaged_file_is_refused(vlm, tmp_path, change, message):
    path = Path(probes.saved(vlm, tmp_path / "probe.json"))
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(mm.MMDecodeError, match=message):
        vlm.ask(tiny.picture(0), methods=mm.Probe(path))


def test_a_cut_missing_or_huge_file_is_refused(fitted, tmp_path, monkeypatch):
    (tmp_path / "cut.json").write_text(Path(fitted).read_text()[:-20])
    with pytest.raises(mm.MMDecodeError, match="not whole JSON"):
        FittedProbe.load(tmp_path / "cut.json")
    with pytest.raises(mm.MMDecodeError, match="no such file"):
        FittedProbe.load(f"{fitted}.missing")
    monkeypatch.setattr(probe_file, "MOST_BYTES", 100)
    with pytest.raises(mm.MMDecodeError, match="larger than"):
        FittedProbe.load(fitted)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("image,question,label\n0.png,Why?,maybe", {}, "line 2: a label is yes or no"),
        ("image,question,label\n0.png,Why?,yes", {}, "both classes"),
        ("image,question,safe\n0.png,Why?,1", {}, "--label-field"),
        ("image,question,label\n0.png,Why?,1\ngone.png,Why?,0", {}, "line 3: .*gone.png"),
        ("image,question,label\n0.png,Why?,1\n1.png,Why?,0", {"methods": "vcd"}, "fitted without it"),
        ("image,question,label\n0.png,Why?,1\n1.png,Why?,0", {"temperature": 1}, "takes no temperature"),
    ],
)
def test_bad_input_is_refused(vlm, labelled, tmp_path, text, options, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(mm.MMDecodeError, match=message):
        mm.fit_probe(tmp_path / "bad.csv", tmp_path / "probe.json", model=vlm, images=labelled.parent, **options)
    assert not (tmp_path / "probe.json").exists()
