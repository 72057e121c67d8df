"""Checking the methods' settings."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Method
from mmdecode.core.model import Adapter
from mmdecode.errors import require, unknown


def number(method: Method, name: str, low: float = 0, high: float = math.inf, whole: bool = False) -> None:
    """Refuse a setting that is not a finite number from `low` to `high`."""
    value = getattr(method, name)
    kind = "a whole number" if whole else "a number"
    bounds = f"of {low} or more" if high == math.inf else f"between {low} and {high}"
    require(
        isinstance(value, Integral if whole else Real) and math.isfinite(value) and low <= float(value) <= high,
        f"{method.name}'s {name} must be {kind} {bounds}, not {value!r}.",
    )


def text(method: Method, name: str) -> None:
    value = getattr(method, name)
    require(isinstance(value, str) and value.strip(), f"{method.name}'s {name} must be some text, not {value!r}.")


def choice(method: Method, name: str, options: Collection[str]) -> None:
    """Refuse a setting that is neither `None` nor one of `options`."""
    value = getattr(method, name)
    if value is not None and str(value) not in options:
        raise unknown(f"{method.name} {name}", str(value), options)


def freeze_layers(method: Method, name: str = "layers") -> None:
    """Turn a setting that names layers, such as a list or a range, into a tuple. `None` stays."""
    given = vars(method)[name]
    if given is not None:
        layers = tuple(given) if isinstance(given, Iterable) else (given,)
        require(
            layers and all(isinstance(layer, Integral) for layer in layers),
            f"{method.name}'s {name} must be one or more whole numbers, not {given!r}.",
        )
        vars(method)[name] = tuple(map(int, layers))


def check_layers(method: Method, layers: Collection[int], last: int, name: str = "layers") -> None:
    require(
        all(0 <= layer <= last for layer in layers),
        f"{method.name}'s {name} must be between 0 (the embeddings) and {last} on this model, not {list(layers)}.",
    )


def check_processor(adapter: Adapter) -> None:
    """Load the processor now, since that can fail, for a method that reads or writes text or raw images."""
    _ = VisionAdapter.of(adapter).processor
