from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from statistics import fmean

import torch
from PIL.Image import Image
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks, noise
from mmdecode.core.context import MethodContext
from mmdecode.core.method import Method, Search
from mmdecode.core.request import Request
from mmdecode.core.results import Choice
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK
from mmdecode.errors import UnsupportedError, require
from mmdecode.hallucination import settings
from mmdecode.search.continuations import processed
from mmdecode.search.script import Script
from mmdecode.search.validity import require_valid
from mmdecode.utils.clip import Clip

Scorer = Callable[[Image, list[str]], Sequence[float]]

_load = lru_cache(maxsize=1)(Clip.load)


@dataclass(frozen=True)
class CLIPGuided(Method):
    """Beam search over sampled sentences, keeping those that match the image best.

    Deng et al., arXiv 2402.15300. `scorer` names an open_clip model, or is any `scorer(image, sentences)` that gives
    a number per sentence. A hypothesis scores its sentences' mean plus `weight` times its mean log-probability; with
    several images a sentence takes its best. Sentences are always sampled, with this method's `temperature` and
    `top_k`, after any logits processors of the call.
    """

    scorer: Scorer | str = "ViT-SO400M-14-SigLIP-384/webli"
    beams: int = 3
    samples: int = 3
    temperature: float = 0.2
    top_k: int = 5
    weight: float = 0.01

    def __post_init__(self) -> None:
        require(
            isinstance(self.scorer, str) or callable(self.scorer),
            "CLIPGuided's scorer must be the name of an open_clip model, or a function of an image and sentences.",
        )
        checks.count(self, "beams", high=64)
        checks.count(self, "samples", high=64)
        checks.number(self, "temperature")
        checks.count(self, "top_k")
        checks.number(self, "weight")

    def search(self, engine: MethodContext) -> Search:
        if engine.beams.width > 1:
            raise UnsupportedError("CLIPGuided searches over sentences. Leave num_beams out, and set its `beams`.")
        settings.check_processor(engine.adapter)
        scorer = _load(self.scorer, engine.adapter.device) if isinstance(self.scorer, str) else self.scorer
        return _Search(self, VisionAdapter.of(engine.adapter), scorer)

    def check_request(self, request: Request) -> None:
        if request.rules.record:
            raise UnsupportedError("CLIPGuided has no scores per step. Leave out output_scores and output_logits.")


@dataclass(frozen=True)
class _Hypothesis:
    tokens: tuple[int, ...] = ()
    log_probability: float = 0.0
    matches: tuple[float, ...] = ()  # one for each sentence
    judged: int = 0  # tokens that those cover
    notes: tuple[object, ...] = ()
    ending: str = ""


def _log_probabilities(tokens: Tensor, logits: Tensor, guided: Tensor) -> list[float]:
    """After the guides. A token from outside a guide's cut-off has only the model's own."""
    own, after_guides = torch.stack([logits, guided]).log_softmax(-1)[:, range(len(tokens)), tokens]
    return after_guides.where(after_guides.isfinite(), own).tolist()


