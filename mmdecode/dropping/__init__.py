"""Methods that drop visual tokens."""

from mmdecode.dropping.baselines import PoolDrop, RandomDrop, StrideDrop
from mmdecode.dropping.divprune import DivPrune
from mmdecode.dropping.evict import Evict
from mmdecode.dropping.fastv import FastV
from mmdecode.dropping.mustdrop import MustDrop
from mmdecode.dropping.patchmerge import PatchMerge
from mmdecode.dropping.pyramiddrop import PyramidDrop
from mmdecode.dropping.tiledrop import TileDrop
from mmdecode.dropping.visionzip import VisionZip
from mmdecode.dropping.zipvl import ZipVL

__all__ = [
    "DivPrune",
    "Evict",
    "FastV",
    "MustDrop",
    "PatchMerge",
    "PoolDrop",
    "PyramidDrop",
    "RandomDrop",
    "StrideDrop",
    "TileDrop",
    "VisionZip",
    "ZipVL",
]
