"""Where in a pass an intervention is being asked."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.host import send
from mmdecode.core.prompt import Layout
from mmdecode.core.state import RequestState


@dataclass(frozen=True, eq=False)
class Site:
    """n tokens of one branch of one request, in one layer. The keys are its prompt, then what it has generated."""

    row: RequestState  # the request; `row.state` is the place for a method's own values
    branch: int  # 0 is the main one, and the guides' follow in order
    layer: int  # from 0
    positions: Tensor  # [n] on the CPU: the output position that each token predicts. The prompt's last has 0
    layout: Layout  # the prompt's keys, as this layer has them after any dropping
    visible: Tensor | None  # [n, keys], which keys each query sees; only for scores
    device: torch.device

    @cached_property
    def visual(self) -> Tensor:
        """[keys] on the device: whether a key is a visual token. For hidden states, it covers the prompt."""
        visual = self.layout.image >= 0
        keys = len(visual) if self.visible is None else self.visible.shape[1]
        return send(F.pad(visual, (0, keys - len(visual))), self.device)
