import resource
from contextlib import contextmanager

import pytest
import torch

import mmdecode as mm
from mmdecode.jobs import worker
from mmdecode.utils.files import atomic_write, write_tensors
from mmdecode.utils.pictures import save_png
from tests.support import batch, tiny


@contextmanager
def full_disk(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_file_is_replaced_whole_and_keeps_its_permissions(tmp_path):
    path = tmp_path / ("n" * 250)
    path.write_text("old")
    path.chmod(0o600)
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with atomic_write(path) as scratch:
        scratch.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777, [*tmp_path.iterdir()]) == ("new", 0o600, [path])


@pytest.mark.parametrize(
    "save",
    [
        lambda path: mm.NGram().table.save(path),
        lambda path: write_tensors(path, {"a": torch.zeros(100)}),
        lambda path: save_png(tiny.picture(0), path, {}, overwrite=True),
    ],
)
def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path, save):
    (path := tmp_path / "mine.png").write_text("old")
    with pytest.raises(OSError, match=r"Cannot write \S*mine.png: .*too large"), full_disk(10):
        save(path)
    assert (path.read_text(), [*tmp_path.iterdir()]) == ("old", [path])


@pytest.mark.parametrize("seconds", [0, 60])
def test_answers_are_finished_when_the_draft_table_cannot_be_saved(questions, tmp_path, monkeypatch, seconds):
    options = {"model": tiny.vlm("llava"), "max_new_tokens": 4, "progress": False}
    whole = batch.essence(mm.run(questions, tmp_path / "whole.jsonl", **options))
    drafter = mm.NGram()
    for token in range(5000):
        drafter.table.learn([token], {1: 1})
    monkeypatch.setattr(worker, "_SAVE_SECONDS", seconds)
    with pytest.raises(OSError, match=r"words\.table.*answers are written"), full_disk(30_000):
        mm.run(questions, tmp_path / "out.jsonl", methods=drafter, draft_table=tmp_path / "words.table", **options)
    assert batch.essence(batch.read(tmp_path / "out.jsonl")) == whole
    assert not list(tmp_path.glob(".*"))
