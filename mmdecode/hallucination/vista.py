from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core import checks
from mmdecode.core.controls import Ablation, Control
from mmdecode.core.method import Guide, Intervention, WithSideRequests
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.site import Site
from mmdecode.core.state import RequestState
from mmdecode.errors import require
from mmdecode.hallucination import settings
from mmdecode.hallucination.observing import layer_outputs
from mmdecode.hallucination.wording import Wording


@dataclass(frozen=True)
class VISTA(Intervention, Guide):
    """Steer every MLP towards what the image adds to the prompt's last state, and mix in the late layers' logits.

    Li et al., ICML 2025, arXiv 2502.03628. The steering follows the authors' code, where the paper shifts the residual
    stream instead, but without the arbitrary unit vector that their code adds. `strength` is their lambda, and the
    default is what they use for POPE. For LLaVA-1.5's captions they use 0.1 to 0.17, at which SmolVLM-256M only repeats
    itself. `gamma` is the share of the mean logits of `states`, which are 26 to 31 of 32, and by default the same
    fractions of other depths. The authors skip the final norm, without which those logits can drown the model's own;
    `norm=false` does as they do. The directions are measured with no dropper, and steer the guides' branches too.
    A layer whose last state the image does not change is left alone.
    """

    rereads = True

    strength: float = 0.01
    gamma: float = 0.3
    states: Sequence[int] | None = None
    norm: bool = True

    def __post_init__(self) -> None:
        checks.number(self, "strength")
        checks.number(self, "gamma", high=1)
        settings.freeze_layers(self, "states")
        require(isinstance(self.norm, bool), f"VISTA's norm must be true or false, not {self.norm!r}.")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        settings.check_layers(self, self.taps(adapter.depth), adapter.depth - 1, "states")

    def controls(self) -> list[Control]:
        unsteered = Ablation("vista:strength=0", replace(self, strength=0.0), label="no steering")
        return [unsteered] if self.strength and self.gamma else []

    def layers(self, depth: int) -> range:
        return range(depth if self.strength else 0)

    def taps(self, depth: int) -> Sequence[int]:
        return (self.states or range(min(round(depth * 26 / 32), depth - 1), depth)) if self.gamma else ()

    def branches(self, row: RequestState) -> WithSideRequests[list[Prompt]]:
        """It has none, but by now every method has had its say on the prompt."""
        if self.strength and row.prompt.images:
            seen, blind = yield [layer_outputs(row.prompt), layer_outputs(Wording(row).without_images())]
            row.state["vista"] = {layer: _direction(own, blind.tag[layer]) for layer, own in seen.tag.items()}
        return []

    def edit_mlp(self, output: Tensor, site: Site) -> Tensor:
        directions = site.row.state.get("vista")
        return steered(output, directions[site.layer], self.strength) if directions else output

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        if not self.gamma:
            return scores
        runtime = evidence.runtime
        states = torch.stack([evidence.hidden(layer) for layer in self.taps(runtime.depth)])  # [layers, n, d]
        if self.norm:
            states = runtime.norm(states.flatten(0, 1)).view_as(states)
        # The head is linear, so one call on the mean state gives the mean logits.
        early = runtime.head(states.float().mean(0).to(states.dtype)).to(scores)
        return scores + self.gamma * (early - evidence.logits)


def _direction(seen: Tensor, blind: Tensor) -> Tensor:
    """The unit vector from `blind` to `seen`; 0 if they differ only by rounding, as when a window hides the image."""
    shift = seen.float() - blind.float()
    rounding = max(1e-4, torch.finfo(seen.dtype).eps) * seen.float().norm()
    return F.normalize(shift, dim=0) * (shift.norm() > rounding)


def steered(output: Tensor, direction: Tensor, strength: float) -> Tensor:
    """`output` [n, d] turned towards a unit `direction`, further if it points away. Its lengths stay."""
    lengths = torch.linalg.vector_norm(output, dim=-1, keepdim=True, dtype=torch.float32)
    unit = output / lengths.clamp(min=1e-12)
    opposition = (unit @ direction).neg_().clamp_(min=0)
    return lengths * F.normalize(torch.addr(unit, 1 + opposition, direction, alpha=strength), dim=-1)
