"""Calling the methods' hooks that the runner or the scheduler must not know of."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from mmdecode.core.method import Intervention, WithSideRequests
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
        overridden = getattr(type(method), name) is not getattr(Intervention, name)
        return partial(_edit, f"{method.name}.{name}", getattr(method, name), row, branch) if overridden else None

    return [
        Edit(layers, bound(method, "edit_scores"), bound(method, "edit_hidden"), method.edits_prompt)
        for method, layers in interventions
        if layers
    ]


def _edit(
    name: str, hook: Callable[[Tensor, Site], Tensor], row: RequestState, branch: int, values: Tensor, place: Place
) -> Tensor:
    """An error fails the request, and the pass goes on for the others."""
    with row.catching():
        edited = hook(
            values, Site(row, branch, place.layer, place.positions, place.layout, place.visible, values.device)
        )
        require(
            isinstance(edited, Tensor) and edited.shape == values.shape,
            f"{name} must return a tensor of the shape that it is given, {tuple(values.shape)}.",
        )
        return edited.to(values)
    return values
