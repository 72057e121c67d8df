"""A set of methods, checked and sorted into their slots. Requests that share one are guided and searched together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from mmdecode.core.base import own_hook
from mmdecode.core.context import MethodContext
from mmdecode.core.guard import Guard
from mmdecode.core.method import Drafter, Dropper, Guide, Intervention, Method, Search, overrides
from mmdecode.core.model import Adapter, Feature
from mmdecode.core.state import RequestState
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.runner.interface import ModelRunner
from mmdecode.search.beam import BeamSearch
from mmdecode.search.sampler import TreeSampler
from mmdecode.search.waves import WaveSampler

_ALWAYS = "guides such as VCD, RITUAL, ICD, M3ID, DeCo and DoLa; guards; beam search"
_METHODS_THAT_NEED = {
    Feature.DRAFTS: "drafters such as NGram",
    Feature.EMBEDDINGS: "droppers that act before the decoder, such as DivPrune",
}
_HOOK_ADVICE = (
    " If a hook or patch of yours is the cause, write it as an mm.Intervention, which combines with everything."
)


def check_methods(methods: Sequence[object], adapter: Adapter) -> list[Method]:
    """What can be refused before there is a runner."""
    checked = []
    for method in methods:
        if not isinstance(method, Method):
            raise MMDecodeError(
                f"A request's methods are objects such as mm.VCD(), not {method!r}. vlm.request also takes specs."
            )
        method.check(adapter)
        checked.append(method)
    _at_most_one([method for method in checked if isinstance(method, Dropper)], "each set the budget of visual tokens")
    _at_most_one([own for own in checked if isinstance(own, Guide) and own.overrules], "each overrule the other guides")
    return checked


def beam_width(methods: Sequence[object], asked: int | None) -> int | None:
    """The width that the caller or a method asks for."""
    for method in methods:
        if isinstance(method, Method) and method.beam_width is not None:
            require(
                asked in (None, method.beam_width),
                f"{method.name} searches with {method.beam_width} beams, but num_beams is {asked}. "
                "Leave num_beams out, and set the width on the method.",
            )
            return method.beam_width
    return asked


def identity(method: object, depth: int) -> Hashable:
    """The object, and what a `MethodGroup` reads from it only once, in case a setting has been changed since."""
    if not isinstance(method, Method):
        return id(method)
    edited = method.layers(depth) if isinstance(method, Intervention) else ()
    size = method.size if isinstance(method, Drafter) else None
    return id(method), frozenset(method.taps(depth)), frozenset(method.prompt_taps(depth)), frozenset(edited), size


def needs(method: Method) -> set[Feature]:
    """Those of every slot that it fills."""
    declared = {
        feature
        for kind in type(method).__mro__
        for feature in vars(kind).get("needs") or ()
        if isinstance(feature, Feature)
    }
    if isinstance(method, Intervention) and overrides(type(method), "edit_mlp"):
        declared.add(Feature.PARTS)
    in_decoder = isinstance(method, Dropper) and not method.before_decoder
    return declared | {Feature.DROPPING} if in_decoder else declared


class MethodGroup:
    def __init__(self, context: MethodContext, runner: ModelRunner) -> None:
        self.methods = check_methods(context.methods, context.adapter)
        for method in self.methods:
            _check_support(method.name, needs(method), runner)
        self.guides = sorted((own for own in self.methods if isinstance(own, Guide)), key=lambda own: own.overrules)
        self.droppers = [method for method in self.methods if isinstance(method, Dropper)]
        self.guards = [method for method in self.methods if isinstance(method, Guard)]
        _at_most_one([guard for guard in self.guards if guard.replaces], "each rewrite the answer")

        depth = context.adapter.depth
        self.interventions = [
            (method, _edited_layers(method, depth)) for method in self.methods if isinstance(method, Intervention)
        ]
        self.taps = frozenset(layer for method in self.methods for layer in method.taps(depth))
        self.prompt_taps = frozenset(layer for method in self.methods for layer in method.prompt_taps(depth))
        self.context = replace(
            context, guides=self.guides, droppers=self.droppers, taps=self.taps, prompt_taps=self.prompt_taps
        )
        self.search = self._search(runner)
        object.__setattr__(self.context, "search", self.search)  # it could be made only from the context
        self.proposers = self.search.drafts.proposers if isinstance(self.search, TreeSampler) else []
        self._rewinds = self._hooks("rewind", arguments=2)
        self._releases = self._hooks("release", arguments=1)

    def rewind(self, row: RequestState, length: int) -> None:
        for hook in self._rewinds:
            hook(row, length)

    def release(self, row: RequestState) -> None:
        for hook in self._releases:
            with row.catching():
                hook(row)

    def _hooks(self, name: str, arguments: int) -> list[Callable[..., None]]:
        """A drafter may be its own proposer, and is then told once."""
        listeners = {id(listener): listener for listener in (*self.methods, *self.proposers)}
        return [hook for listener in listeners.values() if (hook := own_hook(listener, name, arguments))]

    def _search(self, runner: ModelRunner) -> Search:
        context, width = self.context, self.context.beams.width
        offers = [(method, search) for method in self.methods if (search := method.search(context))]
        _at_most_one([method for method, _ in offers], "each replace the search")
        if offers:
            owner, search = offers[0][0].name, offers[0][1]
        elif context.adapter.draws_in_waves:
            owner, search = type(context.adapter).__name__, WaveSampler()
        else:
            owner, search = "beam search", BeamSearch(context.beams) if width > 1 else TreeSampler(context)
        _check_support(owner, {Feature.ATTENTION} if search.watches else set(), runner)

        if context.adapter.draws_in_waves or isinstance(search, WaveSampler):
            self._check_waves(owner, search)
        elif width > 1 or not isinstance(search, TreeSampler):
            rival = "beam search" if width > 1 else owner
            if walker := next((method for method in self.methods if isinstance(method, Drafter | Guard)), None):
                verb = "drafts" if isinstance(walker, Drafter) else "checks text"
                raise UnsupportedError(
                    f"{walker.name} {verb} for greedy decoding and sampling, not for {rival}. Leave one of them out."
                )
        return search

    def _check_waves(self, owner: str, search: Search) -> None:
        rivals = [method.name for method in self.methods if isinstance(method, Drafter | Guard)]
        rivals += ["Beam search"] * (self.context.beams.width > 1)
        if not isinstance(search, WaveSampler):
            rivals.append(owner)
            owner = type(self.context.adapter).__name__
        if rivals:
            raise UnsupportedError(
                f"{rivals[0]} is for decoding token by token, and {owner} draws many tokens a pass. Leave it out."
            )


def _edited_layers(method: Intervention, depth: int) -> frozenset[int]:
    layers = frozenset(method.layers(depth))
    require(
        layers <= set(range(depth)), f"{method.name} names a layer outside this model's, which are 0 to {depth - 1}."
    )
    return layers


def _check_support(name: str, features: set[Feature], runner: ModelRunner) -> None:
    if features - runner.supports == {Feature.PARTS} and Feature.EDITS in runner.supports:
        raise UnsupportedError(
            f"{name} needs layers whose MLP and projections are named as Llama's are, and this model's are not. "
            "Methods that leave a layer whole, such as PAI and VCD, work."
        )
    if missing := [feature.value for feature in Feature if feature in features - runner.supports]:
        offered = [methods for feature, methods in _METHODS_THAT_NEED.items() if feature in runner.supports]
        advice = "" if Feature.DRAFTS in runner.supports else _HOOK_ADVICE
        raise UnsupportedError(
            f"{name} needs a runner that {missing[0]}. This model runs on the generic one, because {runner.reason}. "
            f"These work there: {'; '.join([_ALWAYS, *offered])}.{advice}"
        )


def _at_most_one(methods: Sequence[Method], reason: str) -> None:
    if len(methods) > 1:
        raise UnsupportedError(f"{methods[0].name} and {methods[1].name} {reason}. Use one of them.")
