"""Text that a spreadsheet will open."""

import re

_FORMULA = re.compile(r"""(^|;)(?=[\s"]*+[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. Some split a line at its semicolons first."""
    return _FORMULA.sub(r"\1'", text)
