"""What hooks know of the engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from mmdecode.core.base import MethodBase
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.model import Adapter, Runtime
from mmdecode.core.params import BeamSettings

P_co = TypeVar("P_co", covariant=True)


class _Drafts(Protocol[P_co]):
    def drafting(self, engine: MethodContext) -> P_co: ...


@dataclass
class DraftPrices:
    """What the latest timings say, so that a drafter can leave out work that cannot pay. 0 until that is known."""

    break_even: float = 0.0  # the probability below which a guess costs more time than it saves
    pace: float = 0.0  # seconds per token of one request


@dataclass(frozen=True, eq=False)
class MethodContext:
    """What a hook gets as `engine` or `row.engine`. Requests with the same method objects and beams share one."""

    adapter: Adapter
    runtime: Runtime
    memory: EncoderCache | None
    methods: tuple[MethodBase, ...]
    beams: BeamSettings = field(default_factory=BeamSettings)
    guides: Sequence[MethodBase] = ()  # those of `methods` that fill these slots
    droppers: Sequence[MethodBase] = ()
    taps: frozenset[int] = frozenset()  # the layers whose states they keep
    prompt_taps: frozenset[int] = frozenset()
    batch_size: int = 1  # the engine's `max_requests`
    isolates: bool = True  # whether an error fails only its own request, or is raised
    trees: bool = True  # whether drafts may branch, or must be chains
    drafts: bool = True  # whether a pass can score any
    rehearsal: Any = field(default=None, kw_only=True, repr=False)  # a `Rehearsal`, for a drafter
    prices: DraftPrices = field(default_factory=DraftPrices, init=False, repr=False)
    search: Any = field(default=None, init=False, repr=False)  # the `Search`, once it is made
    _proposers: dict[int, Any] = field(default_factory=dict, repr=False)

    def drafting(self, drafter: _Drafts[P_co]) -> P_co:
        """That drafter at work here. A method that fills another slot too finds its own state by this."""
        if id(drafter) not in self._proposers:
            self._proposers[id(drafter)] = drafter.drafting(self)
        proposer: P_co = self._proposers[id(drafter)]
        return proposer
