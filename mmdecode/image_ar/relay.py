"""The slot of methods that let a second model finish the picture."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from mmdecode.adapters.generators.base import TokenGenerator
from mmdecode.core.method import Method
from mmdecode.core.request import Request
from mmdecode.errors import UnsupportedError


class Handover(NamedTuple):
    successor: TokenGenerator
    tokens: int  # that the first model draws
    methods: Sequence[Method] = ()  # for both models


class Relay(Method, ABC):
    runs_on: ClassVar[tuple[str, ...]] = ("image",)

    @abstractmethod
    def handover(self, generator: TokenGenerator) -> Handover:
        """Refuse a model that this cannot run on, and load the other."""

    def check_request(self, request: Request) -> None:
        raise UnsupportedError(f"{self.name} needs two models, and an engine serves one. Give it to `draw`, once.")
