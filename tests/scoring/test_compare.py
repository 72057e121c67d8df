import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import mmdecode as mm
from mmdecode.adapters.llava import Llava
from mmdecode.core.encoder_cache import EncoderCache, recall
from mmdecode.jobs import compare_clock
from mmdecode.jobs.compare_sets import contenders
from mmdecode.records import Record
from mmdecode.scoring.benchmark import Settings
from mmdecode.scoring.comparison import Answers, analyse, with_yes_bias
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.pope import Pope
from tests.support import tiny, tiny_clip

PHOTOS = 5


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(PHOTOS):
        tiny.picture(number).save(tmp_path / f"photos/{number}.png")
    return tmp_path / "photos"


@pytest.fixture
def questions(folder, write):
    pairs = [(photo, *pair) for pair in (("cat", "yes"), ("dog", "no")) for photo in range(PHOTOS)]
    rows = [{"image": f"{photo}.png", "text": f"Is there a {name}?", "label": label} for photo, name, label in pairs]
    return write("photos/questions.jsonl", rows)


@pytest.fixture
def encodings(monkeypatch):
    seen, encode = [], Llava.encode
    monkeypatch.setattr(Llava, "encode", lambda self, visual: seen.append(visual.key) or encode(self, visual))
    return seen


def compare(*arguments, **options):
    return mm.compare(*arguments, model=tiny.vlm("llava"), max_new_tokens=5, batch_size=1, progress=False, **options)


def texts(path):
    return [json.loads(line)["answer"] for line in Path(path).read_text().splitlines()]


def test_each_set_answers_as_its_own_run_and_each_photo_is_encoded_once(questions, tmp_path, encodings):
    result = compare("pope", questions, ["vcd", "fastv+temperature=0.7"], tmp_path / "out")
    assert len(encodings) == len(set(encodings)) == 2 * PHOTOS  # each photo, and VCD's noised copy of it
    rows = {own["name"]: own for own in result["sets"]}
    for name, options in {
        "baseline": {},
        "vcd": {"methods": "vcd"},
        "fastv+temperature=0.7": {"methods": "fastv", "temperature": 0.7},
        "cut-off only, vcd:alpha=0, T=1": {"methods": "vcd:alpha=0", "temperature": 1},
    }.items():
        alone = mm.run(questions, tmp_path / f"{len(name)}.jsonl", model=tiny.vlm("llava"), max_new_tokens=5, **options)
        assert texts(rows[name]["answers"]) == texts(alone.output)
        assert rows[name]["scores"].items() <= mm.score("pope", alone.output).items()
        assert (rows[name]["cost"]["changed"] > 0) == (name != "baseline")
    assert json.loads((tmp_path / "out/results.json").read_text()) == result


def test_more_sets_and_interruptions_cost_only_what_is_new(questions, tmp_path, encodings):
    out = tmp_path / "out"
    first = compare("pope", questions, "vcd", out, controls=False)
    assert [own["name"] for own in first["sets"]] == ["baseline", "vcd"]
    baseline, guided = (Path(own["answers"]) for own in first["sets"])
    saved, whole = baseline.read_bytes(), texts(guided)
    # Photos 0 and 1 have both their answers, and the last line is torn.
    guided.write_text("\n".join(guided.read_text().splitlines()[:8])[:-20])
    encodings.clear()
    with pytest.raises(mm.MMDecodeError, match="line 8"):
        mm.score("pope", guided)
    partial = compare("pope", questions, "vcd", out, controls=False, saved_only=True)
    assert (partial["n"], partial["photos"], encodings) == (4, ["0", "1"], [])
    second = compare("pope", questions, {"dropped": mm.FastV(), "guided": [mm.VCD()]}, out, controls=False)
    assert (baseline.read_bytes(), texts(guided)) == (saved, whole)
    assert len(encodings) == PHOTOS + 3
    assert second["sets"][0]["cost"]["seconds"] == first["sets"][0]["cost"]["seconds"]
    for saved_only in (False, True):
        with pytest.raises(mm.MMDecodeError, match="other settings"):
            compare("pope", questions, "vcd", out, seed=1, controls=False, saved_only=saved_only)


def test_an_unfinished_run_is_not_scored_silently(questions, tmp_path):
    output = mm.run(questions, tmp_path / "a.jsonl", model=tiny.vlm("llava"), max_new_tokens=1).output
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:7]))
    with pytest.raises(mm.MMDecodeError, match="unfinished run, with 7 of its 10"):
        mm.score("pope", output)
    assert mm.score("pope", output, partial=True)["n"] == 7


