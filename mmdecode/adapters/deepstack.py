"""Families whose encoder also feeds later layers of the decoder."""

import copy
from typing import Any

from mmdecode import compat
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import EmbeddedPrompt


class DeepstackAdapter(VisionAdapter):
    """The model takes those features only as an encoder's output, so `forward_inputs` must give it one."""

    def forward(self, piece: EmbeddedPrompt, *arguments: Any, **options: Any) -> Any:
        adapter = copy.copy(self)
        adapter.model = compat.taking_encoded_images(self.model)
        return super(DeepstackAdapter, adapter).forward(piece, *arguments, **options)
