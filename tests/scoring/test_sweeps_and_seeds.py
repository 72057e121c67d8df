import json
from pathlib import Path
from statistics import fmean, stdev

import pytest

import mmdecode as mm
from mmdecode.api import specs
from mmdecode.core.state import RequestState
from mmdecode.jobs.compare_seeds import UNSEEDED, may_vary
from mmdecode.jobs.compare_sets import contenders, greedy
from mmdecode.records import Record
from mmdecode.scoring.benchmark import Settings
from mmdecode.scoring.comparison import Answers, analyse
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.pope import Pope
from tests.support import batch, tiny


def sets_of(sets, controls=False, **options):
    return contenders(sets, [], {"temperature": 0.0, **options}, controls)


@pytest.mark.parametrize(
    ("sets", "names"),
    [
        ("vcd:alpha={0.5, 1,2}", ["vcd:alpha=0.5", "vcd:alpha=1", "vcd:alpha=2"]),
        ("{vcd,fastv}+temperature={0.5,1}", [f"{m}+temperature={t}" for m in ("vcd", "fastv") for t in (0.5, 1)]),
        ("vcd{,+fastv}", ["vcd", "vcd+fastv"]),
        ("dola:layers={0/1,1-2}", ["dola:layers=0/1", "dola:layers=1-2"]),
        ('icd:role="{a,b}",alpha={1,2}', ['icd:role="{a,b}",alpha=1', 'icd:role="{a,b}",alpha=2']),
        ("""icd:role={"a, {b,c}",it's {x}}""", ['icd:role="a, {b,c}"', "icd:role=it's {x}"]),
        ({"mine": ["vcd:alpha={1,2}", {"system": "{a,b}"}]}, ["mine (1)", "mine (2)"]),
    ],
)
def test_a_sweep_stands_for_its_combinations(sets, names):
    found = sets_of(sets)[1:]
    assert [own.name for own in found] == names
    if isinstance(sets, str):
        assert all(own.equals(sets_of(own.name)[1]) for own in found)
    else:
        assert [(own.methods[0].alpha, own.options["system"]) for own in found] == [(1, "{a,b}"), (2, "{a,b}")]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("icd:role=" + "{a,b}" * 40, "1,099,511,627,776 sets, and the limit is 64"),
        ("vcd:alpha={1,{2,3}}", "cannot be nested"),
        ("vcd:alpha={1,x}", "must be of type float"),
        ("vcd:alpha={1,2", "must be of type float"),
        ("vcd+seed={0,1}", "--seeds"),
        ("theirs.jsonl", "--answers"),
    ],
)
def test_bad_sets_are_refused(spec, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        sets_of(spec)


def test_a_sweep_is_refused_where_one_set_is_wanted():
    for spec in ("icd:role={a,b}", "vcd:alpha={1,2}", "{vcd,fastv}"):
        with pytest.raises(mm.MMDecodeError, match="only the sets of a comparison"):
            specs.resolve(spec)
    assert [own.role for own in specs.resolve('icd:role="{a,b}"+icd:role={a}')] == ["{a,b}", "{a}"]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9}, {"num_beams": 2}])
def test_the_captions_to_cut_are_greedy(options):
    assert greedy(sets_of("vcd", True, **options)).name == ("greedy" if options else "baseline")
    assert (greedy(sets_of("vcd", **options)) is None) == bool(options)


def test_only_sets_that_are_known_to_ignore_the_seed_run_once():
    class Mine(mm.FastV):
        pass

    sets = ["fastv+m3id", "vcd", "randomdrop", "fastv+temperature=1", Mine()]
    assert [may_vary(own) for own in sets_of(sets)] == [False, False, True, True, True, True]
    assert may_vary(sets_of("fastv", logits_processor=[print])[0])


@pytest.mark.parametrize("name", sorted(UNSEEDED - {"draftmodel", "msd"}))  # those two load files, and only draft
def test_the_methods_that_run_once_draw_no_noise(name, monkeypatch):
    monkeypatch.setattr(RequestState, "image_key", lambda *_: pytest.fail("It distorts at random."))
    vlm = tiny.vlm("idefics3" if name == "tiledrop" else "llava")
    first, second = (vlm.ask(tiny.picture(0), methods=name, max_new_tokens=3, seed=seed) for seed in (0, 1))
    assert first.tokens == second.tokens


def test_repeats_are_runs_of_their_own_and_resume(tmp_path):
    tiny.picture(0).save(tmp_path / "0.png")
    questions = batch.write(tmp_path / "q.jsonl", [{"image": "0.png", "text": "Is there a cat?", "label": "yes"}])
    common = {"model": tiny.vlm("llava"), "max_new_tokens": 4, "progress": False}

    def compare(**more):
        sets = ["fastv", "vcd:beta=0+temperature=1"]
        return mm.compare("pope", questions, sets, tmp_path / "out", controls=False, **common, **more)

    plain = Path(compare()["sets"][2]["answers"])
    saved = plain.read_bytes()
    result = compare(seeds=2, reference="fastv")
    baseline, steady, sampled = result["sets"]
    assert "spread" not in baseline and "spread" not in steady and len([*plain.parent.glob("*.jsonl")]) == 4
    assert sampled["seed_answers"][0] == str(plain) and plain.read_bytes() == saved
    alone = mm.run(questions, tmp_path / "a.jsonl", methods="vcd:beta=0", temperature=1, seed=1, **common)
    (line,), (other,) = batch.read(sampled["seed_answers"][1]), alone
    assert (line["answer"], line["margin"]) == (other["answer"], other["margin"])
    assert line["margin"] != json.loads(saved)["margin"]  # the noise on the image is each seed's own
    assert [[*own["differences"]] for own in result["sets"]] == [["fastv"], ["baseline"], ["baseline", "fastv"]]
    assert compare(seeds=[0, 1], reference="fastv", saved_only=True) == result
    assert "±" in Path(result["report"]).read_text()
    for more, message in [
        ({"seeds": [1, 2], "saved_only": True}, "no saved answers for seed 2"),
        ({"seeds": [1, 1]}, "twice"),
        ({"seeds": 256}, "258 runs"),
        ({"reference": "fast"}, "Did you mean 'fastv'"),
    ]:
        with pytest.raises(mm.MMDecodeError, match=message):
            compare(**more)


def test_seeds_are_averaged_and_add_no_photos():
    def run(right):
        said = ["yes" if number < right else "no" for number in range(40)]
        return [Entry(Record({}, "a", n), photo=str(n), answer=text, label=True) for n, text in enumerate(said)]

    sets = [
        Answers("once", "baseline", run(20)),
        Answers("same", "method", run(20), repeats=[run(20), run(20)]),
        Answers("varied", "method", run(10), repeats=[run(20), run(36)]),
    ]
    once, same, varied = analyse(Pope(Settings()), sets)["sets"]
    assert same["intervals"] == once["intervals"] and same["scores"]["n"] == 40
    assert same["differences"]["once"]["accuracy"] == {"value": 0, "low": 0, "high": 0}
    assert varied["scores"]["accuracy"] == pytest.approx(fmean([0.25, 0.5, 0.9]))
    assert varied["spread"]["accuracy"] == pytest.approx(stdev([0.25, 0.5, 0.9]))
