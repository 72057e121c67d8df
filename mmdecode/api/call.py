"""An engine with one set of methods and options, for the length of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any, TypeVar

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.drafting import check_draft, default_drafter
from mmdecode.api.inputs import InputProcessor
from mmdecode.api.specs import Methods
from mmdecode.core.encoder_cache import EncoderCache, footprint
from mmdecode.core.identity import is_own
from mmdecode.core.method import Method
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.request import Request
from mmdecode.engine.config import EngineConfig
from mmdecode.engine.engine import Engine
from mmdecode.errors import require
from mmdecode.utils.look_ahead import Prepared, look_ahead
from mmdecode.utils.video.sampling import overlaid

T = TypeVar("T")
R = TypeVar("R")

_LOOK_AHEAD_BYTES = 2**27  # of prepared images that wait for a place in the batch
_CALLERS_CODE = frozenset({"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "tokenizer"})

# For an engine that ends with its call: any error is the call's, and no later question will repeat an answer.
ONE_CALL = EngineConfig(cache_answers=False, isolate_errors=False, detokenize=False)


def one_call(methods: Sequence[Method], several: bool, base: EngineConfig = ONE_CALL) -> EngineConfig:
    """With a single request, nothing is shared unless a method comes back to the image."""
    if several or any(method.rereads for method in methods):
        return base
    return replace(base, encoder_cache_bytes=0, prefix_cache_bytes=0)


class Call(InputProcessor):
    """Takes the options of `VLM.ask`. `config` has the engine's other settings."""

    def __init__(
        self,
        adapter: VisionAdapter,
        several: bool = True,
        config: EngineConfig = ONE_CALL,
        /,
        *,
        methods: Methods = None,
        draft: bool | str = False,
        batch_size: int = 8,
        memory: EncoderCache | None = None,
        runtime: str = "auto",
        compile: bool = False,
        **options: Any,
    ) -> None:
        require(isinstance(batch_size, int) and batch_size > 0, "batch_size must be 1 or more.")
        check_draft(draft)
        super().__init__(adapter, methods, several, **options)
        config = replace(
            one_call(self.methods, several, config), max_requests=batch_size, runtime=runtime, compile=compile
        )
        self.engine = Engine(adapter, config, memory=memory)
        self.own_methods = list(self.methods)
        self._given, self._draft = options, draft
        self.methods += default_drafter(self.engine, self.methods, self.pattern.params.num_beams, draft)
        self.engine.check(replace(self.pattern, methods=self.methods))

    def varied(self, options: Mapping[str, Any]) -> InputProcessor:
        """For requests on the same engine, with `options` over the call's own."""
        if not options:
            return self
        merged = overlaid({**self._given, "methods": self.own_methods}, options)
        inputs = InputProcessor(self.adapter, merged.pop("methods"), **merged)
        inputs.methods += default_drafter(self.engine, inputs.methods, inputs.pattern.params.num_beams, self._draft)
        self.engine.check(replace(inputs.pattern, methods=inputs.methods))
        return inputs

    def run(self, requests: Iterable[Request]) -> Iterator[RequestOutput]:
        return self.engine.run(requests)

    def preparing(
        self, prepare: Callable[[T], R], items: Iterable[T]
    ) -> AbstractContextManager[Iterator[Prepared[T, R]]]:
        """`items` with what `prepare` makes of them, up to a batch ahead of the model. No thread outlives the block."""
        depth = 0 if self._runs_callers_code() else self.engine.config.max_requests
        return closing(look_ahead(prepare, items, depth=depth, room=_LOOK_AHEAD_BYTES, size=footprint))

    def _runs_callers_code(self) -> bool:
        """Such code may use the tokenizer without the adapter's lock, which fails while another thread is in it."""
        has_plug_in = not all(is_own(type(method)) for method in self.methods)
        return has_plug_in or not _CALLERS_CODE.isdisjoint(self.options)
