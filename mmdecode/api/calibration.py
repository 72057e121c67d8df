"""Finding `Verify`'s threshold for a model, from photos that have no labels."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.call import Call
from mmdecode.api.specs import resolve
from mmdecode.core.claims import Claim
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.request import Request
from mmdecode.defaults import FEWEST_TO_CALIBRATE, MOST_TO_CALIBRATE
from mmdecode.errors import MMDecodeError, require
from mmdecode.utils.ranking import auroc
from mmdecode.verification import Verify
from mmdecode.verification.closing import is_named
from mmdecode.verification.things import Span

_TOKENS = 160  # of each caption, unless the caller says otherwise
_STRANGERS = 12  # things per photo that are taken from the other photos' captions
_FEWEST_THINGS = 10  # of either kind
# The threshold is halfway from this quantile to the median of a photo's own things. An invented thing suits its
# scene, so it scores higher than most strangers do.
_HIGH_FOR_A_STRANGER = 0.8


@dataclass(frozen=True)
class Calibration:
    """How a model answers about the things that it has named in a photo, and about those that it named in others."""

    method: Verify  # with the threshold that was found
    named: tuple[float, ...]  # the scores of a photo's own things, most of which are there
    strangers: tuple[float, ...]  # those of the other photos' things, most of which are not

    @property
    def threshold(self) -> float:
        return self.method.threshold

    @property
    def auroc(self) -> float:
        """How well the scores tell the two apart. At 0.5 they do not, and `Verify` cannot work on this model."""
        scores = np.array(self.named + self.strangers)
        return auroc(scores, labels=np.arange(len(scores)) < len(self.named))

    @property
    def denied(self) -> float:
        """The share of a photo's own things that fall under the threshold."""
        return float(np.mean(np.less(self.named, self.threshold)))


def calibrate(
    adapter: VisionAdapter, images: Sequence[Any], prompt: str, method: Verify | str, options: Mapping[str, Any]
) -> Calibration:
    require(
        isinstance(images, list | tuple) and FEWEST_TO_CALIBRATE <= len(images) <= MOST_TO_CALIBRATE,
        f"Calibration takes a list of {FEWEST_TO_CALIBRATE} to {MOST_TO_CALIBRATE} photos of different scenes.",
    )
    verify = only_verify(method)
    options = {"max_new_tokens": _TOKENS, "memory": EncoderCache(), **options}
    marking = replace(verify, mark=True)

    writer = Call(adapter, methods=[marking, *resolve(options.pop("methods", None))], **options)
    captions = (writer.ask(image, prompt, seed=0, tag=number) for number, image in enumerate(images))
    own = _scores(writer, captions)
    auditor = Call(adapter, methods=replace(marking, finder=_whole_line), **options)
    lists = ("\n".join(_strangers(own, number)) for number in range(len(images)))
    audits = (auditor.audit(auditor.prompt(images[at], prompt), text, tag=at) for at, text in enumerate(lists))
    named, strangers = _pooled(own), _pooled(_scores(auditor, audits))
    require(
        min(len(named), len(strangers)) >= _FEWEST_THINGS,
        "The captions name too few different things to calibrate on. Use more photos, of more varied scenes.",
    )
    threshold = round(float(np.median(named) + np.quantile(strangers, _HIGH_FOR_A_STRANGER)) / 2, 2)
    return Calibration(replace(verify, threshold=threshold), named, strangers)


def only_verify(method: Verify | str) -> Verify:
    match resolve(method):
        case [Verify() as verify]:
            return verify
    raise MMDecodeError(f"Only verify has a threshold to calibrate, and this is {method!r}.")


def _scores(call: Call, requests: Iterable[Request]) -> list[dict[str, float]]:
    """Per request, in the order of their tags."""
    claims: dict[int, list[Claim]] = {output.tag: output.claims or [] for output in call.run(requests)}
    return [{claim.thing.lower(): claim.score for claim in claims[number]} for number in sorted(claims)]


def _strangers(own: Sequence[Mapping[str, float]], photo: int) -> list[str]:
    here = " ".join(own[photo])
    elsewhere = sorted({thing for things in own for thing in things if not is_named(thing, here)})
    return random.Random(photo).sample(elsewhere, min(_STRANGERS, len(elsewhere)))


def _pooled(scores: Iterable[Mapping[str, float]]) -> tuple[float, ...]:
    return tuple(score for own in scores for score in own.values())


def _whole_line(line: str) -> list[Span]:
    return [(len(line) - len(line.lstrip()), len(line.rstrip()))] if line.strip() else []
