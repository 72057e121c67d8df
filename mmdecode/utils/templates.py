"""Prompt templates."""

import re
from collections.abc import Mapping

from mmdecode.errors import require

PROMPT_SLOTS = ("prompt", "question", "text", "")
_SLOT = re.compile(r"\{\{(?P<kept>[^{}\n]{1,100})\}\}|\{(?P<name>[^{}\n]{0,100})\}")


def slots(template: str | None) -> list[str]:
    """The names that stand in single braces."""
    return [match["name"] for match in _SLOT.finditer(template or "") if match["name"] is not None]


def fill(template: str | None, prompt: str, columns: Mapping[str, str] | None = None) -> str:
    """`prompt` at the template's `{prompt}`, `{question}`, `{text}` or `{}`, and each of `columns` at its name.

    A typed `\\n` is a line break. Other braces stay, and `{{name}}` gives a column's name in braces.
    """
    if template is None:
        return prompt
    values = {**dict.fromkeys(PROMPT_SLOTS, prompt), **(columns or {})}
    names = {match["name"] if match["kept"] is None else match["kept"] for match in _SLOT.finditer(template)}
    require(names & values.keys(), f"The prompt template {template!r} has no {{prompt}} in it, and names no column.")

    def filled(match: re.Match[str]) -> str:
        if match["kept"] in PROMPT_SLOTS:
            return f"{{{prompt}}}"
        return f"{{{match['kept']}}}" if match["kept"] in values else values.get(match["name"], match[0])

    return _SLOT.sub(filled, template.replace("\\n", "\n"))
