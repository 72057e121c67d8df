from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.contrast import plausible
from mmdecode.core.controls import Ablation, Control, Sharpening
from mmdecode.core.method import Guide, Intervention
from mmdecode.core.model import Feature
from mmdecode.core.scores import Evidence
from mmdecode.core.site import Site

# The authors' constants: how much of the last layer's input, and of the model's logits, go into the second logits.
_RESIDUAL_SHARE, _LOGIT_SHARE = 0.2, 0.5


@dataclass(frozen=True)
class ONLY(Intervention, Guide):
    """Make second logits from one layer's text-leaning heads; add them if they agree with the model, else subtract.

    Wan et al., ICCV 2025, arXiv 2507.00898. It needs no branch. Where the two distributions are less than `gamma`
    apart (L1), the scores are z + alpha z', and elsewhere z + contrast (z - z'). This follows the authors' code, which
    unlike the paper clips outlying attention, and mixes the last layer's input and half of z into z'. They use
    `gamma=0.25` for captions and 0.2 for POPE. Heads are chosen for each token by itself, among the keys that it sees.
    """

    needs = frozenset({Feature.PARTS})
    edits_prompt = False
    edits_branches = False

    alpha: float = 3.0
    contrast: float = 1.0
    gamma: float = 0.25
    beta: float = 0.1
    layer: int = 0

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "contrast")
        checks.number(self, "gamma")
        checks.number(self, "beta", high=1)
        checks.number(self, "layer", whole=True)

    @property
    def _acts(self) -> bool:
        return bool(self.alpha or self.contrast)

    def controls(self) -> list[Control]:
        if not self._acts:
            return []
        ablation = Ablation("only:alpha=0,contrast=0", replace(self, alpha=0.0, contrast=0.0), self.beta)
        # Logits that agree only sharpen the scores.
        return [ablation, Sharpening(1 + self.alpha)] if self.alpha else [ablation]

    def layers(self, depth: int) -> list[int]:
        return [self.layer] if self._acts else []

    def taps(self, depth: int) -> list[int]:
        return [depth - 1] if self._acts else []

    def read_attention(self, weights: Tensor, values: Tensor, site: Site) -> Tensor:
        assert site.visible is not None
        kept = text_leaning(weights, site.visual, site.visible).to(values.dtype)
        grouped = kept.unflatten(0, (len(values), -1))  # [kv heads, group, n, keys]
        return torch.einsum("hgqk,hks->qhgs", grouped, values).flatten(1)

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        second = self._second_logits(evidence) if self._acts else evidence.logits
        return self.combine(scores, evidence.logits, second)

    def combine(self, scores: Tensor, logits: Tensor, second: Tensor) -> Tensor:
        distance = (logits.softmax(-1) - second.softmax(-1)).abs().sum(-1, keepdim=True)
        change = torch.where(distance < self.gamma, self.alpha * second, self.contrast * (logits - second))
        return plausible(scores + change, logits, self.beta)

    def _second_logits(self, evidence: Evidence) -> Tensor:
        runtime, last = evidence.runtime, evidence.runtime.depth - 1
        attended = runtime.input_norm(last, runtime.attention_output(self.layer, evidence.reading(self.layer)))
        state = runtime.feed_forward(last, attended + _RESIDUAL_SHARE * evidence.hidden(last).to(attended))
        return runtime.head(runtime.norm(state)).to(evidence.logits) + _LOGIT_SHARE * evidence.logits


def text_leaning(weights: Tensor, visual: Tensor, visible: Tensor) -> Tensor:
    """`weights` [heads, n, keys] without their outliers, and without the heads of a low `entropy_ratios`."""
    clipped, ratios = entropy_ratios(weights, visual, visible)
    return clipped * (ratios >= ratios.mean(0))


def entropy_ratios(weights: Tensor, visual: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The clipped weights, and [heads, n, 1] their entropy on text over their entropy on the image."""
    is_first = torch.arange(len(visual), device=visual.device) == 0  # an attention sink, which is in neither group
    on_text = _without_outliers(weights, visible & ~visual & ~is_first)
    on_image = _without_outliers(weights, visible & visual & ~is_first)
    # Near 0 the authors' formula can dip below it, and a ratio would then change its sign.
    ratios = _entropy(on_text).nan_to_num(0) / _entropy(on_image).nan_to_num(torch.inf).clamp(min=1e-6)
    return on_text + on_image + weights * is_first, ratios


def _without_outliers(weights: Tensor, group: Tensor) -> Tensor:
    """The weights of the keys in `group` [n, keys] that are at most one deviation above their mean; 0 elsewhere."""
    count = group.sum(-1, keepdim=True)
    own = weights * group
    mean = own.sum(-1, keepdim=True) / count.clamp(min=1)
    variance = ((own - mean) * group).square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)
    return own.masked_fill(own > mean + variance.sqrt(), 0)


def _entropy(weights: Tensor) -> Tensor:
    """NaN where there is no weight."""
    shares = weights / weights.sum(-1, keepdim=True)
    return -(shares * (shares + 1e-6).log()).sum(-1, keepdim=True)
