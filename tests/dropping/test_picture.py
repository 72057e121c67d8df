import numpy as np
import pytest
from PIL import Image

import mmdecode as mm
from mmdecode.cli import main
from tests.dropping import models
from tests.support import calls, tiny

SIDE, LEFT, TOP, STEP = 384, 10, 52, 394  # of the panels


def lit(sheet, column, cells, row=0):
    """The brightness at the centre of each cell of a square panel, as a share of the first panel's."""
    centres = ((np.arange(cells) + 0.5) * SIDE / cells).astype(int)
    pixels, top = np.asarray(sheet, float).sum(2), TOP + row * (SIDE + TOP)
    shaded, plain = (pixels[np.ix_(top + centres, LEFT + at * STEP + centres)] for at in (column, 0))
    return shaded / plain


def test_each_stage_lights_the_patches_that_it_kept():
    asking = calls.call(mm.wrap(*models.build("llava")), "pyramiddrop", max_new_tokens=2, show_kept=True)
    (output,) = asking.run([asking.ask(tiny.picture(0), "What?", 0)])
    row, sheet = output.row, asking.answer(output).kept
    assert sheet.width == LEFT + 5 * STEP
    for column, layer in enumerate((0, 2, 4, 6), 1):
        layout = row.layouts[layer]
        kept = (layout.origin[layout.visual] - row.layouts[0].visual[0]).tolist()
        assert np.flatnonzero(lit(sheet, column, 7) > 0.9).tolist() == kept
    assert len(kept) == 6


def test_the_cache_panel_shows_how_many_layers_kept_a_patch():
    answer = mm.wrap(*models.build("llava")).ask(tiny.picture(0), methods="evict", max_new_tokens=1, show_kept=True)
    assert lit(answer.kept, 1, 7).min() > 0.99
    assert ((lit(answer.kept, 2, 7) - 0.15) / 0.85).sum() == pytest.approx(12, abs=0.3)


def test_tiles_and_the_overview_are_drawn_apart():
    vlm = mm.wrap(*models.build("idefics3"))
    sheet = vlm.ask(tiny.picture(0, (96, 96)), methods="tiledrop:keep=0.3", max_new_tokens=1, show_kept=True).kept
    assert (lit(sheet, 1, 12) > 0.9).sum() == 2 * 16
    assert (lit(sheet, 1, 4, row=1) > 0.9).all()


def test_the_command_replaces_only_its_own_pictures(tiny_folder, tmp_path):
    photo, other, target = (tmp_path / f"{name}.png" for name in ("photo", "other", "kept"))
    for path in (photo, other):
        tiny.picture(0).save(path)
    before = photo.read_bytes()

    def ask(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["ask", "--model", tiny_folder, "-m", "fastv", "--max-new-tokens", "2", *map(str, arguments)])
        return ending.value.code

    assert ask(photo, "--show-kept", target) == ask(photo, "--show-kept", target) == 0
    assert Image.open(target).width == LEFT + 3 * STEP
    for wrong in (photo, other, tmp_path, tmp_path / "kept.txt"):
        assert ask(photo, "--show-kept", wrong) == 2
    assert ask(target, "--show-kept", target) == ask("-p", "Hi", "--show-kept", target) == 2
    assert photo.read_bytes() == other.read_bytes() == before
