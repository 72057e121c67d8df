"""How a run's files name its methods."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmdecode.core.base import key_of, own_hook
from mmdecode.core.guard import Guard
from mmdecode.core.method import Drafter, Dropper, Guide, Intervention, Method, overrides
from mmdecode.core.notation import NO_KEY, outline


def stored_key(method: Method) -> str:
    """The method's key, which always starts with its outline; or its outline and `NO_KEY`."""
    key, start = key_of(method), outline(method)
    if key is None:
        return start + NO_KEY
    # A plug-in's own key need not repeat the class and the plain settings, and its controls differ in just those.
    return key if own_hook(method, "key") is None or key.startswith(f"{start}#") else f"{start}#{key}"


def only_drafts(method: Method) -> bool:
    """Whether the answers are the same with and without it."""
    has_other_slot = isinstance(method, Guide | Dropper | Intervention | Guard)
    has_other_hook = overrides(type(method), "prepare") or overrides(type(method), "search")
    return isinstance(method, Drafter) and not has_other_slot and not has_other_hook


@dataclass(frozen=True)
class Recorded:
    """A set of methods, as a manifest has it."""

    keys: list[str]
    outlines: list[str]  # all that version 0.1 recorded

    @classmethod
    def of(cls, methods: Sequence[Method]) -> "Recorded":
        """Another drafter, or one that has learnt more, gives the same answers. So its outline is enough."""
        keys = [outline(method) if only_drafts(method) else stored_key(method) for method in methods]
        return cls(keys, [*map(outline, methods)])
