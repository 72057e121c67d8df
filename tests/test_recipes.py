"""docs/recipes.md, command by command, on real weights."""

import shlex
import shutil
from pathlib import Path

from tests.conftest import REPOSITORY
from tests.support.batch import read
from tests.support.shown import command, encoded
from tests.test_docs import blocks

PAGE = REPOSITORY / "docs/recipes.md"


def test_recipes(smolvlm, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmdecode.api.load", lambda *_, **__: smolvlm)
    Path("photos").mkdir()
    shutil.copy(photos[1], "photos/a.jpg")
    Path("questions.tsv").write_text(
        f"index\timage\tquestion\tA\tB\tC\tD\tanswer\n0\t{encoded('red')}\tWhat colour?\tblue\tgreen\tred\tgrey\tC\n"
    )
    for line in "".join(blocks(PAGE, "sh")).splitlines():
        assert "cut off" not in command(capsys, *shlex.split(line)[1:]).out
    found = {}
    exec(*blocks(PAGE, "python"), found)

    (alt,), (row,) = read("alt.jsonl"), read("dataset/metadata.jsonl")
    assert alt["answer"].endswith(".") and "<img" in Path("alt.html").read_text()
    assert Path("photos/a.txt").read_text().split() == row["text"].split() and row["text"].endswith(".")
    assert row["text"].startswith("sks style, ") and Path("dataset", row["file_name"]).exists()
    assert found["accuracy"] == 1
