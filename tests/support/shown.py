"""Pictures of one colour, and what a model is really handed when a run asks about them."""

import base64
import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image, ImageColor

import mmdecode as mm
from mmdecode.cli import main
from tests.support import literate

COLOURS = ("red", "lime", "blue", "yellow", "white", "black")


def content(colour, kind="PNG"):
    Image.new("RGB", (24, 16), colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def encoded(colour, kind="PNG"):
    return base64.b64encode(content(colour, kind)).decode()


def url(colour):
    return f"data:image/png;base64,{encoded(colour)}"


def paint(folder, *names):
    """Each name has its colour in it."""
    for name in names or [f"{colour}.png" for colour in COLOURS]:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content(next(colour for colour in COLOURS if colour in name)))


def colour_of(image):
    pixel = image.getpixel((0, 0))
    return min(COLOURS, key=lambda name: sum(abs(a - b) for a, b in zip(ImageColor.getrgb(name), pixel, strict=True)))


@dataclass
class Shown:
    prompts: list  # as the engine got them, in the input's order, with [colour] in the place of each image's tokens
    requests: list
    lines: list
    notes: list


def run(inputs, output="out.jsonl", vlm=None, **settings):
    vlm, requests, add = vlm or literate.vlm(), {}, mm.Engine.add

    def spy(engine, request):
        requests[request.tag] = request
        return add(engine, request)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(mm.Engine, "add", spy)
        summary = mm.run(inputs, output, model=vlm, **{"max_new_tokens": 2, "progress": False, **settings})
    notes = [str(own.message) for own in caught if own.category is mm.InputWarning]
    assert set(summary.notes) <= set(notes)
    ordered = [requests[number] for number in sorted(requests)]
    return Shown([_spelt(vlm, own.prompt) for own in ordered], ordered, list(summary), notes)


def _spelt(vlm, prompt):
    text = vlm.processor.tokenizer.decode(prompt.ids).removeprefix("<s>")
    for visual in prompt.images:
        text = re.sub(f"(?:<image>){{{visual.tokens}}}", f"[{colour_of(visual.source)}]", text, count=1)
    return text


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main([*map(str, arguments)])
    output = capsys.readouterr()
    assert ended.value.code == status, output.err
    return output
