"""The first prompts of a run as the model would get them, made without its weights."""

from __future__ import annotations

import os
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mmdecode.errors import MMDecodeError, require, warn
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task
from mmdecode.records.reading import Inputs
from mmdecode.utils.files import refusing_long_names

if TYPE_CHECKING:
    from mmdecode.adapters.vision import VisionAdapter

FIRST = 3


@dataclass
class ShownImage:
    file: str | None  # `None` if the record holds the image itself
    size: tuple[int, int]  # upright
    scaled: tuple[int, int] | None = None  # what the processor is handed under `max_side`
    tokens: int | None = None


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

        resolve(methods)
        notes = list(plan.notes)
        try:
            adapter: VisionAdapter | None = _adapter(given)
        except MMDecodeError as error:
            adapter = None
            notes.append(f"The prompts are shown without the model's chat template. {error}")
            warn(notes[-1])
        shown = [_shown(plan, plan.task(number), adapter) for number in range(min(first, plan.size))]
        return Preview(plan.size, shown, tuple(notes))


def _adapter(settings: Settings) -> VisionAdapter:
    from mmdecode.api.loading import without_weights

    if not isinstance(settings.model, str | os.PathLike):
        return settings.model.adapter
    return without_weights(settings.model, settings.revision)


def _shown(plan: Plan, task: Task, adapter: VisionAdapter | None) -> ShownRecord:
    from mmdecode.api.messages import conversation
    from mmdecode.engine.tasks import check_length
    from mmdecode.jobs.prompts import under_system

    origin, options = plan.head(task.number)[1], plan.settings.options
    shown = ShownRecord(f"{origin['source']}, line {origin['line']}", options=dict(task.options or {}))
    system, max_side = options.get("system"), options.get("max_side")
    try:
        require("" not in task.photos, "This record names no image.")
        shown.messages, images = conversation(list(task.photos), under_system(task.question, system), system)
        files = (photo if isinstance(photo, str) else None for photo in task.photos)
        shown.images = [ShownImage(file, image.size) for file, image in zip(files, images, strict=True)]
        if adapter is not None:
            prompt = adapter.chat(shown.messages, images, max_side)
            shown.text, shown.tokens = adapter.render(shown.messages), len(prompt.ids)
            for own, visual in zip(shown.images, prompt.images, strict=False):
                own.scaled, own.tokens = None if visual.source is None else visual.source.size, visual.tokens
            check_length(adapter, prompt)
    except ValueError as error:  # as in a run, it costs only this record
        shown.error = str(error)
    return shown
