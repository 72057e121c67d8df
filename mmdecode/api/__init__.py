"""The public functions, and the base classes for methods and generators of your own."""

from mmdecode.adapters.generators.base import TokenGenerator
from mmdecode.api.drawing import Picture
from mmdecode.api.dropin import decoder, generate
from mmdecode.api.loading import load, wrap
from mmdecode.api.painter import Painter
from mmdecode.api.vlm import VLM, Answer
from mmdecode.core.method import Guide
from mmdecode.core.model import Runtime
from mmdecode.utils.pictures import contact_sheet

__all__ = [
    "VLM",
    "Answer",
    "Guide",
    "Painter",
    "Picture",
    "Runtime",
    "TokenGenerator",
    "contact_sheet",
    "decoder",
    "generate",
    "load",
    "wrap",
]
