"""Hallucination benchmarks. Only CLIPScore imports torch."""

from mmdecode.scoring.exports import format_table
from mmdecode.scoring.scorers import score

__all__ = ["format_table", "score"]
