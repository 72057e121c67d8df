import base64
import csv
import io
import json
import os
import re
import shutil
from functools import partial
from html.parser import HTMLParser
from itertools import count
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

import mmdecode as mm
from tests.support import shown
from tests.support.batch import read, write
from tests.support.killing import killed_at, visible_files
from tests.support.shown import colour_of, content, encoded, paint, run

ANSWERS = {
    "blue.png": ("A blue\n\nsky, 猫.", -0.1),
    "red.png": ('=HYPERLINK("x");@a', -2.0),
    "sub/lime.png": ("Hm</think> <script>Green</script>", -1.0),
}


def with_answers(path, answers):
    lines = read(path)
    for line, (answer, logprob) in zip(lines, answers, strict=True):
        line |= {"answer": answer, "confidence": {"mean_logprob": logprob, "min_logprob": logprob}}
        line["stats"]["finish_reason"] = "end"
    write(path, lines)


@pytest.fixture(autouse=True)
def captioned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paint("photos", *ANSWERS)
    run("photos", "runs/out.jsonl")
    with_answers("runs/out.jsonl", ANSWERS.values())


def export(output=None, **options):
    return mm.export("runs/out.jsonl", output, **options)


def test_sidecars_from_another_folder_and_then_the_run_resumes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir("runs")
        done = mm.export("out.jsonl", to="sidecars", prefix="sks,")
    assert (done.records, done.notes) == (3, ())
    assert Path("photos/blue.txt").read_text("utf-8") == "sks, A blue sky, 猫.\n"
    assert Path("photos/sub/lime.txt").read_text() == "sks, <script>Green</script>\n"
    export(to="metadata")
    assert not run("photos", "runs/out.jsonl").prompts


def test_an_existing_sidecar_is_never_replaced_unasked():
    Path("photos/red.txt").write_text("mine")
    with pytest.raises(mm.MMDecodeError, match=r"red\.txt, so nothing was written"):
        export(to="sidecars")
    assert not Path("photos/blue.txt").exists()
    assert export(to="sidecars", keep_existing=True).records == 2
    assert Path("photos/red.txt").read_text() == "mine" and Path("photos/blue.txt").exists()
    export(to="sidecars", overwrite=True)
    assert Path("photos/red.txt").read_text().startswith("=HYPER")


def test_several_folders_keep_their_names():
    paint("more", "red.png")
    Path("more/red.png").write_bytes(content("white"))
    run(["photos", "more"])
    mm.export("out.jsonl", "set", to="metadata")
    assert {"photos/red.png", "more/red.png"} < {row["file_name"] for row in read("set/metadata.jsonl")}


def test_two_pictures_for_one_sidecar_are_refused():
    Path("photos/red.jpg").write_bytes(content("red", "JPEG"))
    with pytest.raises(mm.MMDecodeError, match=r"also be the caption of red\.jpg"):
        export(to="sidecars")
    run("photos", "runs/out.jsonl")
    with pytest.raises(mm.MMDecodeError, match="would both be written"):
        export(to="sidecars", overwrite=True)


@pytest.mark.parametrize("folder", [None, "set"])
def test_datasets_loads_the_metadata(folder, tmp_path):
    import datasets

    done = export(folder, to="metadata", prefix="sks ")
    assert done.output.resolve() == tmp_path / (folder or "photos") / "metadata.jsonl"
    loaded = datasets.load_dataset("imagefolder", data_dir=str(done.output.parent), cache_dir="cache")["train"]
    found = {colour_of(row["image"]): row["text"] for row in loaded}
    assert found == {"blue": "sks A blue\n\nsky, 猫.", "red": f"sks {ANSWERS['red.png'][0]}", "lime": found["lime"]}
    assert found["lime"] == "sks <script>Green</script>"


def test_images_that_only_the_input_holds_become_files():
    rows = "".join(f"{n}\t{encoded(colour)}\tIs it {colour}?\n" for n, colour in enumerate(["red", "blue"]))
    rows = rows.replace("\n", "\tphotos/sub/lime.png\n")  # another picture has the name that it once had
    Path("in.tsv").write_text(f"index\timage\tquestion\timage_path\n{rows}")
    run("in.tsv")
    with_answers("out.jsonl", [("red", -1), ("blue", -2)])
    with pytest.raises(mm.MMDecodeError, match="Name a folder for the images with -o"):
        mm.export("out.jsonl", to="sidecars")
    mm.export("out.jsonl", "set", to="sidecars")
    mm.export("out.jsonl", "set/metadata.jsonl")
    for row in read("set/metadata.jsonl"):
        image = Path("set", row["file_name"])
        assert colour_of(Image.open(image)) == row["text"] == image.with_suffix(".txt").read_text().strip()
        assert row["question"] == f"Is it {row['text']}?"
    assert mm.export("out.jsonl", "page.html").notes == () and Path("page.html").read_text().count("<img") == 2


def test_moved_and_changed_images():
    Path("photos").rename("moved")
    with pytest.raises(mm.MMDecodeError, match="Give the folder with --images"):
        export(to="sidecars")
    Path("moved/red.png").write_bytes(content("white"))
    assert "have changed" in export(to="sidecars", images="moved").notes[0] and Path("moved/blue.txt").exists()


