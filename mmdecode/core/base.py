"""What a method is apart from its hooks: a name, settings and an identity."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import field, fields, is_dataclass
from typing import Any, Self

from mmdecode.core.controls import Control, usual_controls
from mmdecode.core.identity import method_key
from mmdecode.errors import require, unknown


class MethodBase:
    """A request holds its methods as this type, because their hooks in turn take the request."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A dataclass would take the inherited hook for the default of a setting that has the same name.
        for name in {"key", "controls"} & (inspect.get_annotations(cls).keys() - vars(cls).keys()):
            setattr(cls, name, field())

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        if is_dataclass(cls):
            known = [item.name for item in fields(cls) if item.init]
            if strange := settings.keys() - known:
                raise unknown(f"{cls.__name__} setting", min(strange), known)
        return super().__new__(cls)

    @property
    def name(self) -> str:
        return type(self).__name__

    def key(self) -> str | None:
        """A text that is equal, in any process, only for the same method. `run` resumes and `compare` merges by it.

        By default it covers all attributes, and the code of a class that is not mmdecode's own. It is `None` if any
        of that cannot be identified. Override it to say what decides the answers, such as a version of your own.
        """
        return method_key(self)

    def controls(self) -> Sequence[Control]:
        """What `compare` runs beside this method. By default, a guide's follow from its `alpha` and `beta`."""
        return usual_controls(self) if hasattr(type(self), "guide") else ()


def own_hook(owner: object, name: str, arguments: int = 0) -> Callable[..., Any] | None:
    """A plug-in's own version of a hook, if it has one. One from before that hook may use the name otherwise."""
    hook = getattr(owner, name)
    if not inspect.ismethod(hook) or hook.__func__ is getattr(MethodBase, name, None):
        return None
    try:
        inspect.signature(hook).bind(*range(arguments))
    except TypeError:
        return None
    return hook


def key_of(method: MethodBase) -> str | None:
    hook = own_hook(method, "key")
    key = hook() if hook else method_key(method)
    require(key is None or isinstance(key, str), f"{method.name}.key() must return text or None, not {key!r}.")
    return key
