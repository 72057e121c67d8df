"""Pairing answers with labels by what identifies them, so that a missing or shuffled line cannot shift the rest."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from mmdecode.errors import MMDecodeError, require
from mmdecode.scoring.entries import Entry

_INSTRUCTION = re.compile(
    r"\n|\b(?:please )?(?:answer|reply|respond) (?:yes|th(?:e|is) question|with|in)\b", re.IGNORECASE
)


def _wording(question: str) -> str:
    """POPE's first edition has "imange", and later files correct it."""
    return " ".join(re.findall(r"\w+|\S", question.lower().replace("imange", "image")))


def gist(question: str) -> str:
    """Without the instructions that follow it."""
    return _wording(question.partition("?")[0] if "?" in question else _unmarked(question))


def _unmarked(question: str) -> str:
    """A question that lacks its question mark, as five of MME's do, ends where an instruction begins."""
    return _INSTRUCTION.split(question.strip(), maxsplit=1)[0].rstrip(" .") or question


def _same_question(answer: Entry, label: Entry) -> bool:
    """A prompt may wrap the question in instructions, and so may a file of labels."""
    asked, labelled = _wording(answer.question), _wording(label.question)
    core = labelled[: labelled.rfind("?") + 1] or _wording(_unmarked(label.question))
    return not asked or not labelled or core in asked or asked in labelled


def _agree(answer: Entry, label: Entry) -> bool:
    return _same_question(answer, label) and (None in (answer.photo, label.photo) or answer.photo == label.photo)


def _key(answers: Sequence[Entry], labels: Sequence[Entry]) -> Callable[[Entry], Hashable]:
    both = [*answers, *labels]
    if all(entry.id is not None for entry in both):
        return lambda entry: entry.id
    if all(entry.photo and entry.question for entry in both):
        return lambda entry: entry.photo
    if all(entry.question for entry in both):
        return lambda entry: gist(entry.question)
    bare = next(entry for entry in both if entry.id is None)
    raise MMDecodeError(
        f"{bare.record.where} has no id, so answers and labels cannot be joined. Name the field with --id-field, "
        "or pass --by-order if the files list the same questions in the same order."
    )


def join(answers: Sequence[Entry], labels: Sequence[Entry], *, partial: bool, by_order: bool) -> list[Entry]:
    """The answers that have a label, in order, each with its label's truth, group and photo."""
    paired = pair(answers, labels, partial=partial, by_order=by_order)
    return [_labelled(answer, labels[number]) for number, answer in paired.items()]


def pair(answers: Sequence[Entry], labels: Sequence[Entry], *, partial: bool, by_order: bool) -> dict[int, Entry]:
    """The answers that have a label, in order, each by the place of its label."""
    if by_order:
        return _in_order(answers, labels)
    key = _key(answers, labels)
    # Ids restart in each of POPE's files, so the variant tells them apart wherever both sides name one.
    several = any(len({entry.group for entry in side}) > 1 for side in (answers, labels))
    offered: dict[Hashable, list[int]] = defaultdict(list)
    for number, label in enumerate(labels):
        offered[key(label)].append(number)
    used: dict[int, Entry] = {}
    rivals: list[tuple[Entry, list[int]]] = []
    for answer in answers:
        named = [
            number
            for number in offered.get(key(answer), ())
            if not (several and answer.group and labels[number].group and answer.group != labels[number].group)
        ]
        fitting = [number for number in named if _agree(answer, labels[number])]
        if named and not fitting and answer.id is not None and len(named) == 1:
            raise _mismatch(answer, labels[named[0]])
        if not fitting:
            continue
        if len({(labels[number].photo, str(labels[number].label)) for number in fitting}) > 1:
            raise MMDecodeError(
                f"The answer at {answer} fits {len(fitting)} labels, such as {labels[fitting[0]]} and "
                f"{labels[fitting[1]]}. Give one file of labels at a time, add ids to the answers, or pass "
                "--by-order if the files list the same questions in the same order."
            )
        free = [number for number in fitting if number not in used]
        require(free, f"{labels[fitting[0]]} is answered twice: at {used.get(fitting[0])} and at {answer}.")
        used[free[0]] = answer
        rivals.append((answer, fitting))
    missing = [label for number, label in enumerate(labels) if number not in used]
    if missing and not (partial and used):
        advice = "Pass --partial to score only those answered." if used else "Are these the right labels?"
        raise MMDecodeError(
            f"{len(missing):,} of {len(labels):,} questions have no answer; the first is {missing[0]}. {advice}"
        )
    for answer, fitting in rivals:
        require(
            len({labels[number].group for number in fitting}) == 1 or all(number in used for number in fitting),
            f"The answer at {answer} fits several files of labels. Give only the one that it answers.",
        )
    return used


def _in_order(answers: Sequence[Entry], labels: Sequence[Entry]) -> dict[int, Entry]:
    require(
        len(answers) == len(labels),
        f"There are {len(answers):,} answers and {len(labels):,} labels; joining by order needs as many of each.",
    )
    for answer, label in zip(answers, labels, strict=True):
        if not _agree(answer, label):
            raise _mismatch(answer, label)
    return dict(enumerate(answers))


def _labelled(answer: Entry, label: Entry) -> Entry:
    return replace(
        answer,
        label=label.label,
        group=label.group or answer.group,
        photo=label.photo or answer.photo,
        question=label.question or answer.question,
    )


def _mismatch(answer: Entry, label: Entry) -> MMDecodeError:
    asked, labelled = (
        f"{entry.question!r:.80}" + (f" of {entry.image}" if entry.image else "") for entry in (answer, label)
    )
    return MMDecodeError(
        f"{answer} answers {asked}, but {label} asks {labelled}. Are these the labels of another variant or edition?"
    )
