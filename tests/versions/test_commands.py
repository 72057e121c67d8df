"""The command line on a saved model, which needs most of the other libraries."""

import json

import pytest

from mmdecode.cli import main
from tests.support import tiny

TEXTS = ("What?", "Where is it?")


@pytest.fixture
def photo(tmp_path):
    tiny.picture(0).save(path := tmp_path / "a.png")
    return path


def succeeds(folder, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--model", folder, "--max-new-tokens", "6", "-m", "vcd:alpha=0"])
    return stop.value.code == 0


def answer(photo, text):
    return tiny.vlm("llava").ask(photo, text, max_new_tokens=6).text


def test_ask(tiny_folder, photo, capsys):
    assert succeeds(tiny_folder, "ask", photo, "-p", TEXTS[0])
    assert capsys.readouterr().out == answer(photo, TEXTS[0]) + "\n"


def test_run(tiny_folder, photo, tmp_path):
    questions, output = tmp_path / "questions.csv", tmp_path / "answers.jsonl"
    questions.write_text("image,question\n" + "".join(f"a.png,{text}\n" for text in TEXTS))
    assert succeeds(tiny_folder, "run", questions, "-o", output)
    answers = [json.loads(line)["answer"] for line in output.read_text().splitlines()]
    assert answers == [answer(photo, text) for text in TEXTS]
