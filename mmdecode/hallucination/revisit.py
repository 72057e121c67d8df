from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.contrast import divergence, plausible
from mmdecode.core.host import read_nonzero
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter, Feature
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.errors import UnsupportedError
from mmdecode.hallucination import settings


def _head(adapter: Adapter) -> nn.Linear:
    head = VisionAdapter.of(adapter).generator.get_output_embeddings()
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or head.weight.is_meta:
        raise UnsupportedError(
            "ReVisiT reads rows of the output head, which is quantised, adapted or offloaded here. "
            "Keep the head as plain weights in memory."
        )
    return head


def _read_out(states: Tensor, head: nn.Linear, tokens: Tensor) -> Tensor:
    """[states, tokens]: the logits of those tokens alone."""
    rows = tokens.to(states.device)
    return F.linear(states, head.weight[rows], None if head.bias is None else head.bias[rows])


@dataclass(frozen=True)
class ReVisiT(Guide):
    """Multiply the next-token distribution by that of the visual token which, read as text, is nearest to it.

    Cho et al., arXiv 2506.09522. By default visual tokens are read at the last layer, as the authors do on
    LLaVA-1.5; on Qwen2.5-VL they add the even layers. It keeps hidden states, not a table of logits.
    """

    needs = frozenset({Feature.EMBEDDINGS})  # only an adapter knows which tokens show the picture

    beta: float = 1e-5
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        checks.number(self, "beta", high=1)
        settings.freeze_layers(self)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        settings.check_layers(self, self.prompt_taps(adapter.depth), adapter.depth)
        _head(adapter)

    def prompt_taps(self, depth: int) -> Sequence[int]:
        return self.layers or (depth,)

    def start(self, row: RequestState) -> tuple[Tensor, nn.Linear]:
        """The visual tokens' states [layers * tokens, d], and the head that reads them."""
        segment, head = row.prefills[0], _head(row.engine.adapter)
        layouts = [*segment.computed, segment.layout]
        states = [segment.states[layer][layouts[layer].visual] for layer in self.prompt_taps(segment.depth)]
        divisor = compat.logit_divisor(VisionAdapter.of(row.engine.adapter).generator)
        return torch.cat([own.to(head.weight) for own in states]) / divisor, head

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        scores = plausible(scores, evidence.logits, self.beta)
        allowed = read_nonzero(plausible(evidence.logits, evidence.logits, self.beta).isfinite())
        for row, logits, tokens, (states, head) in zip(scores, evidence.logits, allowed, evidence.states, strict=True):
            if len(states):
                text = logits[tokens].log_softmax(-1)
                visual = _read_out(states, head, tokens).to(logits).log_softmax(-1)
                nearest = visual[divergence(text, visual).argmin(keepdim=True)][0]
                row[tokens] += text - logits[tokens] + nearest
        return scores
