"""Where a model's vision encoder is, and running it as exactly or approximately as was asked."""

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Self

from torch import nn

from mmdecode import compat
from mmdecode.adapters.features import Features
from mmdecode.core.model import OwnForward
from mmdecode.core.prompt import Visual
from mmdecode.runner.encoder.importance import importance_of
from mmdecode.runner.encoder.merging import Merger
from mmdecode.runner.encoder.twin import Parts, approximating
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.runner.reroute import attentions_of

_CLASS_TOKENS = ("class_embedding", "cls_token")
_CONNECTORS = ("connector", "multi_modal_projector", "aligner")
_NO_TRANSFORMER = "its encoder is not a plain stack of transformer layers"
_WRAPPED = "a forward in its encoder was replaced by a function that is tied to the original module"


class HasEncoder(OwnForward):
    """The encoder's side of a `VisionAdapter`."""

    model: Any

    @property
    def encoder(self) -> Any:
        return self.model.model.vision_tower

    @property
    def has_cls(self) -> bool:
        """Whether the encoder puts a class token before the patches."""
        return any(hasattr(compat.encoder_embeddings(self.encoder), name) for name in _CLASS_TOKENS)

    @property
    def feature_states(self) -> list[int]:
        """Which of the encoder's hidden states go to the connector. transformers counts the embeddings as state 0."""
        chosen = getattr(self.model.config, "vision_feature_layer", -1)
        return [chosen] if isinstance(chosen, int) else list(chosen)

    @property
    def feature_layers(self) -> list[int]:
        """The layers whose outputs those are. -1 stands for the embeddings."""
        return [state % (len(self._blocks) + 1) - 1 for state in self.feature_states]

    @property
    def feature_layer(self) -> int:
        """The last of those, counted back from the encoder's end."""
        return max(0, *self.feature_layers) - len(self._blocks)

    @abstractmethod
    def encode(self, visual: Visual) -> Features: ...

    @property
    def _blocks(self) -> nn.ModuleList:
        return next(module for module in self.encoder.modules() if isinstance(module, nn.ModuleList))

    def _install_capturing_hooks(self) -> None:
        """transformers would add these to a twin and to the layers that it shares, and later to those again."""
        if hasattr(self.model.config, "vision_feature_layer"):
            compat.install_capturing_hooks(self.encoder)

    @property
    def encoder_obstacle(self) -> str | None:
        """Why the encoder's layers cannot be run on cheaper arithmetic, if they cannot."""
        if not any(isinstance(own, nn.ModuleList) for own in self.encoder.modules()):
            return _NO_TRANSFORMER
        blocks = self._blocks
        wrapped = [own for own in (self.model.base_model, *self.encoder.modules()) if compat.has_fixed_forward(own)]
        return _WRAPPED if any(blocks in own.modules() for own in wrapped) else None

    @property
    def merging_obstacle(self) -> str | None:
        """Why they cannot be run on fewer patches."""
        if reason := self.encoder_obstacle:
            return reason
        attentions = [attentions_of(block) for block in self._blocks]
        if not all(len(own) == 1 and hasattr(own[0], "config") for own in attentions):
            return _NO_TRANSFORMER
        return _WRAPPED if any(map(compat.has_fixed_forward, chain(self._blocks, *attentions))) else None

    @property
    def known_encoder(self) -> str | None:
        """The model whose encoder this is, if it is known which of its patches matter."""
        importance = None if self.merging_obstacle else importance_of([*self._blocks])
        return importance.model if importance else None

    @contextmanager
    def encoding(self, visual: Visual, watched: Collection[int] = ()) -> Iterator[tuple[Self, Merger | None]]:
        """For the length of one pass, an adapter whose encoder runs as approximately as was asked, and its merger."""
        kernel = self.approximation.encoder_kernel
        keep = self.approximation.patch_keep if visual.patch_keep is None else visual.patch_keep
        if not kernel and keep == 1:
            with FastOperators(), compat.own_pass():
                yield self, None
            return
        self._install_capturing_hooks()
        twin, blocks, read = copy.copy(self), [*self._blocks], self.feature_layers
        merger = Merger(keep, max(0, *read) + 1, self.has_cls, importance_of(blocks)) if keep < 1 else None
        connectors = [own for name, own in self.model.base_model.named_children() if name in _CONNECTORS]
        parts = Parts(blocks, [self.encoder, *connectors], {*read, *watched})
        with approximating(self.model, parts, kernel, merger) as twin.model, compat.own_pass():
            yield twin, merger
