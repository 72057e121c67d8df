"""Methods by name: the built-in ones, and those of plug-ins and local files."""

from importlib.metadata import entry_points

from mmdecode import dropping, hallucination, image_ar, speculative, verification
from mmdecode.api import local_methods
from mmdecode.core.method import Method
from mmdecode.errors import MMDecodeError, require, unknown

ENTRY_POINTS = "mmdecode.methods"


def builtin() -> dict[str, type[Method]]:
    packages = (hallucination, verification, speculative, dropping, image_ar)
    exports = (getattr(package, name) for package in packages for name in package.__all__)
    return {kind.__name__.lower(): kind for kind in exports if isinstance(kind, type) and issubclass(kind, Method)}


def names() -> list[str]:
    return list(dict.fromkeys([*builtin(), *(point.name.lower() for point in entry_points(group=ENTRY_POINTS))]))


def lookup(name: str) -> type[Method]:
    if kind := builtin().get(name.lower()):
        return kind
    if local_methods.NAME.match(name):
        return local_methods.load(name)
    for point in entry_points(group=ENTRY_POINTS):
        if point.name.lower() == name.lower():
            try:
                kind = point.load()
            except (ImportError, AttributeError) as error:
                raise MMDecodeError(f"The plug-in method {name!r} ({point.value}) failed to load: {error}") from error
            require(isinstance(kind, type) and issubclass(kind, Method), f"{point.value} is not a method class.")
            return kind
    raise unknown("method", name, names())
