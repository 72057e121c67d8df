"""Prompt templates."""

import re

from mmdecode.errors import require

_SLOT = re.compile(r"\{(?:prompt|question|text|)\}")


def fill(template: str | None, prompt: str) -> str:
    """`prompt` at the template's `{prompt}`, `{question}`, `{text}` or `{}`. A typed `\\n` is a line break."""
    if template is None:
        return prompt
    require(_SLOT.search(template), f"The prompt template {template!r} has no {{prompt}} in it.")
    return _SLOT.sub(lambda _: prompt, template.replace("\\n", "\n"))
