"""Methods that drop visual tokens, tiles or frames."""

from mmdecode.dropping.baselines import PoolDrop, RandomDrop, StrideDrop
from mmdecode.dropping.divprune import DivPrune
from mmdecode.dropping.evict import Evict
from mmdecode.dropping.evs import EVS
from mmdecode.dropping.fastv import FastV
from mmdecode.dropping.fastvid import FastVID
from mmdecode.dropping.framedrop import FrameDrop
from mmdecode.dropping.mustdrop import MustDrop
from mmdecode.dropping.patchmerge import PatchMerge
from mmdecode.dropping.pyramiddrop import PyramidDrop
from mmdecode.dropping.storm import FramePool, FrameStride
from mmdecode.dropping.tiledrop import TileDrop
from mmdecode.dropping.visionzip import VisionZip
from mmdecode.dropping.zipvl import ZipVL

__all__ = [
    "EVS",
    "DivPrune",
    "Evict",
    "FastV",
    "FastVID",
    "FrameDrop",
    "FramePool",
    "FrameStride",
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
