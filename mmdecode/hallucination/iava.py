from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.method import Guide, WithSideRequests
from mmdecode.core.model import Adapter, Feature
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.prompt import EmbeddedPrompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.hallucination.observing import visual_attention
from mmdecode.hallucination.wording import Wording, check_template


@dataclass(frozen=True)
class IAVA(Guide):
    """Contrast with a prompt that holds only the visual tokens which draw attention until the question is asked.

    Li et al., arXiv 2503.18556. The authors have withdrawn their code, so the details and defaults are our own
    variant. The prompt's last token's attention is averaged over heads and layers, under a general `instruction` and
    under the question, with no dropper. A token is irrelevant if it is among the `share` whose attention falls most,
    and had more than the mean plus `deviations` standard deviations. If none is, as when the question is the
    instruction itself, only the cut-off is left.
    """

    needs = frozenset({Feature.ATTENTION, Feature.EDITS, Feature.EMBEDDINGS})
    rereads = True

    alpha: float = 1.0
    beta: float = 0.1
    share: float = 0.5
    deviations: float = 0.0
    instruction: str = "Describe this image in detail."

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)
        checks.number(self, "share", high=1)
        checks.number(self, "deviations", low=-10, high=10)
        checks.text(self, "instruction")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_template(adapter)

    def branches(self, row: RequestState) -> WithSideRequests[list[EmbeddedPrompt]]:
        if not self.alpha or not row.prompt.images:
            return []
        words, selected = Wording(row), []
        if words.question != self.instruction.strip():
            general, asked = yield [visual_attention(words.asking(self.instruction)), visual_attention(row.prompt)]
            selected = self.irrelevant(_shares(general), _shares(asked))
        row.stats.counts["iava_tokens"] = len(selected)
        return [_with_only(row, selected)] if selected else []

    def irrelevant(self, general: Tensor, asked: Tensor) -> list[int]:
        """Indices among the visual tokens, from their shares of the attention under each prompt."""
        change = asked - general
        fallen = change.argsort(stable=True)[: round(self.share * len(change))]
        bar = general.mean() + self.deviations * general.std(correction=int(len(general) > 1))
        return sorted(fallen[(change[fallen] < 0) & (general[fallen] > bar)].tolist())

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        branch = evidence.branches[0] if evidence.branches else evidence.logits
        return contrast(scores, evidence.logits, branch, self.alpha, self.beta)


def _shares(output: RequestOutput) -> Tensor:
    layers = [own.to(output.tag[0].device) for own in output.tag.values()]
    return F.normalize(torch.stack(layers).mean(0).cpu(), p=1, dim=0)


def _with_only(row: RequestState, selected: list[int]) -> EmbeddedPrompt:
    whole = row.embed(row.prompt)
    kept = ~VisionAdapter.of(row.engine.adapter).is_placeholder(whole.layout.ids)
    kept[whole.layout.visual[selected]] = True
    return whole.select(kept.nonzero()[:, 0], renumber=True)
