"""Version 0.1's `Engine` and `Request`, for plug-ins that run a request of their own from inside a hook.

They are reached by their old module paths. New code yields a side request instead.
"""

from abc import ABCMeta
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmdecode.api.call import ONE_CALL, one_call
from mmdecode.core import request as current
from mmdecode.core.context import MethodContext
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.method import Method
from mmdecode.core.model import Adapter, Runtime
from mmdecode.core.params import BeamSettings, SamplingParams
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import Prompt
from mmdecode.core.state import RequestState
from mmdecode.engine import engine


class Request(metaclass=ABCMeta):  # noqa: B024
    """Makes today's request from the old arguments."""

    def __new__(  # type: ignore[misc]
        cls,
        prompt: Prompt,
        max_new_tokens: int,
        seed: int = 0,
        sample: bool = False,
        end_tokens: frozenset[int] = frozenset(),
        rules: HFProcessors | None = None,
        **fields: Any,
    ) -> current.Request:
        params = SamplingParams(max_new_tokens, float(sample), seed=seed, end_tokens=end_tokens)
        return current.Request(prompt, params, processors=rules, **fields)


class Engine(metaclass=ABCMeta):  # noqa: B024
    """One set of methods for all requests, and rows in place of outputs."""

    def __init__(
        self,
        adapter: Adapter,
        methods: Sequence[Method] = (),
        *,
        beams: BeamSettings | None = None,
        batch_size: int = 8,
        memory: EncoderCache | None = None,
        runtime: Runtime | str = "auto",
        compile: bool = False,
    ) -> None:
        self.adapter = adapter
        self.methods = list(methods)
        self.beams = beams or BeamSettings()
        config = replace(ONE_CALL, max_requests=batch_size, runtime=runtime, compile=compile)
        self._engine = engine.Engine(adapter, one_call(methods, memory is not None, config), memory=memory)
        self.runtime = self._engine.runner.runtime
        self.memory = self._engine.memory

    def run(self, requests: Iterable[current.Request]) -> Iterator[RequestState]:
        return (output.row for output in self._engine.run(map(self._with_methods, requests)))

    def passes(self, requests: Iterable[current.Request]) -> Iterator[list[RequestState]]:
        for outputs in self._engine.steps(map(self._with_methods, requests)):
            running = [group.row for group in self._engine.scheduler.running if not group.depth]
            yield [*running, *(output.row for output in outputs if output.finished)]

    def _with_methods(self, request: current.Request) -> current.Request:
        beams = self.beams
        params = replace(
            request.params,
            num_beams=beams.width,
            length_penalty=beams.length_penalty,
            early_stopping=beams.early_stopping,
        )
        return replace(request, params=params, methods=self.methods, made_for=None)


# What hooks are handed today passes `isinstance` under the old names.
Request.register(current.Request)
Engine.register(MethodContext)
