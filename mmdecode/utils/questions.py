"""Telling from an English question's words what kind of answer it takes."""

import re

_YES_NO = re.compile(
    r"(?:^|[.:!?\n] ?)(?:is|are|was|were|does|do|did|has|have|can|could|will|would|should) "
    r"(?!you )(?:(?! or )[^.?\n]){1,300}\?|\byes(?: or |/)no\b",
    re.IGNORECASE,
)


def asks_yes_or_no(text: str) -> bool:
    return bool(_YES_NO.search(text))
