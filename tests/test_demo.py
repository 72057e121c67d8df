"""What `make demo` runs."""

import pytest

import mmdecode as mm
from examples.demo import caption, install


def test_the_caption_is_of_the_photo_and_ends_on_a_whole_sentence(smolvlm, monkeypatch, capsys):
    monkeypatch.setattr(mm, "load", {caption.MODEL: smolvlm}.get)
    monkeypatch.setattr(caption, "MAX_NEW_TOKENS", 32)
    caption.main()
    shown = capsys.readouterr().out.strip()
    assert "cat" in shown and shown.endswith(".")


@pytest.mark.parametrize(
    ("passing", "borrows"),
    [({install.HAS_TORCH, install.CAN_RUN}, [True]), ({install.HAS_TORCH}, [True, False]), (set(), [False])],
    ids=["a working torch", "one among packages that clash", "no torch"],
)
def test_torch_is_borrowed_only_if_that_works(passing, borrows, monkeypatch, tmp_path):
    installs = []
    monkeypatch.setattr(install, "succeeds", lambda python, code: code in passing)
    monkeypatch.setattr(install, "install", lambda folder, borrowed: installs.append(bool(borrowed)))
    install.main(tmp_path)
    assert installs == borrows
