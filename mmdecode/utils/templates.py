"""Prompt templates."""

import re
from collections.abc import Mapping

from mmdecode.errors import require

PROMPT_SLOTS = ("prompt", "question", "text", "")
_SLOT = re.compile(r"\{(\{[\w -]{1,100}\}|[^{}\n]{0,100})\}")


def slots(template: str | None) -> list[str]:
    """The names that stand in single braces."""
    return [name for name in _SLOT.findall(template or "") if not name.startswith("{")]


def doubled_slots(template: str | None) -> list[str]:
    return [name[1:-1] for name in _SLOT.findall(template or "") if name.startswith("{")]


def fill(template: str | None, prompt: str, columns: Mapping[str, str] | None = None) -> str:
    """`prompt` at the template's `{prompt}`, `{question}`, `{text}` or `{}`, and each of `columns` at its name.

    A typed `\\n` is a line break. Other braces stay as they are.
    """
    if template is None:
        return prompt
    in_braces = {f"{{{name}}}": f"{{{prompt}}}" for name in PROMPT_SLOTS}
    values = {**dict.fromkeys(PROMPT_SLOTS, prompt), **in_braces, **(columns or {})}
    has_slot = not values.keys().isdisjoint(_SLOT.findall(template))
    require(has_slot, f"The prompt template {template!r} has no {{prompt}} in it, and names no column.")
    return _SLOT.sub(lambda match: values.get(match[1], match[0]), template.replace("\\n", "\n"))
