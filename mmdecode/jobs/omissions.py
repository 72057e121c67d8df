"""What a run's records hold that the model is not shown, and how to include it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from mmdecode.jobs.questions import Question
from mmdecode.jobs.settings import Settings
from mmdecode.records import Record
from mmdecode.records.fields import CONVERSATION_NAMES, is_blank, is_known, plain
from mmdecode.records.photos import is_embedded, is_image_name, is_media_name
from mmdecode.utils.terminal import counted

# Fields that say where a record belongs, and those of a run's own output.
_BOOKKEEPING = frozenset(
    """category l2category subcategory split source dataset type subtask task customid docid width height license
    cocourl flickrurl datecaptured answers objects error margin seed stats line record confidence truncated trimmed
    guidance negativeprompt model format version
    """.split()  # noqa: SIM905
)
_MOST_NAMES = 20


@dataclass
class _Omitted:
    """By one source. The dictionaries are ordered sets."""

    texts: dict[str, None] = field(default_factory=dict)
    images: dict[str, None] = field(default_factory=dict)
    questions: dict[str, None] = field(default_factory=dict)
    keys: dict[str, None] = field(default_factory=dict)
    shown_images: list[str] = field(default_factory=list)
    without_image: int = 0
    has_system: bool = False
    loses_question: bool = False


class Omissions:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._by_source: dict[str, _Omitted] = {}

    def add(self, record: Record, question: Question) -> None:
        if self.settings.audit:
            return
        omitted = self._by_source.setdefault(record.source, _Omitted())
        omitted.without_image += not question.images
        omitted.has_system |= any(message["role"] == "system" for message in question.messages or ())
        omitted.loses_question |= (question.own or "") not in question.text
        for key in question.left_out:
            _remember(omitted.keys, key)
        for name, value in record.fields.items():
            if name in question.read or is_blank(value) or (isinstance(value, list | dict) and not value):
                continue
            if name in record.captions or plain(name) in CONVERSATION_NAMES:
                if self.settings.prompt is None:
                    _remember(omitted.questions, name)
            elif _is_quiet(name, value, question):
                continue
            elif _is_an_image(value):
                _remember(omitted.images, name)
                omitted.shown_images = omitted.shown_images or question.image_fields
            else:
                _remember(omitted.texts, name)

    def notes(self) -> Iterator[str]:
        for source, omitted in self._by_source.items():
            yield from (f"{source}: {note}" for note in self._notes(omitted))

    def _notes(self, omitted: _Omitted) -> Iterator[str]:
        if names := list(omitted.texts):
            template = f"{{{names[0]}}}\\n{self.settings.prompt_template or '{prompt}'}"
            yield f'the model is not shown {", ".join(names)}. To add a field: --prompt-template "{template}"'
        if names := list(omitted.images):
            together = ",".join([*omitted.shown_images, *names])
            yield f'the model is not shown the images in {", ".join(names)}. To add them: --image-field "{together}"'
        if names := list(omitted.questions):
            yield f'the model is not asked {", ".join(names)}. To ask that: --prompt-field "{names[0]}"'
        if names := list(omitted.keys):
            yield (
                f"these keys of its messages or requests have no effect: {', '.join(names)}. Put what the model "
                "should read into a message's content, and give settings as flags."
            )
        if omitted.loses_question:
            yield "the template leaves out its questions. To ask them, put {prompt} in it."
        if omitted.has_system and self.settings.options.get("system"):
            yield "--system replaces its own system messages. Leave the flag out to use those."
        if omitted.without_image:
            yield f"no image is named in {counted(omitted.without_image, 'record')}; only text is shown there."


def _remember(names: dict[str, None], name: str) -> None:
    if len(names) < _MOST_NAMES:
        names[name] = None


def _is_quiet(name: str, value: object, question: Question) -> bool:
    """Whether it is an id, a label or the like, or one more name of an image that is shown."""
    if not is_known(name) or plain(name) == "text":
        return plain(name) in _BOOKKEEPING
    if not isinstance(value, str) or not is_image_name(value) or plain(name).endswith("id"):
        return True
    return any(isinstance(shown, bytes) or PurePath(shown).stem == PurePath(value).stem for shown in question.images)


def _is_an_image(value: object) -> bool:
    value = value[0] if isinstance(value, list) else value
    if isinstance(value, str):
        return is_embedded(value) or (is_media_name(value) and "://" not in value)
    return isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value) or hasattr(value, "getpixel")
