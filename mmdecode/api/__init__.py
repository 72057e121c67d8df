"""The public functions, the engine, and the types for methods, adapters and generators of your own."""

from mmdecode.adapters.generators.base import TokenGenerator
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.answer import Answer, Stream
from mmdecode.api.calibration import Calibration
from mmdecode.api.chat import Chat
from mmdecode.api.drawing import Picture, Sketch
from mmdecode.api.dropin import decoder, generate
from mmdecode.api.loading import load, wrap
from mmdecode.api.painter import Painter
from mmdecode.api.vlm import VLM
from mmdecode.core.claims import Claim
from mmdecode.core.constraint import Constraint, Matcher
from mmdecode.core.context import MethodContext
from mmdecode.core.contrast import contrast, plausible
from mmdecode.core.controls import Ablation, CutOff, Sharpening
from mmdecode.core.drafts import Guess, Proposer, Verification
from mmdecode.core.guard import Accept, Guard, Replace, Rewind
from mmdecode.core.logprobs import Confidence, Logprob
from mmdecode.core.method import Drafter, Dropper, Guide, Intervention, Method, Search
from mmdecode.core.model import Feature, ForwardContext, Runtime
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.params import SamplingParams
from mmdecode.core.prompt import EmbeddedPrompt, Frame, Layout, Prompt, Visual
from mmdecode.core.request import Request
from mmdecode.core.results import Choice, Stats
from mmdecode.core.scores import Evidence, Pick, Scores
from mmdecode.core.site import Site
from mmdecode.core.state import RequestState, Segment
from mmdecode.core.tree import TRUNK, Tree
from mmdecode.engine.config import EngineConfig
from mmdecode.engine.engine import Engine
from mmdecode.hallucination.side_requests import side_request
from mmdecode.search.script import Script
from mmdecode.utils.pictures import contact_sheet
from mmdecode.utils.video import Video, read_video

__all__ = [
    "TRUNK",
    "VLM",
    "Ablation",
    "Accept",
    "Answer",
    "Calibration",
    "Chat",
    "Choice",
    "Claim",
    "Confidence",
    "Constraint",
    "CutOff",
    "Drafter",
    "Dropper",
    "EmbeddedPrompt",
    "Engine",
    "EngineConfig",
    "Evidence",
    "Feature",
    "ForwardContext",
    "Frame",
    "Guard",
    "Guess",
    "Guide",
    "Intervention",
    "Layout",
    "Logprob",
    "Matcher",
    "Method",
    "MethodContext",
    "Painter",
    "Pick",
    "Picture",
    "Prompt",
    "Proposer",
    "Replace",
    "Request",
    "RequestOutput",
    "RequestState",
    "Rewind",
    "Runtime",
    "SamplingParams",
    "Scores",
    "Script",
    "Search",
    "Segment",
    "Sharpening",
    "Site",
    "Sketch",
    "Stats",
    "Stream",
    "TokenGenerator",
    "Tree",
    "Verification",
    "Video",
    "VisionAdapter",
    "Visual",
    "contact_sheet",
    "contrast",
    "decoder",
    "generate",
    "load",
    "plausible",
    "read_video",
    "side_request",
    "wrap",
]
