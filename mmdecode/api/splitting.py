"""Splitting specs at `+` and `,`, except inside a value in quotes."""

import re

# A quote within quotes is written twice. Backslashes mean nothing, so that Windows paths need no care.
QUOTED = re.compile(r""""(?:[^"]|"")*+"|'(?:[^']|'')*+'""")

# Only a whole value can be in quotes, so that the apostrophes and quotations of a sentence are left as they are.
QUOTED_VALUE = rf"=\s*(?:{QUOTED.pattern})(?=\s*(?:[,+]|$))"
_PYTHON_FILE = r"[^+]*\.py(?::|\s*(?:\+|$))|\s*[.~]{0,2}/[^:]{0,400}\.py:"  # the second kind may hold a plus
# A plus separates only before a name or a Python file, as it does not in 1e+3.
# A comma does only before `key=`, as it does not in a list.
_BETWEEN_METHODS = re.compile(rf"{QUOTED_VALUE}|(\+)(?=\s*[A-Za-z]|{_PYTHON_FILE})")
_BETWEEN_SETTINGS = re.compile(rf"{QUOTED_VALUE}|(,)(?=\s*[\w-]+\s*=)")


def split_methods(text: str) -> list[str]:
    return _split(text, _BETWEEN_METHODS)


def split_settings(text: str) -> list[str]:
    return _split(text, _BETWEEN_SETTINGS)


def _split(text: str, pattern: re.Pattern[str]) -> list[str]:
    cuts = [found.start() for found in pattern.finditer(text) if found[1]]
    return [text[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def quote(text: str) -> str:
    mark = "'" if '"' in text and "'" not in text else '"'
    return mark + text.replace(mark, 2 * mark) + mark


def unquote(text: str) -> str:
    """What is in the quotes; or all of `text`, if it is not in quotes."""
    return text[1:-1].replace(2 * text[0], text[0]) if QUOTED.fullmatch(text) else text
