"""Methods against hallucination."""

from mmdecode.hallucination.agla import AGLA
from mmdecode.hallucination.clip_guided import CLIPGuided
from mmdecode.hallucination.cntp import CNTP
from mmdecode.hallucination.code import CODE
from mmdecode.hallucination.damro import DAMRO
from mmdecode.hallucination.deco import DeCo
from mmdecode.hallucination.dola import DoLa
from mmdecode.hallucination.iava import IAVA
from mmdecode.hallucination.icd import ICD
from mmdecode.hallucination.m3id import M3ID
from mmdecode.hallucination.mvp import MVP
from mmdecode.hallucination.only import ONLY
from mmdecode.hallucination.opera import OPERA
from mmdecode.hallucination.pai import PAI
from mmdecode.hallucination.probe import Probe
from mmdecode.hallucination.revisit import ReVisiT
from mmdecode.hallucination.ritual import RITUAL
from mmdecode.hallucination.savcd import SAVCD
from mmdecode.hallucination.tcd import TCD
from mmdecode.hallucination.vcd import VCD
from mmdecode.hallucination.vdgd import VDGD
from mmdecode.hallucination.vista import VISTA

__all__ = [
    "AGLA",
    "CNTP",
    "CODE",
    "DAMRO",
    "IAVA",
    "ICD",
    "M3ID",
    "MVP",
    "ONLY",
    "OPERA",
    "PAI",
    "RITUAL",
    "SAVCD",
    "TCD",
    "VCD",
    "VDGD",
    "VISTA",
    "CLIPGuided",
    "DeCo",
    "DoLa",
    "Probe",
    "ReVisiT",
]