def test_csv_keeps_formulas_as_text():
    export("table.csv")
    with open("table.csv", encoding="utf-8-sig", newline="") as file:
        blue, red, _ = csv.DictReader(file)
    assert (blue["answer"], red["answer"]) == ("A blue\n\nsky, 猫.", "'=HYPERLINK(\"x\");'@a")
    assert red["confidence.mean_logprob"] == "-2.0" and red["stats.new_tokens"] == "2"


def test_parquet_keeps_types_even_where_they_change_late():
    line = read("runs/out.jsonl")[0]
    odd = [{"n": 1, "x": 1, "mixed": 1, "names": ["a"]}] * 1100 + [{"x": 0.5, "mixed": "\ud800", "late": {"a": [1]}}]
    write(Path("odd.jsonl"), [line | own | {"record": str(n)} for n, own in enumerate(odd)])
    rows = pyarrow.parquet.read_table(mm.export("odd.jsonl", to="parquet").output).to_pylist()
    names = ("n", "x", "mixed", "names", "late", "answer")
    assert [rows[0][name] for name in names] == [1, 1.0, "1", ["a"], None, line["answer"]]
    assert [rows[-1][name] for name in names[:5]] == [None, 0.5, "\\ud800", None, '{"a": [1]}']


def test_coco_results_load_in_cocos_own_tools():
    from pycocotools.coco import COCO

    images = [{"id": 7, "file_name": "photos/red.png"}, {"id": 9, "file_name": "photos/blue.png"}]
    Path("coco.json").write_text(json.dumps({"info": {}, "images": images, "annotations": []}))
    answers = [line["answer"] for line in run("coco.json").lines]
    results = COCO("coco.json").loadRes(str(mm.export("out.jsonl", "results.json").output))
    assert [results.imgToAnns[number][0]["caption"] for number in (7, 9)] == answers
    Path("photos/red.png").rename("COCO_val2014_000000000042.png")
    run("COCO_val2014_000000000042.png", "named.jsonl")
    assert json.loads(mm.export("named.jsonl", to="coco").output.read_text())[0]["image_id"] == 42


def test_the_review_page_begins_with_the_least_confident():
    page = export(to="review").output.read_text("utf-8")
    pictures = [Image.open(io.BytesIO(base64.b64decode(own))) for own in re.findall(r'base64,([^"]+)', page)]
    assert [*map(colour_of, pictures)] == ["red", "lime", "blue"]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    assert "script" not in tags and ANSWERS["sub/lime.png"][0] in texts and " 14%" in texts
    short = export("short.html", limit=1)
    assert short.records == 1 and "1 least confident of 3" in short.notes[0]


def test_an_unfinished_run():
    blue, red, lime = read("runs/out.jsonl")
    failures = [{**{key: line[key] for key in line if key != "answer"}, "error": "Bad."} for line in (blue, red, red)]
    write(Path("runs/out.jsonl"), [*failures, blue])
    with open("runs/out.jsonl", "a") as file:
        file.write(json.dumps(lime)[:30])
    with pytest.raises(mm.MMDecodeError, match=r"2 of the 3 records .* --partial"):
        export(to="sidecars")
    assert export(to="sidecars", partial=True).records == 1 and len(list(Path().rglob("*.txt"))) == 1
    done = export(to="parquet")
    assert pyarrow.parquet.read_table(done.output)["error"].to_pylist() == ["Bad.", None]
    assert "unfinished run, with 2 of its 3" in done.notes[0]


def test_a_run_that_was_killed_while_merging_its_parts_exports_each_answer_once():
    Path("runs/.out.jsonl.parts").mkdir()
    write(Path("runs/.out.jsonl.parts/1.jsonl"), read("runs/out.jsonl")[1:])
    done = export(to="coco")
    assert done.records == len(json.loads(done.output.read_text())) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/out.jsonl"], "--to: sidecars, metadata"),
        (["runs/out.jsonl", "--to", "sidecar"], "Did you mean 'sidecars'"),
        (["runs/out.jsonl", "-o", "mine.csv"], "already exists"),
        (["runs/out.jsonl", "--to", "csv", "-o", "runs/out.jsonl", "--overwrite"], "is the run itself"),
        (["runs/out.jsonl", "--to", "csv", "--prefix", "x"], "--prefix is for"),
        (["mine.csv", "--to", "parquet"], "line 1 was not written by"),
    ],
)
def test_mistakes(capsys, tmp_path, arguments, message):
    Path("mine.csv").write_text("mine\n")
    before = visible_files(tmp_path)
    assert message in shown.command(capsys, "export", *arguments, status=2).err
    assert visible_files(tmp_path) == before and not list(tmp_path.rglob("*.partial"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("to", ["sidecars", "metadata", "csv", "parquet", "coco", "review"])
def test_a_kill_at_any_step_loses_nothing(tmp_path, to, overwrite):
    target = tmp_path / "target"
    work = partial(export, target if to in ("sidecars", "metadata") else target / "file", to=to, overwrite=overwrite)
    work()
    whole = visible_files(target)
    for step in count(1):
        shutil.rmtree(target)
        target.mkdir()
        old = {name: b"old" for name in whole if overwrite and "/" not in name}
        for name in old:
            (target / name).write_bytes(b"old")
        if not killed_at(step, work):
            break
        left = visible_files(target)
        assert old.keys() <= left.keys() and all(data in (whole[name], old.get(name)) for name, data in left.items())
        work()
        assert visible_files(target) == whole
    assert step > 3
