"""Batch runs over files of records."""

from mmdecode.jobs.compare import compare
from mmdecode.jobs.probing import fit_probe
from mmdecode.jobs.running import run

__all__ = ["compare", "fit_probe", "run"]