def test_every_set_pays_once_for_each_encoding_that_it_uses(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(compare_clock, "_now", lambda: now[0])
    shared = EncoderCache()

    def encode(clock, *tiles):
        def make():
            if len(tiles) > 1:
                return [encode(clock, tile) for tile in tiles]
            now[0] += 10
            return tiles

        return recall(clock, lambda: ("features", tiles), make)

    def turn(name, *images):
        clock, began = compare_clock.Clock(shared, tmp_path / name), now[0]
        for tiles in images:
            encode(clock, *tiles)
        clock.end_turn(["a task"], now[0] - began + 1)
        return compare_clock.Clock(shared, tmp_path / name).seconds_per_record()

    assert [turn("a", "x"), turn("b", "xy", "xy"), turn("c", "xy", "y"), turn("d", "y", "z")] == [11, 21, 21, 21]
    assert now[0] == 30


@pytest.mark.parametrize(
    ("sets", "options", "controls"),
    [
        (["fastv", "ngram"], {}, []),
        (["vcd", "ritual"], {}, ["sampling, T=1", "cut-off only, vcd:alpha=0, T=1", "sampling, T=0.25"]),
        (["vcd"], {"temperature": 0.5, "top_p": 0.9}, ["greedy", "cut-off only, vcd:alpha=0, T=0.5"]),
        (["vcd", "temperature=1", "vcd:alpha=0+temperature=1"], {}, []),
        (["dola"], {}, ["sampling, T=1", "cut-off only, beta=0.1, T=1"]),
        (["opera:beams=3+max_side=32"], {}, ["greedy, max_side=32", "3 beams, max_side=32"]),
    ],
)
def test_controls(sets, options, controls):
    found = contenders(sets, [], {"temperature": 0.0, **options}, controls=True)
    assert [own.name for own in found] == ["baseline", *sets, *controls]
    assert len({own.file_name(found[0]) for own in found}) == len(found)
    assert all("top_p" not in own.options for own in found if not own.options["temperature"])


def entries(answers, labels, per_photo=1, margins=None):
    return [
        Entry(Record({"margin": margins and margins[n]}, "a", n), photo=str(n // per_photo), answer=answer, label=label)
        for n, (answer, label) in enumerate(zip(answers, labels, strict=True))
    ]


def test_intervals_are_paired_and_resample_photos():
    generator = np.random.default_rng(1)
    first = generator.random(300) < 0.7
    second = first | (generator.random(300) < 0.15)
    reference = stats.bootstrap([second * 1.0 - first], np.mean, method="percentile", rng=0).confidence_interval
    for copies in (1, 4):  # asking the same question again must not narrow the interval
        sets = [
            Answers(name, "method", entries(np.where(right, "yes", "no").repeat(copies), [True] * 300 * copies, copies))
            for name, right in (("first", first), ("second", second))
        ]
        found = analyse(Pope(Settings()), sets)["sets"][1]["differences"]["first"]["accuracy"]
        assert found["value"] == pytest.approx(second.mean() - first.mean())
        assert (found["low"], found["high"]) == pytest.approx(tuple(reference), abs=0.004)
        assert found["low"] > 0


def test_the_yes_bias_control_moves_the_baselines_threshold():
    labels, margins = [True, False, True, False], [2.0, -3.0, -1.0, -2.0]
    baseline = Answers("baseline", "baseline", entries(["yes", "no", "no", "no"], labels, margins=margins))
    method = Answers("m", "method", entries(["no", "yes", "no", "yes"], labels))
    *_, control = with_yes_bias(Pope(Settings()), [baseline, method])
    assert [entry.answer for entry in control.entries] == ["Yes", "No", "Yes", "No"]
    assert method.controls == [control.name]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.marked, self.text = [], [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data
        if self.get_starttag_text() and self.tags[-1] == "mark" and len(self.marked) < self.tags.count("mark"):
            self.marked.append(data)


def test_the_report_is_offline_and_marks_hallucinations_in_text_that_stays_text(
    folder, tmp_path, synonyms, write, monkeypatch
):
    caption = '<script>alert(1)</script> A cat, two Hot Dogs & "buses".'
    monkeypatch.setattr(Llava, "text", lambda self, tokens: caption)
    labels = write("objects.json", {str(number): ["cat"] for number in range(PHOTOS)})
    photos = sorted(folder.iterdir())[:3]
    sets = {'<img src=x onerror="a()">': "fastv"}
    result = compare("chair", photos, sets, tmp_path / "page.html", labels=labels, synonyms=synonyms, gallery=2)
    page = Page((tmp_path / "page.html").read_text())
    assert result["sets"][1]["scores"]["chair_i"] == pytest.approx(2 / 3)
    assert "script" not in page.tags and caption in page.text and next(iter(sets)) in page.text
    assert page.marked[1:] == ["Hot Dogs", "buses"] * 2  # after the legend's
    assert [link[:23] for link in page.links] == ["data:image/jpeg;base64,"] * 2
    assert page.tags.count("circle") == 2


def test_a_report_never_replaces_another_file(questions, write, encodings):
    for output in (write("thesis.html", "<p>Mine</p>"), write("mine/results.json", {"mine": 1}).parent):
        with pytest.raises(mm.MMDecodeError, match="is not a report"):
            compare("pope", questions, "vcd", output)
    assert not encodings


@pytest.mark.parametrize("benchmark", ["mme", "amber", "clip"])
def test_the_other_benchmarks_agree_with_score(benchmark, folder, formats, tmp_path, write):
    inputs, options = folder, {}
    if benchmark == "mme":
        for number, subtask in enumerate(("color", "count", "count")):
            path = write(f"mme/{subtask}/{number}.txt", "Is it red?\tYes\nIs it blue?\tNo\n")
            tiny.picture(number).save(path.with_suffix(".png"))
        inputs = tmp_path / "mme"
    elif benchmark == "amber":
        for number in (1, 2, 3, 4, 6):
            tiny.picture(number).save(folder / f"AMBER_{number}.jpg")
        inputs, options = formats / "amber/query_all.json", {"labels": formats / "amber"}
    else:
        options = {"clip_model": tiny_clip.save(tmp_path)}
    images = folder if benchmark == "amber" else None
    result = compare(benchmark, inputs, "fastv", tmp_path / "out", images=images, **options)
    for own in result["sets"][:2]:
        alone = mm.score(benchmark, own["answers"], **options)
        others = ("benchmark", "notes", "intervals", "group_intervals", "bootstrap")
        assert own["scores"] == {key: value for key, value in alone.items() if key not in others}
        assert own["intervals"] == {key: pytest.approx(ends) for key, ends in alone["intervals"].items()}
    assert Page(Path(result["report"]).read_text()).tags.count("img") == len(result["photos"])


def test_the_command_survives_a_bad_photo(cli, questions, folder, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder / "4.png").write_text("not a picture")
    command = ("compare", "pope", questions, "--with", "vcd", "--model", tiny_folder, "--max-new-tokens", 2)
    status, out, error = cli(*command)
    assert status == 1 and "2 of 10 records lack an answer" in error
    assert re.search(r"POPE, n=8 .*\nbaseline .*1\.00x\nvcd .*\[.*\n\(sampling, T=1\)", out)
    tiny.picture(4).save(folder / "4.png")
    status, out, _ = cli(*command, "--json")
    assert (status, json.loads(out)["n"], len(list(tmp_path.glob("compare-pope-*/report.html")))) == (0, 10, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("pope", "--with", "vdc"), "Did you mean 'vcd'"),
        (("pope", "--with", "vcd+temprature=1"), "Did you mean 'temperature'"),
        (("pope", "--with", "num_beams=wide"), "num_beams must be of type int"),
        (("pope", "--with", "temperature=0"), "differs from the baseline"),
        (("chair", "--with", "vcd", "--labels", "nowhere.json"), "nowhere.json does not exist"),
        (("amber", "--with", "vcd"), "annotations.json"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(cli, questions, tmp_path, arguments, message):
    status, _, error = cli("compare", *arguments, questions, "--model", tmp_path / "none", "-o", tmp_path / "out")
    assert status == 2 and message in error


def test_a_data_frame_is_compared_and_scored_by_its_rows(folder, tmp_path):
    import pandas

    frame = pandas.DataFrame({"image": ["0.png", "1.png"], "question": "Is there a cat?", "label": ["yes", "no"]})
    result = compare("pope", frame, "fastv", tmp_path / "out", images=folder, controls=False)
    assert result["n"] == 2
    assert mm.score("pope", frame.assign(answer="Yes"))["accuracy"] == 0.5
