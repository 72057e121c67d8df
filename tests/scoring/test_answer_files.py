"""Answers made elsewhere: as sets of a comparison, in its tables and its report, and several systems' in `score`."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

import mmdecode as mm
from tests.conftest import REPOSITORY
from tests.support import batch, tiny

OBJECTS = {"1": ["cat", "dog"], "2": ["bus", "person"]}
OURS = [{"image": "1.png", "answer": "A cat, a knife, a dog"}, {"image": "2.png", "answer": "A tie, a bus, a man"}]
# Its ids are line numbers, and its prompt is another.
THEIRS = [
    {"question_id": 1, "image_id": "COCO_val2014_000000000002.jpg", "prompt": "Caption:", "text": "A man"},
    {"question_id": 2, "image_id": 1, "prompt": "Caption:", "text": "A cat"},
]


@pytest.fixture
def labels(write, synonyms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ours.jsonl", OURS)
    write("theirs.jsonl", THEIRS)
    return {"labels": write("objects.json", OBJECTS), "synonyms": synonyms}


@pytest.fixture
def flags(labels):
    return [f"--{name}={value}" for name, value in labels.items()]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_files_alone_need_neither_torch_nor_photos(flags):
    script = "import atexit, sys, mmdecode.cli as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
    arguments = ["compare", "chair", "--answers", "a=b=theirs.jsonl", "--answers", "ours.jsonl", "--reference", "ours"]
    command = [sys.executable, "-c", script, *arguments, *flags, "--format", "csv"]
    *table, has_torch = subprocess.check_output(command, text=True, env=batch.environment()).splitlines()
    ours, theirs, cut = csv.DictReader(table)
    assert [own["set"] for own in (ours, theirs, cut)] == ["ours", "a=b", "ours cut as a=b"] and has_torch == "False"
    keys = ("recall", "chair_i_change", "chair_i_relative", "cut_words", "chair_i_change_from_cut")
    assert [float(theirs[key]) for key in keys] == pytest.approx([0.5, -1 / 3, -1, 5, -0.5])


def test_a_file_beside_the_models_answers(labels):
    for name in OBJECTS:
        tiny.picture(0).save(f"{name}.png")
    settings = {"model": tiny.vlm("llava"), "max_new_tokens": 2, "progress": False, **labels}
    result = mm.compare("chair", ["1.png"], "baseline", answers="theirs.jsonl", reference="theirs", **settings)
    baseline, theirs = result["sets"]
    assert (theirs["scores"]["recall"], theirs["scores"]["chair_i"], theirs["cost"]) == (0.5, 0, {})
    assert baseline["differences"]["theirs"]["recall"]["value"] == baseline["scores"]["recall"] - 0.5
    assert "1 of the 2 answers of 'theirs' are to other questions" in result["notes"][0]
    with pytest.raises(mm.MMDecodeError, match="Two sets are called 'fastv'"):
        mm.compare("chair", ["1.png"], "fastv", answers={"fastv": "theirs.jsonl"}, **settings)


@pytest.mark.parametrize(
    ("ours", "theirs", "more", "message"),
    [
        (OURS, THEIRS[:1], (), "'theirs' to the questions. 1 of 2 questions have no answer"),
        (OURS[:1], THEIRS, (), "other questions than the reference's"),
        (OURS, THEIRS * 2, (), "answered twice"),
        (OURS * 2, THEIRS, (), "'ours' answers a question twice"),
        (OURS, THEIRS, ("--temperature", 1, "--seeds", 2), "no use for: temperature, seeds"),
        (OURS, THEIRS, ("--answer-field", "reply"), "has the field 'reply'"),
        (OURS, THEIRS, ("--answers", "ours.jsonl"), "Two sets of answers are called"),
        (OURS, THEIRS, ("--format", "tex"), "Unknown table format"),
        (OURS, THEIRS, ("--with", "vcd:alpha=1", "vcd:alpha=2"), "put that in quotes"),
    ],
)
def test_mistakes(cli, write, flags, ours, theirs, more, message):
    files = ("--answers", write("ours.jsonl", ours).name, "--answers", write("theirs.jsonl", theirs).name)
    status, _, error = cli("compare", "chair", *files, *flags, *more)
    assert status == 2 and message in error


def test_partial_keeps_the_photos_that_all_answer(labels, write):
    result = mm.compare("chair", answers=["ours.jsonl", write("few.jsonl", THEIRS[:1])], partial=True, **labels)
    assert result["photos"] == ["2"] and result["sets"][0]["scores"]["chair_i"] == 1 / 3


@pytest.mark.parametrize("questions", [None, "coco_pope_popular.json", "llava_pope_test.jsonl"])
def test_llavas_pope_answers_are_paired_in_any_order(formats, write, tmp_path, questions):
    folder = formats / "golden/pope"
    original = folder / "answers_llava-v1.5-13b.jsonl"
    files = [original, write("shuffled.jsonl", lines(original)[::-1])]
    labels = None if questions == "coco_pope_popular.json" else folder
    result = mm.compare("pope", questions and folder / questions, output=tmp_path / "out", answers=files, labels=labels)
    alone = mm.score("pope", original, folder)
    first, second = result["sets"]
    assert first["scores"]["f1"] == (alone if labels else alone["groups"]["popular"])["f1"]
    assert second["differences"][first["name"]]["accuracy"] == {"value": 0, "low": 0, "high": 0}
    assert "pooled" not in alone


def test_mme_and_amber_answers_are_paired_in_any_order(formats, write, tmp_path):
    queries = json.loads((formats / "amber/query_all.json").read_text())
    responses = [{"id": own["id"], "response": "Yes" if own["id"] % 2 else "No, a dog."} for own in queries]
    for name, rows, labels in [
        ("mme", lines(formats / "llava/llava_mme_answers.jsonl"), formats / "golden/mme"),
        ("amber", responses, formats / "amber"),
    ]:
        files = [write("a.json", json.dumps(rows)), write("b.jsonl", rows[::-1])]
        result = mm.compare(name, answers=files, output=tmp_path / name, labels=labels, partial=True)
        alone = mm.score(name, files[0], labels, partial=True)
        assert result["sets"][1]["scores"].items() <= alone.items() and len(result["photos"]) > 3
        assert not any(value for ends in result["sets"][1]["differences"]["a"].values() for value in ends.values())


NAMES = ["=1+1;@A1", "[x](y) | <b>*z*</b>\n`w` www.a.bc", "\\input{a}_$&%#~^\x1b[2J"]


def test_names_stay_text_in_every_table(labels):
    result = mm.compare("chair", answers=dict.fromkeys(NAMES, "ours.jsonl"), output="out", **labels)
    shown = [name.replace("\n", "\\n").replace("\x1b", "\\x1b") for name in NAMES]
    page = MarkdownIt().enable("table").render(Path("out/results.md").read_text())
    scores = ElementTree.fromstring(f"<p>{page}</p>").find("table/tbody")
    assert [(row[0].text, len(row[0]), len(row)) for row in scores] == [(name, 0, 6) for name in shown]
    assert scores[0][2].text == "33.3 [33.3, 33.3]"
    with open("out/results.csv") as file:
        assert [row["set"] for row in csv.DictReader(file)] == ["'=1+1;'@A1", *shown[1:]]
    latex = Path("out/results.tex").read_text()
    assert r"\textbackslash{}input\{a\}\_\$\&\%\#\textasciitilde{}\textasciicircum{}" in latex
    assert "\n{[}x{]}(y)" in latex and r"$33.3$ {\scriptsize $[33.3, 33.3]$}" in latex
    assert all(name in mm.format_table(result) for name in shown)
    texts = [own.text for own in ElementTree.parse("out/recall.svg").iterfind(".//{*}text")]
    assert NAMES[1] in texts and "<b>*z*" not in Path("out/report.html").read_text()


def test_an_edited_table_is_kept(labels):
    def compare(*files):
        return mm.compare("chair", answers=files, output="out", **labels)

    compare("ours.jsonl", "theirs.jsonl")
    Path("out/results.tex").write_text("Mine")
    for _ in range(2):
        result = compare("theirs.jsonl", "ours.jsonl")
        assert Path("out/results.tex").read_text() == "Mine" and "results.tex is not as" in result["notes"][-1]
    assert Path("out/results.md").read_text() == mm.format_table(result, "markdown") + "\n"


@pytest.mark.parametrize("form", ["text", "markdown", "csv", "latex"])
def test_released_results_make_tables(form):
    released = json.loads((REPOSITORY / "tests/compat/released/files/compared/results.json").read_text())
    assert "fastv+temperature=0.7" in mm.format_table(released, form)


def test_the_report_shows_doubtful_and_withheld_things(labels, write):
    def claim(thing, start, end, fate, score=-2.1):
        return {"thing": thing, "start": start, "end": end, "score": score, "fate": fate, "sentence": "<i>"}

    claims = [claim("cat", 2, 5, "confirmed"), claim("knife", 7, 14, "doubtful"), claim("<sofa>", 21, 21, "withheld")]
    strange = [None, "a", [], {"fate": []}, claim("x", 0, 99, "doubtful"), claim("x", "0", 1, "doubtful")]
    write("checked.jsonl", [{**OURS[0], "claims": [*claims, *strange]}, {**OURS[1], "claims": {"a": 1}}])
    write("odd.jsonl", [{**OURS[0], "claims": 3}, {**OURS[1], "claims": [claim("man", 0, 0, "withheld", 10**400)]}])
    result = mm.compare("chair", answers=["ours.jsonl", "checked.jsonl", "odd.jsonl"], **labels)
    cards = Path(result["report"]).read_text().partition('<section class="card">')[2]
    doubted = '<span class="doubtful">a </span><span class="doubtful"><mark title="knife">knife</mark></span>'
    assert f'{doubted}<sup class="rating">-2.1</sup>, a <u' in cards and cards.count('"doubtful"') == 2
    withheld = [re.sub("<[^>]*>", "", text) for text in re.findall('<div class="withheld">(.*?)</div>', cards)]
    assert withheld == ["Withheld: &lt;sofa&gt;-2.1", "Withheld: man"] and "<i>" not in cards


def test_scores_intervals_resample_photos():
    right = np.random.default_rng(1).random(300) < 0.7
    expected = stats.bootstrap([right * 1.0], np.mean, method="percentile", rng=0).confidence_interval
    answers = [
        {"image": f"{photo}.jpg", "question": f"Is there a {thing}?", "label": "yes", "answer": "yes" if said else "no"}
        for photo, said in enumerate(right)
        for thing in ("cat", "dog", "bus")
    ]
    scores = mm.score("pope", answers)
    assert tuple(scores["intervals"]["accuracy"].values()) == pytest.approx(tuple(expected), abs=0.005)
    assert scores["notes"] == [] and "intervals" not in mm.score("pope", answers, intervals=False)


def test_score_tells_systems_apart(labels, flags, write, cli):
    alone = [mm.score("chair", f"{name}.jsonl", **labels) for name in ("ours", "theirs")]
    named = [{**row, "model_id": name} for name, rows in (("a", OURS), ("b", THEIRS)) for row in rows]
    for answers, names in [(["ours.jsonl", "theirs.jsonl"],) * 2, (named, ["a", "b"]), (OURS + THEIRS, [])]:
        scores = mm.score("chair", answers, **labels)
        assert (scores["pooled"], scores["chair_i"], [*scores["systems"]]) == (True, 0.25, names)
        assert all(own.items() <= whole.items() for own, whole in zip(scores["systems"].values(), alone, strict=False))
        assert "2 photos or questions have more than one answer" in scores["notes"][0]
    _, out, error = cli("score", "chair", "ours.jsonl", "theirs.jsonl", *flags)
    assert re.match(r"CHAIR.*\nours.jsonl .* 33.3 .*\ntheirs.jsonl .*\nall, pooled .* 25.0", out) and "pool" in error
    shards = [write(f"{number}.jsonl", row) for number, row in enumerate(OURS)]
    assert mm.score("chair", shards, **labels) == alone[0]


def test_popes_variants_are_no_systems(write):
    row = {"image": "1.jpg", "question": "Is there a cat?", "label": "yes", "answer": "Yes"}
    assert "pooled" not in mm.score("pope", [write("random.jsonl", row), write("popular.jsonl", row)])
    scores = mm.score("pope", [write("a.jsonl", row), write("b.jsonl", {**row, "answer": "No"})])
    assert [own["accuracy"] for own in scores["systems"].values()] == [1, 0]
