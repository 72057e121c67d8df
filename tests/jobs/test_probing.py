from pathlib import Path

import pytest

import mmdecode as mm
from tests.support import literate
from tests.support.batch import write
from tests.support.shown import content, paint, run


def ask_about(folder, image):
    rows = [{"image": image, "question": f"Is it {label}?", "label": label} for label in ("yes", "no")]
    return write(Path(folder, "questions.jsonl"), rows)


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_input_of_a_run_keeps_its_own_images():
    paint("a", "red.png")
    paint("b", "red.png")
    Path("b/red.png").write_bytes(content("blue"))
    run([ask_about("a", "red.png"), ask_about("b", "red.png")])
    assert mm.fit_probe("out.jsonl", "probe.json", model=literate.vlm())["photos"] == 2


@pytest.mark.parametrize("images", [None, "photos"])
def test_a_runs_images_are_found_from_another_folder(monkeypatch, images):
    paint("photos", "red.png")
    run(ask_about("." if images else "photos", "red.png"), "runs/out.jsonl", images=images)
    monkeypatch.chdir("runs")
    assert mm.fit_probe("out.jsonl", "probe.json", model=literate.vlm())["photos"] == 1
