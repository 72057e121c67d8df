"""The drafter that the commands add by themselves."""

from collections.abc import Sequence

import torch

from mmdecode.core.method import Drafter, Method, overrides
from mmdecode.core.model import Feature
from mmdecode.engine.engine import Engine
from mmdecode.errors import require
from mmdecode.image_ar import Jacobi
from mmdecode.speculative import NGram


def takes_drafter(methods: Sequence[Method], num_beams: int = 1) -> bool:
    """Whether they have no drafter yet, and search in a way that can use one."""
    own_search = any(overrides(type(method), "search") for method in methods)
    return num_beams == 1 and not own_search and not any(isinstance(method, Drafter) for method in methods)


def check_draft(draft: object) -> None:
    require(draft in (True, False, "auto"), f"draft must be True, False or 'auto', not {draft!r}.")


def default_drafter(engine: Engine, methods: Sequence[Method], num_beams: int, draft: bool | str) -> list[Method]:
    """The drafter to add, if one is wanted and can be used.

    Tree sizes follow timings, and in half precision a tree's size can change the rounding and so a token. "auto"
    therefore drafts only in float32, and not on the generic runner, where drafts break a batch apart.
    """
    weights = (weight for weight in engine.adapter.model.parameters() if weight.is_floating_point())
    pays = Feature.TREES in engine.runner.supports and all(weight.dtype == torch.float32 for weight in weights)
    wanted = pays if draft == "auto" else draft
    can_draft = Feature.DRAFTS in engine.runner.supports and not engine.adapter.draws_in_waves
    if not wanted or not can_draft or not takes_drafter(methods, num_beams):
        return []
    return [NGram() if engine.adapter.makes == "text" else Jacobi()]
