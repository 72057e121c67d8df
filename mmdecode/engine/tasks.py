"""The parts of a request's life in which a method may put side requests: its preparation, and its guards' verdicts."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence

from mmdecode.core.method import Method, WithSideRequests
from mmdecode.core.model import Adapter
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.prompt import EmbeddedPrompt, Prompt
from mmdecode.core.request import Request
from mmdecode.core.state import Segment
from mmdecode.engine.executor import Executor
from mmdecode.engine.hooks import branches_of, edits_for, result_of
from mmdecode.engine.state import Branch, SequenceGroup, Status
from mmdecode.errors import MMDecodeError, UnsupportedError, require

MAX_DEPTH = 4  # of side requests within side requests

Submit = Callable[[Request, int], SequenceGroup]  # adds a request to the engine, at a depth


def check_length(adapter: Adapter, prompt: Prompt, methods: Sequence[object] = ()) -> None:
    """If one of the `methods` that are yet to come drops frames, only what it leaves must fit."""
    if adapter.context is None or len(prompt.ids) < adapter.context:
        return
    if len(prompt.images) > 1 and any(isinstance(method, Method) and method.drops_frames for method in methods):
        return
    fewer = "frames (frames, fps, max_side)" if prompt.has_video else "images (max_side)"
    raise MMDecodeError(
        f"The prompt has {len(prompt.ids):,} tokens, images included, and the model's context holds "
        f"{adapter.context:,}. Shorten it, or use fewer or smaller {fewer}."
    )


def prepare(group: SequenceGroup, executor: Executor) -> WithSideRequests[None]:
    """Let the methods rewrite the prompt and the guides add their branches, then encode them all."""
    row, methods = group.row, group.methods
    for method in sorted(methods.methods, key=lambda method: not method.prepares_first):
        row.prompt = yield from result_of(method.prepare(row))
    check_length(executor.adapter, row.prompt)

    row.prefills = [Segment(row, row.prompt, executor.runner)]
    for guide in methods.guides:
        sources = yield from branches_of(guide.branches(row))
        if any(isinstance(source, EmbeddedPrompt) and source.inputs is not None for source in sources):
            raise UnsupportedError(
                f"{guide.name} builds a branch from embeddings, and a model with no adapter makes its own. "
                "Branches that are prompts work, as those of VCD, RITUAL, ICD and M3ID are."
            )
        row.branches.append(range(len(row.prefills), len(row.prefills) + len(sources)))
        row.prefills += [Segment(row, source, executor.runner) for source in sources]
    group.branches = [
        Branch(segment.source, segment.embedded, edits_for(row, number, methods.interventions), segment)
        for number, segment in enumerate(row.prefills)
    ]
    executor.embed(group)


def audit(group: SequenceGroup, answer: Sequence[int], executor: Executor) -> WithSideRequests[None]:
    """Have the guards judge an answer that was written elsewhere, as if the model had just finished it."""
    row = group.row

    def rewound(length: int) -> None:
        require(row.finished, "A guard asked for an answer to be written again, but that answer was given.")
        group.methods.rewind(row, length)

    yield from prepare(group, executor)
    row.tokens = list(answer)
    row.claims = []  # an empty answer is never judged
    row.stats.finish_reason = "end"
    yield from group.guards.review(row, rewound)
    row.stats.seconds = time.perf_counter() - group.request.created


def start(group: SequenceGroup, executor: Executor) -> None:
    """After the first prefill: note what it made, and let the guides set up their state."""
    row, main = group.row, group.row.prefills[0]
    row.layouts = main.layouts
    row.computed = main.computed
    row.stats.prompt_tokens = len(row.prompt.ids)
    if row.prompt.has_video:
        row.stats.counts["frames"] = sum(visual.frame is not None for visual in row.prompt.images)
    row.stats.visual_tokens_kept = main.visual_tokens_kept
    row.stats.prompt_cache_bytes = executor.prompt_bytes(group)
    row.guide_states = [guide.start(row) for guide in group.methods.guides]


class SideRequests:
    """Runs a request's task as far as its next side request, and on from there once that is answered."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, SequenceGroup] = {}  # those in flight that have a `share_key`

    def advance(self, group: SequenceGroup, submit: Submit) -> None:
        with group.row.catching():
            while group.task is not None and all(child.status is Status.FINISHED for child in group.awaited):
                try:
                    group.asked = group.task.send(self._reply(group))
                except StopIteration:
                    group.task = group.asked = None
                group.awaited = []
                if group.task is not None:
                    self._spawn(group, submit)

    def forget(self, group: SequenceGroup) -> None:
        if self._shared.get((group.depth, group.request.share_key)) is group:
            del self._shared[group.depth, group.request.share_key]

    def _reply(self, group: SequenceGroup) -> RequestOutput | list[RequestOutput] | None:
        if group.asked is None:
            return None
        for child in group.awaited:
            if child.row.error is not None:
                raise child.row.error
            if not child.is_paid_for:  # a shared one counts towards the first request that asked
                child.is_paid_for = True
                group.row.stats.passes += child.row.stats.passes
                group.row.stats.count("side_passes", child.row.stats.passes)
        outputs = [child.output(child.row.shown()) for child in group.awaited]
        return outputs[0] if isinstance(group.asked, Request) else outputs

    def _spawn(self, group: SequenceGroup, submit: Submit) -> None:
        require(group.depth < MAX_DEPTH, f"Side requests are nested more than {MAX_DEPTH} deep.")
        for request in group.asked if isinstance(group.asked, Sequence) else [group.asked]:
            if not isinstance(request, Request):
                raise MMDecodeError(f"A hook may yield an mm.Request or a list of them, not {type(request).__name__}.")
            key = (group.depth + 1, request.share_key)  # at one depth only, so that no request can wait for itself
            child = self._shared.get(key) or submit(request, group.depth + 1)
            if request.share_key is not None:
                self._shared[key] = child
            group.awaited.append(child)
