"""The first prompts of a run as the model would get them, made without its weights."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mmdecode.errors import MMDecodeError, require, warn
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task
from mmdecode.records.reading import Inputs
from mmdecode.utils.files import refusing_long_names
from mmdecode.utils.video import Sampling

if TYPE_CHECKING:
    from mmdecode.adapters.vision import VisionAdapter
    from mmdecode.core.method import Method
    from mmdecode.core.prompt import Prompt

FIRST = 3


@dataclass
class ShownImage:
    file: str | None  # `None` if the record holds the image itself
    size: tuple[int, int]  # upright
    scaled: tuple[int, int] | None = None  # what the processor is handed under `max_side`
    tokens: int | None = None
    times: tuple[float, ...] | None = None  # of a video's chosen frames, in seconds


@dataclass
class ShownRecord:
    where: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    images: list[ShownImage] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # the record's own
    text: str | None = None  # after the model's chat template, with one placeholder for each image
    tokens: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class Preview:
    """What a run would do. Each of `first` has its `messages`, its `text` after the chat template, and `images`."""

    records: int
    first: list[ShownRecord]
    notes: tuple[str, ...]  # what would be left out, and how to include it


@refusing_long_names()
def preview(inputs: Inputs, *, first: int = FIRST, methods: Any = None, **settings: Any) -> Preview:
    """Check all of `inputs` as `run` would, and show the `first` prompts. No weights are loaded.

    It takes the keywords of `run`. This is `mmdecode run --dry-run`.
    """
    require(isinstance(first, int) and first > 0, "first must be a whole number above 0.")
    given = Settings.of(**settings)
    with closing(Plan(inputs, given)) as plan:
        from mmdecode.api.specs import resolve

        resolved = resolve(methods)
        notes = list(plan.notes)
        try:
            adapter: VisionAdapter | None = given.prompter()
        except MMDecodeError as error:
            adapter = None
            notes.append(f"The prompts are shown without the model's chat template. {error}")
            warn(notes[-1])
        shown = [_shown(plan, plan.task(number), adapter, resolved) for number in range(min(first, plan.size))]
        return Preview(plan.size, shown, tuple(notes))


def _shown(plan: Plan, task: Task, adapter: VisionAdapter | None, methods: list[Method]) -> ShownRecord:
    from mmdecode.api.media import MediaReader
    from mmdecode.api.messages import conversation
    from mmdecode.engine.tasks import check_length
    from mmdecode.jobs.prompts import under_system

    origin, options = plan.head(task.number)[1], plan.settings.options
    shown = ShownRecord(f"{origin['source']}, line {origin['line']}", options=dict(task.options or {}))
    system, max_side, frames, fps = map(options.get, ("system", "max_side", "frames", "fps"))
    try:
        require("" not in task.photos, "This record names no image.")
        reader = (
            MediaReader(Sampling(frames, fps)) if adapter is None else MediaReader.of(adapter, frames, fps, methods)
        )
        shown.messages, media = conversation(list(task.photos), under_system(task.question, system), system, reader)
        files = (photo if isinstance(photo, str) else None for photo in task.photos)
        shown.images = [
            ShownImage(file, own.size, times=getattr(own, "times", None))
            for file, own in zip(files, media, strict=True)
        ]
        if adapter is not None:
            prompt = adapter.chat(shown.messages, media, max_side)
            shown.text, shown.tokens = adapter.render(shown.messages), len(prompt.ids)
            _add_tokens(shown.images, prompt, adapter)
            check_length(adapter, prompt, methods)
    except ValueError as error:  # as in a run, it costs only this record
        shown.error = str(error)
    return shown


def _add_tokens(shown: list[ShownImage], prompt: Prompt, adapter: VisionAdapter) -> None:
    images = (visual for visual in prompt.images if visual.frame is None)
    for own, visual in zip((own for own in shown if own.times is None), images, strict=False):
        own.scaled, own.tokens = None if visual.source is None else visual.source.size, visual.tokens
    for own, video in zip((own for own in shown if own.times is not None), adapter.videos(prompt), strict=False):
        own.tokens = sum(prompt.images[image].tokens for image in video)
