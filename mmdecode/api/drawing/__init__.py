"""One set of methods and options on one image generator, checked once and then used for any number of pictures."""

import inspect
from collections.abc import Mapping
from typing import Any

from mmdecode.adapters.generators.base import DistilledGenerator, Generator, MaskedGenerator
from mmdecode.api.drawing.base import Drawing, read_size
from mmdecode.api.drawing.distilled import DistilledDrawing
from mmdecode.api.drawing.masked import MaskedDrawing
from mmdecode.api.drawing.pictures import Picture, Sketch
from mmdecode.api.drawing.tokens import CausalDrawing
from mmdecode.errors import UnsupportedError, unknown

__all__ = ["CausalDrawing", "Drawing", "Picture", "Sketch", "drawing_of", "read_size"]

_KINDS = ((MaskedGenerator, MaskedDrawing), (DistilledGenerator, DistilledDrawing), (Generator, CausalDrawing))


def _options(kind: type) -> set[str]:
    parameters = inspect.signature(kind).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def drawing_of(generator: Generator, options: Mapping[str, Any]) -> Drawing:
    kind: Any = next(drawing for base, drawing in _KINDS if isinstance(generator, base))
    options = {name: value for name, value in options.items() if value is not None}
    known = _options(Drawing) | _options(kind)
    if strange := options.keys() - known:
        name = min(strange)
        if any(name in _options(other) for _, other in _KINDS):
            raise UnsupportedError(f"{name} does not apply to {type(generator).__name__}. Leave it out.")
        raise unknown("option", name, {*known, "seed", "progress", "on_preview"})
    drawing: Drawing = kind(generator, **options)
    return drawing
