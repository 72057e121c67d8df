"""What a line of a run's output says of its answer."""

from collections.abc import Mapping
from typing import Any


def is_cut_off(line: Mapping[str, Any]) -> bool | None:
    """Whether it breaks off at the token limit; `None` if the line does not say. Version 0.1 wrote no `truncated`."""
    stats = line.get("stats")
    if not isinstance(stats, dict) or "finish_reason" not in stats:
        return None
    return stats["finish_reason"] == "length" and "trimmed" not in line
