"""Files of prompts, folders of pictures, and resuming."""

import io
import json
import os
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import openpyxl
import pytest
import torch
from PIL import Image

import mmdecode as mm
from mmdecode.jobs.picture_orders import read_orders
from tests.support import generators, shown, tiny_clip
from tests.support.batch import read, write
from tests.support.killing import killed_at, visible_files


@pytest.fixture(scope="module")
def painter():
    return mm.wrap(*generators.janus())


@pytest.fixture
def draw(painter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(mm.draw_batch, model=painter, progress=False)


FOX, CAT = "a fox, red", "un café"
FILES = {
    "lines.txt": f"{FOX}\n\n{CAT}\n",
    "lines.csv": f"{FOX}\n{CAT}\n",
    "parti.tsv": f"Prompt\tCategory\n{FOX}\tAnimals\n{CAT}\tFood\n",
    "table.txt": f"id\tprompt\n1\t{FOX}\n2\t{CAT}\n",
    "table.csv": f'id,Caption\n1,"{FOX}"\n2,{CAT}\n',
    "column.csv": f'prompt\n"{FOX}"\n{CAT}\n',
    "geneval.jsonl": "".join(json.dumps({"tag": "x", "prompt": text}) + "\n" for text in (FOX, CAT)),
    "lines.dat": "".join(json.dumps({"text": text}) + "\n" for text in (FOX, CAT)),
    "strings.json": json.dumps([FOX, CAT]),
    "keyed.json": json.dumps({"a": {"prompt": FOX}, "b": {"prompt": CAT}}),
    "book.xlsx": None,
}


@pytest.mark.parametrize("name", FILES)
def test_files_of_prompts(tmp_path, name):
    if FILES[name] is None:
        book = openpyxl.Workbook()
        for text in ("Prompt", FOX, CAT):
            book.active.append([text])
        book.save(tmp_path / name)
    else:
        (tmp_path / name).write_text(FILES[name], "utf-8")
    assert [order.prompt for order in read_orders(tmp_path / name, None, None, None, print)] == [FOX, CAT]


def test_lines_that_only_look_like_records(tmp_path):
    lines = ["{red|blue} fox", "[cat:dog:0.5]", "text"]
    for first in range(3):
        (tmp_path / "a.txt").write_text("\n".join(lines[first:]))
        assert [order.prompt for order in read_orders(tmp_path / "a.txt", None, None, None, print)] == lines[first:]
    (tmp_path / "a.csv").write_text("fox, red\nshop sign, text\ncat, black\n")
    assert len(read_orders(tmp_path / "a.csv", None, None, None, print)) == 3


def test_each_record_has_its_own_name_seed_guidance_and_negative_prompt(draw, painter):
    Path("in.csv").write_text(
        "prompt;name;seed;guidance;negative prompt;style\n"
        "a fox;wild/fox.png;7;2,5;blurry;oil\na cat;;;;;ink\na dog;dog;7;1;;ink\n"
    )
    drawn = draw("in.csv", "out", seed=3, count=2, guidance=4, prompt_template="{prompt} in {style}")
    rows = read("out/metadata.jsonl")
    names = [f"{stem}-{copy}.png" for stem in ("wild/fox", "00002", "dog") for copy in (1, 2)]
    assert [row["file_name"] for row in rows] == names and drawn.files == [Path("out", name) for name in names]
    wishes = [("a fox in oil", 2.5, "blurry"), ("a cat in ink", 4, None), ("a dog in ink", 1, None)]
    assert [(row["prompt"], row["guidance"], row["negative_prompt"]) for row in rows[::2]] == wishes
    assert rows[0]["seed"] == rows[4]["seed"] == 7 and len({row["seed"] for row in rows}) == 4
    for row, file in zip(rows, drawn.files, strict=True):
        alone = painter.draw(row["prompt"], **{key: row[key] for key in ("seed", "guidance", "negative_prompt")})
        assert Image.open(file).tobytes() == alone.image.tobytes()
    assert Image.open(drawn.files[0]).tobytes() != painter.draw("a fox in oil", seed=7).image.tobytes()


def test_a_folder_and_a_sheet_have_the_pictures_of_draw_many(draw, painter):
    expected = [own.image.tobytes() for own in painter.draw_many(["a", "b"], count=2, seed=5)]
    for output in ("cfg7.5/", "all.png"):
        assert [Image.open(file).tobytes() for file in draw(["a", "b"], output, count=2, seed=5).files] == expected


def test_only_the_same_pictures_are_resumed(draw):
    draw(["a", "b"], "out")
    before = visible_files(Path("out"))
    assert draw(["a", "b", "c"], "out", batch_size=1).resumed == 2
    for changed in ({"guidance": 2}, {"seed": 1}, {"methods": "jacobi:variant=sjd"}):
        with pytest.raises(mm.MMDecodeError, match="is not this picture"):
            draw(["a", "b"], "out", **changed)
    assert draw(["a", "x"], "out", overwrite=True).resumed == 1
    assert Path("out/00001.png").read_bytes() == before["00001.png"]
    assert [row["prompt"] for row in read("out/metadata.jsonl")] == ["c", "a", "x"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("output", ["target", "target/all.png"])
def test_a_kill_at_any_step_loses_nothing(draw, output, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # a forked process has no thread pool
    work, target = partial(draw, ["a", "b"], output, seed=0, batch_size=1), Path("target")
    work()
    whole = visible_files(target)
    for step in count(1):
        shutil.rmtree(target)
        if not killed_at(step, work):
            break
        pictures = {name: data for name, data in visible_files(target).items() if name.endswith(".png")}
        assert pictures.items() <= whole.items()
        if "all.png" not in pictures:
            assert work().resumed == len(pictures)
        assert visible_files(target) == whole
    assert step > 8


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"prompt": "a", "name": "../x"}], "line 1: '../x' cannot name a picture"),
        ([{"prompt": "a", "name": "x"}, {"prompt": "b", "name": "X.png"}], "would both be saved"),
        ([{"prompt": "a", "seed": "soon"}], "the seed must be a whole number"),
        ([{"prompt": "a"}, {"prompt": "b", "guidance": 1, "negative_prompt": "c"}], "line 2: A negative prompt"),
        ([{"prompt": "a"}, {"prompt": " "}], "line 2: the prompt is empty"),
        ([{"words": "a"}], "Name one of words with --prompt-field"),
    ],
)
def test_a_bad_record_is_refused_before_any_picture(draw, records, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        draw(write(Path("in.jsonl"), records), "out")
    assert not Path("out").exists()


def test_another_index_is_not_replaced(draw):
    Path("out").mkdir()
    write(Path("out/metadata.jsonl"), [{"file_name": "a.png", "text": "mine"}])
    with pytest.raises(mm.MMDecodeError, match="was not written by `draw`"):
        draw(["a"], "out", overwrite=True)


def test_the_command_and_score_clip(draw, tmp_path, capsys):
    for part in generators.janus():
        part.save_pretrained("janus")
    write(Path("in.jsonl"), [{"prompt": "a fox?", "tag": "x"}, {"prompt": "a cat", "tag": "y"}])
    arguments = ["draw", "--prompts", "in.jsonl", "-o", "out", "--model", "janus"]
    assert "do not change the pictures: tag" in shown.command(capsys, *arguments).err
    assert "2 of 2 pictures were there already" in shown.command(capsys, *arguments).err
    clip = tiny_clip.save(tmp_path)
    listed = [{"image": f"out/0000{n}.png", "caption": text} for n, text in enumerate(["a fox?", "a cat"], 1)]
    expected = mm.score("clip", listed, clip_model=clip)
    for answers in ("out", "out/metadata.jsonl"):
        scores = json.loads(shown.command(capsys, "score", "clip", answers, "--clip-model", clip, "--json").out)
        assert (scores["n"], scores["clip_score"], scores["length"]) == (2, expected["clip_score"], 2.5)
    assert all("Describe this image" in prompt for prompt in shown.run("out").prompts)


def test_a_picture_shows_in_a_notebook(painter):
    picture = painter.draw("a fox", seed=0)
    assert Image.open(io.BytesIO(picture._repr_png_())).tobytes() == picture.image.tobytes()
