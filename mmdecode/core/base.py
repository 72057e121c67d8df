"""What a method is apart from its hooks: a name, settings and an identity."""

from dataclasses import fields, is_dataclass
from typing import Any, Self

from mmdecode.errors import unknown


class MethodBase:
    """A request holds its methods as this type, because their hooks in turn take the request."""

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        if is_dataclass(cls):
            known = [item.name for item in fields(cls) if item.init]
            for name in settings.keys() - known:
                raise unknown(f"{cls.__name__} setting", name, known)
        return super().__new__(cls)

    @property
    def name(self) -> str:
        return type(self).__name__
