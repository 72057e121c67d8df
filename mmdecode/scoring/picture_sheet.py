"""The figures and the page of a comparison of pictures. The first set is the plain model."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from mmdecode.scoring.intervals import FEW_PHOTOS, RESAMPLES, interval
from mmdecode.scoring.tables import grid
from mmdecode.utils.pages import template, thumbnail

if TYPE_CHECKING:
    from mmdecode.api.drawing import Picture

VERSION = 1
TITLES = ("Set", "Passes", "Seconds", "Speed", "Same tokens, %", "Log-likelihood", "Change")

_LARGEST_TINY = 96  # pixels along a side, up to which a picture is shown without loss


class Measured(NamedTuple):
    picture: Picture
    seconds: float
    log_likelihood: float | None  # per token, under the plain model; continuous tokens have none


def _resampled_means(values: Sequence[float]) -> np.ndarray:
    """Every call for as many pictures draws the same resamples, which pairs them."""
    chosen = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    means: np.ndarray = np.array(values)[chosen].mean(1)
    return means


def _same_share(one: Picture, other: Picture) -> float:
    return float(np.mean([ours == theirs for ours, theirs in zip(one.tokens, other.tokens, strict=True)]))


def _figures(name: str, own: Sequence[Measured], plain: Sequence[Measured]) -> dict[str, Any]:
    pairs = list(zip(own, plain, strict=True))
    seconds, plain_seconds = [each.seconds for each in own], [each.seconds for each in plain]
    speeds = _resampled_means(plain_seconds) / _resampled_means(seconds)
    figures = {
        "name": name,
        "approximate": own[0].picture.settings["approximate"],
        "passes": float(np.mean([each.picture.stats.passes for each in own])),
        "seconds": float(np.mean(seconds)),
        "speed": {"value": sum(plain_seconds) / sum(seconds), **interval(speeds)},
        "same_tokens": float(np.mean([_same_share(ours.picture, theirs.picture) for ours, theirs in pairs])),
        "log_likelihood": None,
        "change": None,
    }
    if own[0].log_likelihood is not None:
        ours, theirs = (np.array([each.log_likelihood for each in measured]) for measured in (own, plain))
        change = {"value": float((ours - theirs).mean()), **interval(_resampled_means((ours - theirs).tolist()))}
        figures |= {"log_likelihood": float(ours.mean()), "change": change}
    return figures


def summary(model: str, sets: Sequence[tuple[str, Sequence[Measured]]]) -> dict[str, Any]:
    plain = sets[0][1]
    notes = []
    if len(plain) < FEW_PHOTOS:
        notes.append(f"With fewer than {FEW_PHOTOS} pictures for each set, the intervals come out too narrow.")
    if plain[0].log_likelihood is None:
        notes.append("This model's tokens are continuous, and it gives them no likelihood.")
    settings = {name: value for name, value in plain[0].picture.settings.items() if name not in ("model", "methods")}
    figures = [_figures(name, own, plain) for name, own in sets]
    return {"version": VERSION, "model": model, "n": len(plain), "settings": settings, "sets": figures, "notes": notes}


def _with_interval(figure: Mapping[str, float] | None, form: str) -> str:
    return "" if figure is None else f"{figure['value']:{form}} [{figure['low']:{form}}, {figure['high']:{form}}]"


def _rows(result: Mapping[str, Any]) -> list[list[str]]:
    return [
        [
            own["name"] + " (approximate)" * own["approximate"],
            f"{own['passes']:.1f}",
            f"{own['seconds']:.3g}",
            _with_interval(own["speed"], ".2f") if number else "",
            f"{100 * own['same_tokens']:.1f}" if number else "",
            "" if own["log_likelihood"] is None else f"{own['log_likelihood']:.3f}",
            _with_interval(own["change"], "+.3f") if number else "",
        ]
        for number, own in enumerate(result["sets"])
    ]


def table(result: Mapping[str, Any]) -> str:
    return grid([TITLES, *_rows(result)])


def _data_url(image: Image.Image) -> str:
    if max(image.size) > _LARGEST_TINY:
        return f"data:image/jpeg;base64,{thumbnail(image)}"
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render(result: Mapping[str, Any], shown: Sequence[Sequence[Measured]]) -> str:
    """`shown` has each set's pictures."""
    page = template(__package__, "picture_sheet.html.jinja")
    return page.render(result, titles=TITLES, rows=_rows(result), gallery=[*zip(*shown, strict=True)], url=_data_url)
