"""Methods for image generators."""

from mmdecode.image_ar.cspd import CSpD
from mmdecode.image_ar.denoising import SpeculativeDenoising
from mmdecode.image_ar.guidance import CFG
from mmdecode.image_ar.jacobi import Jacobi
from mmdecode.image_ar.recap import ReCAP
from mmdecode.image_ar.varcode import VARCoDe
from mmdecode.image_ar.zipar import ZipAR

__all__ = ["CFG", "CSpD", "Jacobi", "ReCAP", "SpeculativeDenoising", "VARCoDe", "ZipAR"]
