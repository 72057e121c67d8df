"""Specs with alternatives in braces, as in `vcd:alpha={0.5,1}`. Each stands for several specs."""

import math
import re
from itertools import product
from typing import NamedTuple

from mmdecode.api.splitting import QUOTED, QUOTED_VALUE
from mmdecode.errors import require

# An alternative may hold a value in quotes, and braces without a comma, such as a template's {prompt}.
_ALTERNATIVE = rf"(?:(?<=[{{,=])\s*(?:{QUOTED.pattern})(?=\s*[,+}}])|\{{[^{{}},]*\}}|[^{{}},])*+"
_SWEEP = re.compile(rf"{QUOTED_VALUE}|(\{{{_ALTERNATIVE}(?:,{_ALTERNATIVE})+\}})")
_CHOICE = re.compile(rf"[{{,]({_ALTERNATIVE})")


class Expansion(NamedTuple):
    text: str
    choices: tuple[str, ...]  # the alternative taken from each pair of braces


def _sweeps(text: str) -> list[re.Match[str]]:
    return [found for found in _SWEEP.finditer(text) if found[1]]


def _choices(sweep: re.Match[str]) -> list[str]:
    return [choice.strip() for choice in _CHOICE.findall(sweep[1])]


def has_sweep(text: str) -> bool:
    return bool(_sweeps(text))


def size(text: str) -> int:
    """How many specs `text` stands for, without making them."""
    return math.prod(len(_choices(sweep)) for sweep in _sweeps(text))


def expand(text: str) -> list[Expansion]:
    """Every combination. The last braces vary fastest."""
    sweeps = _sweeps(text)
    starts = [0, *(sweep.end() for sweep in sweeps)]
    ends = [*(sweep.start() for sweep in sweeps), len(text)]
    around = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    expansions = []
    for choices in product(*map(_choices, sweeps)):
        whole = "".join(before + choice for before, choice in zip(around, (*choices, ""), strict=True))
        require(not has_sweep(whole), f"Sweeps cannot be nested, as they are in {text!r}. Give several sets.")
        expansions.append(Expansion(whole, choices))
    return expansions


def refuse(text: str) -> None:
    """For all that takes one set of methods, where the braces could pass for a setting's text."""
    require(
        not has_sweep(text),
        f"{text!r} has a sweep in braces, which only the sets of a comparison take (compare --with). "
        'If the braces are part of a value, put that in quotes, as in role="{a,b}".',
    )
