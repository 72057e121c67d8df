"""From an input record to all that the model is given for it."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from mmdecode.errors import require
from mmdecode.jobs import placing
from mmdecode.jobs.images import Photos, image_fields, images_in, name_or_content, shows_video
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Messages, common_prompt
from mmdecode.records import Record
from mmdecode.records.choices import hint_field, lists_options, option_lines, read_options
from mmdecode.records.columns import Columns
from mmdecode.records.fields import CONVERSATION_NAMES, is_blank, is_known, plain, unnamed_field
from mmdecode.records.messages import Slot, Turn, as_messages, read_conversation
from mmdecode.records.requests import as_request
from mmdecode.utils.plain import jsonable
from mmdecode.utils.questions import asks_yes_or_no
from mmdecode.utils.templates import fill

_THE_PARTS = "\0"  # stands in for a question of several parts while the template is filled
_SYSTEM_NAMES = ("system", "systemprompt")
_A_NAME = re.compile(r"[!-~]*")  # such as llava-1.5, which says who answered


@dataclass
class Question:
    images: Photos = ()  # in the order in which they stand
    text: str = ""  # of the last user message
    messages: Messages | None = None  # with bare image parts; `None` if the images just lead `text`
    own: str | None = None  # the record's own question, as it has it
    reference: str | None = None  # the answer with which its conversation ends
    options: dict[str, Any] = field(default_factory=dict)  # of `VLM.ask`
    yes_no: bool = False
    is_conversation: bool = False
    is_video: bool = False  # going by the names of its fields and files
    # Whether it is just one field's text, or the common prompt. If not, it is part of the key by which a run resumes,
    # so that an earlier version's answer to a part of it is never taken for an answer to the whole.
    is_plain: bool = True
    image_fields: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)  # the record's fields that went into it
    left_out: list[str] = field(default_factory=list)  # keys of its messages, and settings of its request


def read_question(record: Record, settings: Settings, columns: Columns) -> Question:
    return _Reader(record, settings, columns).read()


class _Reader:
    def __init__(self, record: Record, settings: Settings, columns: Columns) -> None:
        self.settings, self.columns = settings, columns
        self.question = question = Question()
        self.request = None if settings.audit else as_request(record)
        if self.request is not None:
            record = replace(record, fields=self.request.fields)
            question.read.update(self.request.read)
        if self.request is not None and settings.prompt is None:
            question.options, question.left_out = jsonable(self.request.options), self.request.left_out
        self.record = record
        self.is_common = settings.prompt is not None or settings.audit  # the record's own question is not asked
        usual = settings.fields.names(record, "prompt")
        self.field = next(iter(usual), None) if self.is_common else settings.fields.name(record, "prompt")
        question.read.update(usual)

    def read(self) -> Question:
        question, record = self.question, self.record
        unmentioned = image_fields(record, self.settings)
        question.is_video = shows_video(unmentioned, images_in(record, unmentioned))
        turns = self._conversation() or [Turn("user", [self._own_text()])]
        asked = next(turn for turn in reversed(turns) if turn.role == "user")

        options, option_fields = ({}, []) if self.is_common else read_options(record)
        sources = [*(turn.text for turn in turns), *options.values()]
        names = image_fields(record, self.settings, set().union(*map(placing.numbers_in, sources)))
        images = images_in(record, names)
        question.read.update(names)
        question.image_fields = names

        for turn in turns:
            turn.parts = [*map(placing.as_image_markers, turn.parts)] if question.is_video else turn.parts
            turn.parts = [piece for part in turn.parts for piece in _with_markers_lifted(part, len(images))]
        bare = asked.text
        question.own = None if self.is_common or (self.field is None and not question.is_conversation) else bare
        options = {} if question.own is None else options
        self._complete(asked, options, option_fields)
        question.text = asked.text
        is_labelled = self.settings.prompt is None and _has_yes_no_label(record)
        question.yes_no = not options and (asks_yes_or_no(question.text) or is_labelled)

        turns = self._with_system(turns)
        placing.place(turns, images, record.where)
        slots = [part for turn in turns for part in turn.parts if isinstance(part, Slot)]
        question.images = tuple(name_or_content(slot.image, record.where) for slot in slots)
        if not slots:
            self._without_image()

        is_simple = len(turns) == 1 and asked.parts == [*slots, question.text]
        question.messages = None if is_simple else [*map(_message, turns)]
        question.is_plain &= is_simple and not question.options and self.field not in record.attached
        return question

    def _conversation(self) -> list[Turn] | None:
        """Its turns up to the one that is answered. A common prompt keeps only their images."""
        record, question = self.record, self.question
        name = self.field or next((name for name in record.fields if plain(name) in CONVERSATION_NAMES), None)
        if name is None:
            return None
        messages = as_messages(record.fields[name])
        if messages is None:
            is_meant = name != self.field and plain(name) in ("conversations", "messages") and not self.is_common
            require(not is_meant, f"{record.where}: {name!r} is not a list of messages, each with a role and content.")
            return None
        if self.is_common and self.settings.fields.names(record, "image"):
            return None
        conversation = read_conversation(messages, record.where)
        turns = conversation.turns
        question.read.add(name)
        question.is_conversation = True
        if self.is_common:
            slots = [part for turn in turns for part in turn.parts if isinstance(part, Slot) and part.image is not None]
            return [Turn("user", [*slots, common_prompt(self.settings, question.is_video)])]

        question.is_plain = False
        question.left_out += conversation.left_out
        # In a batch, a last message is there to be continued. In a dataset, it is the answer that is wanted.
        while not (self.request and self.request.is_batch_line) and turns[-1].role == "assistant":
            question.reference = turns.pop().text
        return turns

    def _own_text(self) -> str:
        record = self.record
        if self.is_common:
            return common_prompt(self.settings, self.question.is_video)
        if self.field is None:
            own = (value for name, value in record.fields.items() if name not in record.attached)
            asks = any(isinstance(value, str) and "?" in value and " " in value for value in own)
            if not self.columns.values(record, None) and (asks or _has_yes_no_label(record)):
                raise unnamed_field(record, "question", "prompt", ", or give --prompt")
            return common_prompt(self.settings, self.question.is_video)
        text = record.fields[self.field]
        require(not is_blank(text), f"{record.where}: the question is empty.")
        require(isinstance(text, str), f"{record.where}: the question must be text, not {text!r:.40}.")
        return str(text)

    def _complete(self, asked: Turn, options: dict[str, str], option_fields: list[str]) -> None:
        """Put the hint, the options and the template around the question."""
        record, question = self.record, self.question
        # A conversation is a question too, although it is no field's text.
        own_field = self.field or ("messages" if question.is_conversation else None)
        values, placed = self.columns.values(record, own_field), self.columns.fields(record, own_field)
        hint = None if question.own is None else hint_field(record)
        question.read.update([*placed, *(option_fields if options else ()), *filter(None, [hint])])

        hint_text = "" if hint is None or is_blank(record.fields[hint]) else str(record.fields[hint]).strip()
        before = "" if hint in placed or hint_text in asked.text else f"{hint_text}\n"
        are_placed = all(name in placed or is_blank(record.fields[name]) for name in option_fields)
        after = "" if are_placed or lists_options(asked.text, options) else f"\n{option_lines(options)}"
        question.is_plain &= not (before or after or values)

        # The text may be in several parts, with images between them. Only its ends change.
        texts = [at for at, part in enumerate(asked.parts) if isinstance(part, str)]
        if not texts and (before or after or self.settings.prompt_template):
            asked.parts.append("")
            texts = [len(asked.parts) - 1]
        if len(texts) == 1:
            asked.parts[texts[0]] = fill(self.settings.prompt_template, f"{before}{asked.text}{after}", values)
        elif texts:
            framed = fill(self.settings.prompt_template, f"{before}{_THE_PARTS}{after}", values)
            start, _, end = framed.partition(_THE_PARTS)
            end = end.replace(_THE_PARTS, asked.text)  # the template may repeat the question
            asked.parts[texts[0]] = f"{start}{asked.parts[texts[0]]}"
            asked.parts[texts[-1]] = f"{asked.parts[texts[-1]]}{end}"

    def _without_image(self) -> None:
        question = self.question
        if question.own is None or placing.numbers_in(question.text):
            question.images = ("",)  # there is nothing to describe, and the record fails

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        fields = self.record.fields
        name = next((name for name in fields if plain(name) in _SYSTEM_NAMES), None)
        if name is None or self.question.own is None or name in self.question.read or turns[0].role == "system":
            return turns
        if not isinstance(fields[name], str) or _A_NAME.fullmatch(fields[name].strip()):
            return turns
        self.question.read.add(name)
        return [Turn("system", [fields[name]]), *turns]


def _with_markers_lifted(part: str | Slot, images: int) -> list[str | Slot]:
    if isinstance(part, Slot):
        return [part]
    lifted, text = placing.lift_markers(part, images)
    return [*[Slot()] * lifted, text]


def _message(turn: Turn) -> dict[str, Any]:
    parts = [
        {"type": "image", "in_place": True} if isinstance(part, Slot) else {"type": "text", "text": part}
        for part in turn.parts
    ]
    return {"role": turn.role, "content": parts}


def _has_yes_no_label(record: Record) -> bool:
    labels = (value for name, value in record.fields.items() if is_known(name) and name not in record.attached)
    return any(isinstance(label, str) and label[:20].strip(" .").lower() in ("yes", "no") for label in labels)
