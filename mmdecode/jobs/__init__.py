"""Batch runs over files of records."""

from mmdecode.jobs.compare import compare
from mmdecode.jobs.picture_batch import Drawn, draw_batch
from mmdecode.jobs.picture_comparison import compare_pictures
from mmdecode.jobs.previews import Preview, preview
from mmdecode.jobs.probing import fit_probe
from mmdecode.jobs.running import run

__all__ = ["Drawn", "Preview", "compare", "compare_pictures", "draw_batch", "fit_probe", "preview", "run"]
