"""Files that version 0.1 stored are opened whole, and its unfinished work is resumed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import mmdecode as mm
from tests.compat import stored
from tests.compat.harness import RELEASED, assert_as_released, released, tolerance_for
from tests.support import batch

FILES, FACTS = RELEASED / "files", released("files")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    stored.save_model(folder)
    return folder


@pytest.fixture(autouse=True)
def copied_files(tmp_path, monkeypatch, model_folder):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    shutil.copytree(model_folder, tmp_path / "model")
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_bytes())


def released_answers():
    """The finished run's lines, without what depends on the machine."""
    lines = batch.read(FILES / "finished.jsonl")
    lasting = ("new_tokens", "prompt_tokens", "visual_tokens_kept", "finish_reason")
    return [{**line, "stats": {name: line["stats"][name] for name in lasting}} for line in lines]


def test_a_finished_run_is_left_as_it_is():
    summary = stored.run("finished.jsonl")
    assert (summary.records, summary.resumed, summary.failed) == (6, 6, 0)
    assert list(summary) == batch.read(FILES / "finished.jsonl")
    now, then = read("finished.jsonl.manifest.json"), read(FILES / "finished.jsonl.manifest.json")
    assert now["starts"][:1] == then["starts"]


def test_a_finished_run_still_refuses_other_settings():
    with pytest.raises(mm.MMDecodeError, match="top_k"):
        stored.run("finished.jsonl", top_k=3)


def test_an_interrupted_run_resumes():
    whole = (FILES / "interrupted.jsonl").read_bytes().splitlines()[:-1]
    kept = [*map(json.loads, whole), *batch.read(FILES / ".interrupted.jsonl.parts/1-100-1.jsonl")]
    summary = stored.run("interrupted.jsonl")
    assert (summary.records, summary.resumed, summary.failed) == (6, 3, 0)
    assert all(line in list(summary) for line in kept)
    assert_as_released(list(summary), released_answers())
    assert not Path(".interrupted.jsonl.parts").exists()


def test_a_new_run_writes_the_released_fields():
    lines = list(stored.run("new.jsonl"))
    assert_as_released(lines, released_answers())
    assert batch.read(FILES / "finished.jsonl")[0]["stats"].keys() <= lines[0]["stats"].keys()
    now, then = read("new.jsonl.manifest.json"), read(FILES / "finished.jsonl.manifest.json")
    assert now.keys() >= then.keys() and now["starts"][0].keys() >= then["starts"][0].keys()
    assert now["model"].keys() >= then["model"].keys() and now["settings"].keys() >= then["settings"].keys()


def test_saved_answers_are_scored():
    baseline = read(FILES / "compared/results.json")["sets"][0]
    assert_as_released(mm.score("pope", baseline["answers"]), baseline["scores"])


@pytest.mark.parametrize("saved_only", [False, True])
def test_a_comparison_reuses_its_answers(saved_only):
    then = read(FILES / "compared/results.json")
    del then["version"], then["protocol"]["packages"]
    result = stored.compare(saved_only=saved_only)
    assert_as_released(result, then)
    assert read("compared/results.json") == result
    now = {path.name: batch.read(path) for path in Path("compared").glob("*.jsonl")}
    assert now == {path.name: batch.read(path) for path in FILES.glob("compared/*.jsonl")}


def test_a_draft_table_is_read_whole():
    ngram = mm.NGram()
    ngram.table.load("table.json")
    ngram.table.save("again.json")
    assert read("again.json")["entries"] == read("table.json")["entries"]
    assert_as_released(list(stored.run("drafted.jsonl", draft_table="table.json")), released_answers())


def test_a_drafter_still_saves_passes():
    answers = stored.ask_with_drafter("drafter")
    assert [answer.tokens for answer in answers] == FACTS["drafted tokens"]
    # Rounding may reorder a few guesses.
    assert sum(answer.stats.passes for answer in answers) <= FACTS["drafted passes"] + 3


def test_interrupted_training_resumes():
    def distance(folder):
        """From the weights of the training that was never interrupted."""
        ours, theirs = (load_file(own / "drafter.safetensors") for own in (folder, FILES / "drafter"))
        return torch.cat([(ours[name].float() - theirs[name].float()).flatten() for name in theirs]).norm()

    shards = {path: path.stat().st_mtime_ns for path in Path("half-trained/training").glob("answers-*")}
    assert stored.train("half-trained") > 1
    progress = read("half-trained/training/progress.json")
    assert (progress["done"], progress["step"]) == (1, FACTS["steps"])
    assert shards and shards == {path: path.stat().st_mtime_ns for path in shards}
    assert distance(Path("half-trained")) < 0.5 * distance(FILES / "half-trained")


@pytest.mark.parametrize("name", stored.GENERATORS)
def test_a_picture_is_drawn_again_from_its_metadata_and_checkpoint(name):
    with Image.open(f"{name}.png") as old:
        entries, pixels = dict(old.info), np.asarray(old, int)
    record = json.loads(entries.pop("mmdecode"))
    options = {key: value for key, value in record.items() if key not in ("version", "model", "approximate")}
    picture = mm.load(record["model"], device="cpu").draw(**options)
    assert_as_released(picture.tokens, FACTS[name], tolerance_for(name))
    picture.save("new.png")
    with Image.open("new.png") as new:
        assert np.abs(np.asarray(new, int) - pixels).max() <= 1
        assert_as_released(new.info, entries)
        assert_as_released(json.loads(new.info["mmdecode"]), record)


def test_a_picture_of_kept_patches_is_known_and_replaced():
    before = Path("kept.png").stat().st_mtime_ns
    stored.show_kept()
    assert Path("kept.png").stat().st_mtime_ns != before
