"""`compare_pictures` and its sheet."""

import base64
import io
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mmdecode as mm
from mmdecode.api.drawing import drawing_of
from tests.support import generators


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(mm.compare_pictures, progress=False)


def shown(page="pictures.html"):
    found = re.findall(r'src="data:image/png;base64,([^"]+)"', Path(page).read_text())
    return [Image.open(io.BytesIO(base64.b64decode(own))).tobytes() for own in found]


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_the_likelihood_is_the_enumerated_one(temperature):
    generator = generators.Enumerated((2, 2))
    pictures = mm.wrap(generator).draw_many(count=5, seed=0, temperature=3)
    chances = generator.distribution(temperature)
    found = drawing_of(generator, {"temperature": temperature, "top_k": 1}).log_likelihoods(pictures)
    assert found == pytest.approx([math.log(chances[tuple(own.tokens)]) / 4 for own in pictures], abs=1e-5)


@pytest.mark.parametrize("family", ["var", "nar", "emu3"])
def test_the_likelihood_is_that_of_forced_decoding(family):
    made = getattr(generators, family)()
    painter, prompt, options = (mm.wrap(*made), "a fox", {"size": 6}) if family == "emu3" else (made, 2, {})
    picture, drawing = painter.draw(prompt, seed=0, **options), drawing_of(painter.generator, options)
    forced, codes = generators.Forced(picture.tokens), list(drawing.frame.codes)
    painter.draw(prompt, temperature=0, methods=forced, **options)
    logs = forced.results()[1][:, codes].log_softmax(-1)
    expected = [logs[at, codes.index(token)] for at, token in enumerate(picture.tokens) if token in codes]
    assert drawing.log_likelihoods([picture]) == pytest.approx([float(torch.stack(expected).mean())], abs=1e-4)


def test_an_exact_method_changes_nothing_and_an_approximate_one_does(compare):
    painter = generators.llamagen(6)
    result = compare([1, 2], ["jacobi:window=4", "zipar:window={2,6}"], model=painter, count=2, seed=3, guidance=2)
    plain, jacobi, narrow, whole = result["sets"]
    assert [own["passes"] for own in (plain, narrow, whole)] == [36, 20, 36] and result["n"] == 4
    assert [own["approximate"] for own in result["sets"]] == [False, False, True, True]
    assert jacobi["same_tokens"] == whole["same_tokens"] == 1 > narrow["same_tokens"]
    assert jacobi["change"]["value"] == 0 and narrow["change"]["high"] < 0
    expected = [
        painter.draw_many([1, 2], count=2, seed=3, guidance=2, methods=methods)
        for methods in (None, None, "zipar:window=2", None)
    ]
    assert shown() == [own.image.tobytes() for row in zip(*expected, strict=True) for own in row]


def test_options_and_loaded_refiners_as_sets(compare):
    painter = generators.var()
    result = compare([1], {"relay": [mm.VARCoDe(generators.var(1), 2)], "weak": "guidance=1"}, model=painter, count=3)
    assert [own["name"] for own in result["sets"]] == ["plain", "relay", "weak"]
    assert all(own["change"]["value"] < 0 for own in result["sets"][1:])


@pytest.mark.parametrize(("family", "sets"), [("mar", ["recap", "iterations=4"]), ("student", "steps=1")])
def test_continuous_tokens_have_no_likelihood(compare, family, sets):
    result = compare([1], sets, model=getattr(generators, family)(), steps=2)
    assert all(own["log_likelihood"] is None for own in result["sets"]) and "no likelihood" in result["notes"][-1]
    assert np.diff([own["passes"] for own in result["sets"]])[-1] < 0


def test_a_sets_option_goes_over_a_records(compare):
    result = compare([{"prompt": 3, "guidance": 4}], ["guidance={1,4}"], model=generators.llamagen(4), guidance=2)
    assert [own["same_tokens"] == 1 for own in result["sets"]] == [True, False, True]


def test_prompts_and_names_stay_text(compare):
    prompt = "<script>alert(1)</script> & {{ 7 * 7 }}"
    compare([prompt], {"<b>bold": "zipar"}, model=mm.wrap(*generators.janus()))
    page = Path("pictures.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;alert(1)&lt;/script&gt; &amp; {{ 7" in page


def test_only_a_sheet_is_replaced(compare):
    painter = generators.llamagen(3)
    for _ in range(2):
        compare([1], "zipar", model=painter)
    Path("mine.html").write_text("mine")
    with pytest.raises(mm.MMDecodeError, match=r"mine\.html"):
        compare([1], "zipar", "mine.html", model=painter)
    assert Path("mine.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("prompts", "sets", "options", "message"),
    [
        ([1], [], {}, "at least one set"),
        (1, "zipar", {}, "must be a list"),
        ([1], "vcd", {}, "is for text"),
        ([1], "beams=2", {}, "option of a set"),
        ([1, 99], "zipar", {}, "Unknown class 99"),
        ([1], "zipar", {"output": "sheet.png"}, "must end in .html"),
        ([1], "zipar", {"count": 5000}, "the limit is 5,000"),
        ([1], "zipar", {"methods": "jacobi"}, "in the sets"),
        ([1], "zipar", {"guidence": 2}, "Did you mean 'guidance'"),
    ],
)
def test_refusals(compare, prompts, sets, options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        compare(prompts, sets, model=generators.llamagen(3), **options)
    assert not list(Path().iterdir())
