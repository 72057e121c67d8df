"""Checking a request, and filling in what it left open."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary, proxy

from mmdecode.core.answer_text import AnswerText
from mmdecode.core.base import MethodBase, own_hook
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Rehearsal
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.method import Drafter, Guide
from mmdecode.core.model import Adapter, Feature
from mmdecode.core.noise import row_seeds
from mmdecode.core.params import SamplingParams
from mmdecode.core.processors import HFProcessors
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request, RequestId
from mmdecode.engine.config import EngineConfig
from mmdecode.engine.methods import MethodGroup, beam_width, identity
from mmdecode.engine.state import SequenceGroup
from mmdecode.engine.tasks import check_length
from mmdecode.errors import UnsupportedError, require
from mmdecode.runner.interface import ModelRunner
from mmdecode.search.choices import CHOOSING, Choices
from mmdecode.search.processors import processors_for

_METHOD_SETS = 64  # that are remembered, with what their drafters have learnt


class Intake:
    def __init__(
        self,
        adapter: Adapter,
        runner: ModelRunner,
        config: EngineConfig,
        memory: EncoderCache | None,
        rehearsal: Rehearsal,
    ) -> None:
        self.adapter = adapter
        self.runner = runner
        self.config = config
        self.memory = memory
        # A method's context is in a cycle, and must not keep the cache alive until the garbage collector comes.
        self.rehearsal = proxy(rehearsal)
        self._method_groups: OrderedDict[Hashable, MethodGroup] = OrderedDict()
        self._places: WeakKeyDictionary[HFProcessors, set[int]] = WeakKeyDictionary()  # that have been used

    def checked(self, request: Request, depth: int) -> tuple[Request, MethodGroup]:
        """The request with nothing left open, and its methods."""
        require(isinstance(request, Request), "The engine takes an mm.Request. vlm.request(image, text) makes one.")
        require(
            isinstance(request.prompt, Prompt) and request.prompt.ids,
            "A request needs a prompt that has tokens. vlm.prompt(image, text) makes one.",
        )
        require(isinstance(request.params, SamplingParams), "A request's params must be an mm.SamplingParams.")
        require(isinstance(request.methods, list | tuple), "A request's methods must be a list of method objects.")
        check_length(self.adapter, request.prompt, request.methods)
        _check_unchanged(request)
        request = self._completed(request, depth)
        methods = self.methods_for(request)
        if request.params.constraint is not None:
            _check_constrained(request, methods)
        for method in methods.methods:
            if request.prompt.has_video and not method.takes_video:
                raise UnsupportedError(f"{method.name} is for images, and this prompt has a video. Leave it out.")
            if hook := own_hook(method, "check_request", arguments=1):
                hook(request)
        if methods.guards and request.rules.lockstep:
            raise UnsupportedError(
                f"{methods.guards[0].name} takes tokens back, which your own logits processors and stopping criteria, "
                "and output_scores, cannot follow. Leave one of them out."
            )
        require(request.answer is None or methods.guards, "A given answer needs a guard to judge it, such as verify.")
        return request, methods

    def accept(self, id: RequestId, request: Request, depth: int) -> SequenceGroup:
        request, methods = self.checked(request, depth)
        text = AnswerText(request, self.adapter) if self.config.detokenize and not depth else None
        return SequenceGroup(id, self._with_own_processors(request), methods, depth, text)

    def _with_own_processors(self, request: Request) -> Request:
        """Processors that read the text have one row per request, so a request that comes again needs new ones."""
        given = request.rules
        if given.shareable:
            return request
        places = self._places.setdefault(given, set())
        if request.place not in places:
            places.add(request.place)
            return request
        require(
            not given.lockstep,
            "This request has been added before, and its logits processors or stopping criteria may have kept state "
            "from that. Make a new one with vlm.request.",
        )
        return replace(request, processors=HFProcessors(given.prompts, given.processors, given.criteria, given.pad))

    def clear(self) -> None:
        self._method_groups.clear()

    def methods_for(self, request: Request, shared: bool = True) -> MethodGroup:
        """The checked set of a request's methods. Requests with the very same objects and beams share it."""
        key = (*(identity(method, self.adapter.depth) for method in request.methods), request.params.beams)
        if shared and key in self._method_groups:
            self._method_groups.move_to_end(key)
            return self._method_groups[key]
        context = MethodContext(
            self.adapter,
            self.runner.runtime,
            self.memory,
            tuple(request.methods),
            request.params.beams,
            batch_size=self.config.max_requests,
            isolates=self.config.isolate_errors,
            trees=Feature.TREES in self.runner.supports,
            drafts=Feature.DRAFTS in self.runner.supports,
            rehearsal=self.rehearsal,
        )
        group = MethodGroup(context, self.runner)
        if shared:
            self._method_groups[key] = group
            if len(self._method_groups) > _METHOD_SETS:
                self._method_groups.popitem(last=False)
        return group

    def _completed(self, request: Request, depth: int) -> Request:
        params = request.params
        # A side request must not make its parent depend on torch's generator.
        seed = 0 if params.seed is None and depth else row_seeds(params.seed, 1)[0]
        ends = self.adapter.default_end_tokens() if params.end_tokens is None else params.end_tokens
        beams = beam_width(request.methods, params.num_beams if params.num_beams > 1 else None) or 1
        params = replace(params, seed=seed, end_tokens=ends, num_beams=beams)
        processors = request.processors or processors_for(params, request.prompt, self.adapter)
        return replace(
            request,
            params=params,
            methods=_with_choosing(request.methods) if isinstance(params.constraint, Choices) else request.methods,
            processors=processors,
            made_for=(request.prompt, params),
        )


def _with_choosing(methods: Sequence[MethodBase]) -> list[MethodBase]:
    """Choices are scored whole, which leaves a drafter nothing to guess."""
    needed = (own for own in methods if isinstance(own, Guide) or not isinstance(own, Drafter))
    return [*(own for own in needed if own is not CHOOSING), CHOOSING]


def _check_constrained(request: Request, methods: MethodGroup) -> None:
    require(request.answer is None, "A given answer is not decoded, so it takes no schema, regex or choices.")
    require(request.end_tokens, "A schema, a regex and choices need an end token, and this request has none.")
    dictating = [guide for guide in methods.guides if guide.overrules]
    if writers := [*dictating, *(guard for guard in methods.guards if guard.rewrites)]:
        raise UnsupportedError(
            f"{writers[0].name} puts words of its own into the answer, which a schema, a regex or choices may not "
            "allow. Guides such as vcd work with them, and verify:mark=true does with a schema or a regex."
        )


def _check_unchanged(request: Request) -> None:
    """Given processors would go on following the prompt and the settings that they were made for."""
    if request.processors is None or request.made_for is None:
        return
    prompt, params = request.made_for
    now = replace(request.params, seed=params.seed, logprobs=params.logprobs, constraint=params.constraint)
    if not request.processors.reads_limit:
        now = replace(now, max_new_tokens=params.max_new_tokens)
    require(
        now == params and (request.processors.shareable or request.prompt.ids == prompt.ids),
        "This request was changed after its logits processors were made. Give the changes to vlm.request, or build "
        "a new mm.Request(prompt, params).",
    )
