"""What the readers of a run's output need to know of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def manifest_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.manifest.json")


def is_cut_off(line: Mapping[str, Any]) -> bool | None:
    """Whether it breaks off at the token limit; `None` if the line does not say. Version 0.1 wrote no `truncated`."""
    stats = line.get("stats")
    if not isinstance(stats, dict) or "finish_reason" not in stats:
        return None
    return stats["finish_reason"] == "length" and "trimmed" not in line