class _Search(Script):
    """All of a round's sentences grow in one tree, one pass per token."""

    def __init__(self, method: CLIPGuided, adapter: VisionAdapter, scorer: Scorer | Clip) -> None:
        self.method, self.adapter, self.scorer = method, adapter, scorer
        self.width = method.beams

    def script(self, row: RequestState, scores: Scores) -> Generator[None, Scores, None]:
        judges = [self._judge(self.adapter.image(visual)) for visual in row.prompt.images]
        running, nodes = [_Hypothesis()], [TRUNK]
        finished: list[_Hypothesis] = []
        while True:
            drafts = yield from self._sentences(row, scores, running, nodes)
            best = sorted(self._judged(drafts, judges), key=self._score, reverse=True)[: self.width]
            finished += [each for each in best if each.ending]
            running = [each for each in best if not each.ending]
            if not running:
                break
            nodes = self.rehang(row, [each.tokens for each in running])
            scores = yield
        answer = max(finished, key=self._score)
        row.tokens, row.notes, row.stats.finish_reason = list(answer.tokens), list(answer.notes), answer.ending

    def _score(self, hypothesis: _Hypothesis) -> float:
        fluency = hypothesis.log_probability / len(hypothesis.tokens)
        return fmean(hypothesis.matches or [0.0]) + self.method.weight * fluency

    def _judge(self, image: Image) -> Callable[[list[str]], Sequence[float]]:
        scorer = self.scorer
        if not isinstance(scorer, Clip):
            return partial(scorer, image)
        vector = scorer.images([image])[0]
        return lambda sentences: (scorer.texts(sentences) @ vector).tolist()

    def _judged(
        self, drafts: list[_Hypothesis], judges: Sequence[Callable[[list[str]], Sequence[float]]]
    ) -> list[_Hypothesis]:
        """The drafts with their last sentences scored. A bare end token is no sentence."""
        texts = [self.adapter.text(each.tokens[each.judged :]).strip() for each in drafts]
        distinct = [*dict.fromkeys(filter(None, texts))]
        verdicts = [[*map(float, judge(distinct))] for judge in judges if distinct]
        require(all(len(own) == len(distinct) for own in verdicts), "The scorer must give one number per sentence.")
        matches = {text: (max(values),) for text, *values in zip(distinct, *verdicts, strict=True) if values}
        return [
            replace(each, matches=each.matches + matches.get(text, ()), judged=len(each.tokens))
            for each, text in zip(drafts, texts, strict=True)
        ]

    def _sentences(
        self, row: RequestState, scores: Scores, running: Sequence[_Hypothesis], nodes: Sequence[int]
    ) -> Generator[None, Scores, list[_Hypothesis]]:
        """Each hypothesis with `samples` next sentences, without duplicates."""
        request = row.request
        drafts = [each for each in running for _ in range(self.method.samples)]
        growing = dict(enumerate(node for node in nodes for _ in range(self.method.samples)))
        while True:
            logits, guided = scores.guided([Pick(row, node) for node in growing.values()])
            final, tokens = self._sample(row, {number: drafts[number] for number in growing}, logits, guided)
            gains = _log_probabilities(tokens, logits, guided)
            for at, (number, token) in enumerate(zip(list(growing), tokens.tolist(), strict=True)):
                draft = drafts[number]
                choice = Choice(len(draft.tokens), token, logits[at], guided[at], final[at])
                text = (*draft.tokens, token)
                drafts[number] = draft = replace(
                    draft,
                    tokens=text,
                    log_probability=draft.log_probability + gains[at],
                    notes=(*draft.notes, row.note(choice)) if row.takes_notes else (),
                    ending=row.ending(token, len(text), *request.rules.stops([(request.place, text)])),
                )
                if draft.ending or self.adapter.text([token]).rstrip().endswith((".", "?", "!")):
                    del growing[number]
                else:
                    growing[number] = row.tree.add(growing[number], token)
            if not growing:
                return list({draft.tokens: draft for draft in drafts}.values())
            scores = yield

    def _sample(
        self, row: RequestState, drafts: dict[int, _Hypothesis], logits: Tensor, guided: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The final scores and a token for each of the numbered drafts."""
        method, request = self.method, row.request
        final = processed(row, [draft.tokens for draft in drafts.values()], logits, guided)
        if not method.temperature:
            return final, require_valid(final.argmax(-1), final)
        floor = final.topk(min(method.top_k, final.shape[1])).values[:, -1:]
        final = (final / method.temperature).masked_fill_(final < floor, -torch.inf)
        keys = [noise.derive(request.seed, len(draft.tokens), "draft", number) for number, draft in drafts.items()]
        return final, require_valid((final + noise.gumbel(keys, final.shape[1], final.device)).argmax(-1), final)
