"""Where the marks of the report's plots go."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mmdecode.scoring.benchmark import Column

_LEFT, _RIGHT, _TOP, _MARGIN = 64, 660, 14, 46
_LINE = 19  # height of a name in the margin
_LONGEST_NAME = 36
_SHORTEST_CUT = 0.5  # of the lowest set's recall. Shorter captions name few objects, and their CHAIRi jumps about.


def ticks(low: float, high: float) -> list[float]:
    """About five round values that enclose the range."""
    span = high - low or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
    first, last = math.floor(low / step), math.ceil(high / step)
    return [round(number * step, 12) for number in range(first, max(last, first + 1) + 1)]


class _Frame:
    """Axes that enclose the given values, and a margin for the sets' names."""

    def __init__(self, xs: Sequence[float], ys: Sequence[float], names: int) -> None:
        self.xs, self.ys = ticks(min(xs), max(xs)), ticks(min(ys), max(ys))
        self.bottom = _TOP + max(300, _LINE * names)

    def x(self, value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (value - self.xs[0]) / (self.xs[-1] - self.xs[0]), 1)

    def y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - _TOP) * (value - self.ys[0]) / (self.ys[-1] - self.ys[0]), 1)

    def with_points(self, points: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Names stand in the margin, joined to their points, so that they cannot overlap."""
        placed, floor = [], float(_TOP)
        for number, point in enumerate(sorted(points, key=lambda point: point["y"])):
            label = min(max(point["y"], floor), self.bottom - _LINE * (len(points) - 1 - number))
            floor = label + _LINE
            placed.append({**point, "label": label})
        return {
            "points": placed,
            "xs": [(self.x(value), f"{value:g}") for value in self.xs],
            "ys": [(self.y(value), f"{value:g}") for value in self.ys],
            "left": _LEFT,
            "right": _RIGHT,
            "top": _TOP,
            "bottom": self.bottom,
            "height": self.bottom + _MARGIN,
        }


def _short(name: str) -> str:
    """Without its middle, since the sets of a sweep differ at their ends."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _estimate(own: Mapping[str, Any], key: str, scale: int) -> list[float]:
    """A score, and the ends of its interval."""
    return [scale * value for value in (own["scores"][key], *own["intervals"][key].values())]


def scatter(sets: Sequence[Mapping[str, Any]], column: Column) -> dict[str, Any] | None:
    """Quality against speed."""
    timed = [own for own in sets if own["cost"].get("seconds")]
    if not timed:
        return None
    speeds = [1 / own["cost"]["seconds"] for own in timed]
    scores = [_estimate(own, column.key, 100 if column.unit == "rate" else 1) for own in timed]
    frame = _Frame([0, 1.02 * max(speeds)], [value for own in scores for value in own], len(timed))
    points = []
    for own, speed, score in zip(timed, speeds, scores, strict=True):
        y, low, high = map(frame.y, score)
        name = f"{_short(own['name'])} ({speed:.3g}/s)"
        points.append({"x": frame.x(speed), "y": y, "low": low, "high": high, "name": name, "role": own["role"]})
    return frame.with_points(points)


def recall_plot(result: Mapping[str, Any]) -> dict[str, Any] | None:
    """CHAIRi against recall. The cut controls lie on the curve, and get no points."""
    if result["benchmark"] != "chair":
        return None
    sets = [own for own in result["sets"] if "answers" in own]
    recalls, scores = ([_estimate(own, key, 100) for own in sets] for key in ("recall", "chair_i"))
    cuts = result.get("curve", {"title": "", "points": []})
    least = _SHORTEST_CUT * min(own["scores"]["recall"] for own in sets)
    curve = [(100 * cut["recall"], 100 * cut["chair_i"]) for cut in cuts["points"] if cut["recall"] >= least]
    xs = [*(value for own in recalls for value in own), *(x for x, _ in curve)]
    ys = [0, *(value for own in scores for value in own), *(y for _, y in curve)]
    frame = _Frame(xs, ys, len(sets))
    points = []
    for own, recall, score in zip(sets, recalls, scores, strict=True):
        across = dict(zip(("x", "least", "most"), map(frame.x, recall), strict=True))
        up = dict(zip(("y", "low", "high"), map(frame.y, score), strict=True))
        points.append({**across, **up, "name": _short(own["name"]), "role": own["role"]})
    line = [(frame.x(x), frame.y(y)) for x, y in curve]
    return {**frame.with_points(points), "curve": line, "title": _short(cuts["title"])}
