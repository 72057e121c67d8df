"""Side requests that look inside the decoder at a prompt's last token. Each output's `tag` has a tensor per layer."""

from dataclasses import dataclass

from torch import Tensor

from mmdecode.core.method import Intervention
from mmdecode.core.params import SamplingParams
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.core.site import Site


@dataclass(frozen=True)
class _LayerOutputs(Intervention):
    edits_prompt = False

    def edit_hidden(self, hidden: Tensor, site: Site) -> Tensor:
        site.row.request.tag[site.layer] = hidden[-1].clone()
        return hidden


@dataclass(frozen=True)
class _VisualAttention(Intervention):
    edits_prompt = False

    def read_attention(self, weights: Tensor, values: Tensor, site: Site) -> None:
        site.row.request.tag[site.layer] = weights[:, -1].mean(0)[site.layout.visual]


# One object of each, since the engine keeps a record for every set of method objects.
_LAYER_OUTPUTS, _VISUAL_ATTENTION = _LayerOutputs(), _VisualAttention()


def layer_outputs(prompt: Prompt) -> Request:
    """[d]. The last layer's is taken before the final norm."""
    return Request(prompt, SamplingParams(1), [_LAYER_OUTPUTS], tag={})


def visual_attention(prompt: Prompt) -> Request:
    """[visual tokens], averaged over the heads."""
    return Request(prompt, SamplingParams(1), [_VISUAL_ATTENTION], tag={})
