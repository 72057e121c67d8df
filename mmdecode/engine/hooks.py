"""Calling the methods' hooks that the runner or the scheduler must not know of."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from mmdecode.core.method import Intervention, WithSideRequests, overrides
from mmdecode.core.prompt import EmbeddedPrompt, Prompt
from mmdecode.core.site import Site
from mmdecode.core.state import RequestState
from mmdecode.errors import require
from mmdecode.runner.interface import Edit, Place

T = TypeVar("T")


def result_of(returned: T | WithSideRequests[T]) -> WithSideRequests[T]:
    """A hook's result, whether or not it asks the model first."""
    if isinstance(returned, Generator):
        result: T = yield from returned
        return result
    return returned


def branches_of(returned: Any) -> WithSideRequests[list[Prompt | EmbeddedPrompt]]:
    """The same for `Guide.branches`, which may also yield its branches one by one."""
    if not isinstance(returned, Generator):
        return list(returned)
    branches: list[Prompt | EmbeddedPrompt] = []
    reply = None
    while True:
        try:
            item = returned.send(reply)
        except StopIteration as stop:
            return [*branches, *(stop.value or ())]
        if isinstance(item, Prompt | EmbeddedPrompt):
            branches.append(item)
            reply = None
        else:
            reply = yield item


def edits_for(
    row: RequestState, branch: int, interventions: Sequence[tuple[Intervention, frozenset[int]]]
) -> list[Edit]:
    """Interventions as the runner takes them."""

    def bound(method: Intervention, name: str) -> Callable[[Tensor, Place], Tensor] | None:
        label = f"{method.name}.{name}"
        return partial(_edit, label, getattr(method, name), row, branch) if overrides(type(method), name) else None

    return [
        Edit(
            layers,
            scores=bound(method, "edit_scores"),
            hidden=bound(method, "edit_hidden"),
            whole_prompt=method.edits_prompt,
            mlp=bound(method, "edit_mlp"),
            reader=partial(_read, method, row, branch) if overrides(type(method), "read_attention") else None,
            owner=id(method),
        )
        for method, layers in interventions
        if layers and (method.edits_branches or not branch)
    ]


def _site(row: RequestState, branch: int, place: Place, like: Tensor) -> Site:
    return Site(row, branch, place.layer, place.positions, place.layout, place.visible, like.device)


def _read(
    method: Intervention, row: RequestState, branch: int, weights: Tensor, values: Tensor, place: Place
) -> Tensor | None:
    with row.catching():
        reading = method.read_attention(weights, values, _site(row, branch, place, weights))
        require(
            reading is None or (isinstance(reading, Tensor) and reading.shape[:1] == weights.shape[1:2]),
            f"{method.name}.read_attention must return None, or a tensor with a row for each token.",
        )
        return reading
    return None


def _edit(
    name: str, hook: Callable[[Tensor, Site], Tensor], row: RequestState, branch: int, values: Tensor, place: Place
) -> Tensor:
    """An error fails the request, and the pass goes on for the others."""
    with row.catching():
        edited = hook(values, _site(row, branch, place, values))
        require(
            isinstance(edited, Tensor) and edited.shape == values.shape,
            f"{name} must return a tensor of the shape that it is given, {tuple(values.shape)}.",
        )
        return edited.to(values)
    return values
