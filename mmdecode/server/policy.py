"""Which methods a client may ask for. It never names a file, and never sets a size without a bound."""

from collections.abc import Sequence
from functools import lru_cache

from mmdecode.api import registry, specs
from mmdecode.api.splitting import split_methods
from mmdecode.core.method import Method
from mmdecode.core.notation import settings
from mmdecode.errors import MMDecodeError, require, unknown
from mmdecode.server.config import ServerConfig
from mmdecode.server.errors import ApiError
from mmdecode.server.protocol import MAX_BEAMS

_LOADING = frozenset({"path", "model", "scorer", "saliency", "draft", "refiner"})  # they name a file or a hub model
_MAX_METHODS, _MAX_SPEC, _MAX_ITEMS = 6, 1000, 256
_MOST = 1000  # for any number but these, which multiply a request's work or memory
_OWN_MOST = {
    "beams": MAX_BEAMS,
    "candidates": 8,
    "trials": 16,
    "paths": 8,
    "path_length": 128,
    "length": 512,
    "nodes": 64,
    "window": 128,
    "order": 8,
    "capacity": 200_000,
}


def open_methods() -> list[str]:
    """The built-in methods that load no files."""
    builtin = registry.builtin()
    return [name for name, kind in builtin.items() if _LOADING.isdisjoint(item.name for item in settings(kind))]


class MethodPolicy:
    def __init__(self, name: str, config: ServerConfig) -> None:
        self.name = name
        self.default = specs.resolve(config.methods)
        self.presets = {preset: specs.resolve(methods) for preset, methods in config.presets.items()}
        for preset in self.presets:
            require(preset != name, f"The preset {preset!r} has the model's own name.")
            require(
                preset.lower() not in specs.NO_METHOD, f"A preset cannot be called {preset!r}, which means no method."
            )
        wanted = open_methods() if config.allowed_methods is None else config.allowed_methods
        self.allowed = [method.lower() for method in wanted]
        for method in self.allowed:
            if method not in registry.builtin():
                raise unknown("built-in method", method, open_methods())
            require(method in open_methods(), f"{method} loads a file, so clients can have it only as a preset.")
        # Equal specs must give the very same object, or the engine would guide their requests apart.
        self._parse = lru_cache(maxsize=32)(_bounded)

    @property
    def model_names(self) -> list[str]:
        return [self.name, *self.presets]

    def check_model(self, model: str | None) -> None:
        if model is not None and model not in self.model_names:
            message = f"There is no model {model!r:.80} here. /v1/models lists: {', '.join(self.model_names)}."
            raise ApiError(404, message, "model", "model_not_found")

    def methods(self, model: str | None, asked: Sequence[str] | None) -> list[Method]:
        """`asked` take the place of the server's default, and are added to a preset that is named as the model."""
        self.check_model(model)
        usual = self.default if asked is None else []
        methods = list(self.presets.get(model or self.name, usual))
        try:
            require(sum(map(len, asked or ())) <= _MAX_SPEC, f"methods may have {_MAX_SPEC:,} characters.")
            for spec in (piece.strip() for text in asked or () for piece in split_methods(text)):
                methods += self._named(spec)
            require(len(methods) <= _MAX_METHODS or not asked, f"A request may have {_MAX_METHODS} methods.")
        except MMDecodeError as error:
            raise ApiError(400, str(error), "methods") from None
        return methods

    def _named(self, spec: str) -> list[Method]:
        if spec in self.presets:
            return self.presets[spec]
        if not spec or spec.lower() in specs.NO_METHOD:
            return []
        name = spec.partition(":")[0].strip().lower()
        require(
            name in self.allowed or name not in registry.builtin(),
            f"The method {name} is not open to clients here. The server's operator can offer it as a preset.",
        )
        if name not in self.allowed:
            raise unknown("method", name, [*self.allowed, *self.presets])
        return [self._parse(spec)]


def _bounded(spec: str) -> Method:
    (method,) = specs.resolve_builtin(spec)
    for item in settings(type(method)):
        value, most = getattr(method, item.name), _OWN_MOST.get(item.name, _MOST)
        if isinstance(value, int | float):
            require(abs(value) <= most, f"Here, {method.name}'s {item.name} may be at most {most:,}.")
        elif isinstance(value, tuple | list):
            require(len(value) <= _MAX_ITEMS, f"Here, {method.name}'s {item.name} may list {_MAX_ITEMS} values.")
    return method
