import math
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.method import Guide, WithSideRequests
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.hallucination import settings
from mmdecode.hallucination.distortions import distorted, noised
from mmdecode.hallucination.side_requests import shared_answer
from mmdecode.hallucination.wording import Wording, check_template

# Each distortion, and the word that names it in the model's reply.
_WORDS = {
    "crop": "crop",
    "hflip": "horizontal",
    "vflip": "vertical",
    "invert": "inver",
    "mask": "mask",
    "noise": "noise",
}
_REPLY_TOKENS = 96
_INSTRUCTION = """Pick the one change to a photo that would make a question about it hardest to answer correctly. \
The changes are: random crop, horizontal flip, vertical flip, color inversion, random mask, noise.

Question: Is the lamp to the left of the sofa?
Reason: Mirroring swaps left and right.
Choice: horizontal flip

Question: What color is the umbrella?
Reason: Every color turns into its opposite.
Choice: color inversion

Question: How many birds are on the wire?
Reason: A covered patch can hide some of them.
Choice: random mask

Question: What does the small label say?
Reason: Grain destroys fine detail.
Choice: noise

Question: Is the kite higher than the roof?
Reason: Turning it over swaps top and bottom.
Choice: vertical flip

Question: What kind of place is this?
Reason: A small part does not show the whole scene.
Choice: random crop

Give a Reason line and a Choice line for this one.
Question: {question}"""


def chosen(reply: str) -> str:
    """The distortion that a reply names first, after "Choice:" if it says that; noise if it names none."""
    before, _, after = reply.lower().partition("choice:")
    text = after or before
    places = {name: text.index(word) for name, word in _WORDS.items() if word in text}
    return min(places, key=places.__getitem__, default="noise")


def distort(adapter: VisionAdapter, name: str, visual: Visual, key: int) -> Visual:
    if name == "noise":
        return noised(visual, 500, key)
    return adapter.each_still(visual, lambda still: _repainted(adapter, name, still, key))


def _repainted(adapter: VisionAdapter, name: str, visual: Visual, key: int) -> Visual:
    canvas, random = adapter.canvas(visual).to(torch.float32, copy=True), Random(key)
    size = canvas.shape[1:]
    side = max(1, int(min(size) / (2.5 if name == "crop" else 2)))
    top, left = (random.randint(0, length - side) for length in size)
    square = canvas[:, top : top + side, left : left + side]
    if name == "crop":
        canvas = F.interpolate(square[None], size, mode="bilinear", antialias=True)[0]
    elif name == "mask":
        square.zero_()
    elif name == "invert":
        mean, deviation = adapter.normalisation_of(visual, canvas)
        canvas = (1 - (canvas * deviation + mean).clamp(0, 1) - mean) / deviation
    else:
        canvas = canvas.flip(2 if name == "hflip" else 1)
    return adapter.with_canvas(visual, canvas.to(visual.pixels.dtype))


@dataclass(frozen=True)
class SAVCD(Guide):
    """Contrast with the distortion that the model itself expects to spoil the question, under an adaptive cut-off.

    Im et al., ICLR 2026, arXiv 2510.13315, since renamed Self-Aug. The cut-off is
    sigmoid(-gamma * entropy in bits). The few-shot prompt is ours, and shorter than the authors'. `distortion`
    skips that call: crop, hflip, vflip, invert, mask or noise.
    """

    alpha: float = 1.0
    gamma: float = 0.5
    distortion: str | None = None

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "gamma")
        checks.choice(self, "distortion", _WORDS, optional=True)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if self.distortion is None:
            check_template(adapter)
        elif self.distortion == "invert":
            settings.check_processor(adapter)

    def branches(self, row: RequestState) -> WithSideRequests[list[Prompt]]:
        if not row.prompt.images:
            return [row.prompt]
        adapter, name = VisionAdapter.of(row.engine.adapter), self.distortion
        if name is None:
            words = Wording(row)
            text = _INSTRUCTION.format(question=words.question)
            prompt = adapter.chat([{"role": "user", "content": [{"type": "text", "text": text}]}], [])
            name = chosen((yield from shared_answer(row, prompt, _REPLY_TOKENS)))
        row.stats.counts[f"savcd_{name}"] = 1
        return [distorted(row, "savcd", name, partial(distort, adapter, name))]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        bits = torch.special.entr(evidence.logits.softmax(-1)).sum(-1, keepdim=True) / math.log(2)
        return contrast(scores, evidence.logits, evidence.branches[0], self.alpha, (-self.gamma * bits).sigmoid())
