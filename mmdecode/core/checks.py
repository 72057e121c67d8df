"""Checking a method's settings, by their names."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

from mmdecode.core.base import MethodBase
from mmdecode.errors import require, unknown


def _is_finite(value: Any) -> bool:
    try:
        return isinstance(value, Real) and math.isfinite(value)
    except OverflowError:  # a huge whole number
        return False


def number(
    method: MethodBase, name: str, low: float = 0, high: float = math.inf, whole: bool = False, optional: bool = False
) -> None:
    """Refuse a setting that is not a finite number from `low` to `high`. An `optional` one may be `None`."""
    value = getattr(method, name)
    if optional and value is None:
        return
    kind = "a whole number" if whole else "a number"
    bounds = f"of {low} or more" if high == math.inf else f"between {low} and {high}"
    is_valid = _is_finite(value) and low <= value <= high
    if is_valid and whole:
        is_valid = value == int(value) and not isinstance(value, bool)
    require(is_valid, f"{method.name}'s {name} must be {kind} {bounds}, not {value!r}.")
    if whole:
        vars(method)[name] = int(value)  # 8.0 is no index


def count(method: MethodBase, name: str, high: float = math.inf, optional: bool = False) -> None:
    number(method, name, 1, high, whole=True, optional=optional)


def positive(method: MethodBase, name: str) -> None:
    value = getattr(method, name)
    is_valid = _is_finite(value) and value > 0
    require(is_valid, f"{method.name}'s {name} must be a number above 0, not {value!r}.")


def share(method: MethodBase, name: str, optional: bool = False) -> None:
    value = getattr(method, name)
    is_valid = (optional and value is None) or (_is_finite(value) and 0 < value <= 1)
    require(is_valid, f"{method.name}'s {name} is a fraction, above 0 and at most 1, not {value!r}.")


def text(method: MethodBase, name: str) -> None:
    value = getattr(method, name)
    require(isinstance(value, str) and value.strip(), f"{method.name}'s {name} must be some text, not {value!r}.")


def choice(method: MethodBase, name: str, options: Collection[str], optional: bool = False) -> None:
    value = getattr(method, name)
    if not (optional and value is None) and str(value) not in options:
        raise unknown(f"{method.name} {name}", str(value), options)
