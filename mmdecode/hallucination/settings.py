"""Checking settings that name layers, and what a method needs of the model."""

from collections.abc import Collection, Iterable
from numbers import Integral

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Method
from mmdecode.core.model import Adapter
from mmdecode.errors import require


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
