import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks, noise
from mmdecode.core.controls import Ablation, Control
from mmdecode.core.guard import Guard
from mmdecode.core.method import Drafter, Guide, WithSideRequests, overrides
from mmdecode.core.model import Adapter
from mmdecode.core.params import SamplingParams
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.errors import UnsupportedError, require
from mmdecode.hallucination.ballots import POLL, Ballot
from mmdecode.hallucination.dictation import Openings, dictated
from mmdecode.hallucination.side_requests import prompt_key, recall_texts
from mmdecode.hallucination.wording import Wording, check_template
from mmdecode.utils.questions import asks_yes_or_no

VIEWS = {  # each instruction, and the weight of its votes
    "Describe the image from its details: the objects in it, and their colours, shapes and textures.": 0.4,
    "Describe the image from the whole: the scene, its context, and how its parts belong together.": 0.4,
    "Describe the image.": 0.2,
}
_CAPTION_TOP_P = 0.95
_NEAREST = 1e-4  # of a loser's score to the winner's 0, so that a tie falls the same way in any vocabulary


@dataclass(frozen=True)
class MVP(Guide):
    """Answer a closed question by a vote over three captions of the image, and the likeliest first tokens after each.

    Qu et al., COLING 2025, arXiv 2408.17150. The answer is one of `choices`, by default Yes or No for an English yes/no
    question; other questions are then refused. A tie goes to the last choice, and sampling draws from the votes. A
    caption has at most `length` tokens, and a path `path_length`; both are sampled at `temperature`. A path's first
    choice counts, in any case and before any mark, and a path without one is dropped, where the authors' code counts
    it as yes. With no vote at all, the model answers by itself. The wording is ours, and the question keeps its case.
    The call's other guides, droppers and interventions act on the votes, and not on the captions.
    """

    rereads = True
    overrules = True

    choices: Sequence[str] | None = None
    length: int = 512
    paths: int = 3
    path_length: int = 50
    temperature: float = 0.7

    def __post_init__(self) -> None:
        checks.number(self, "length", whole=True)
        checks.count(self, "paths", high=64)
        checks.number(self, "path_length", whole=True)
        checks.number(self, "temperature")
        if self.choices is not None:
            listed = self.choices if isinstance(self.choices, list | tuple) else ()
            distinct = {own.lower() for own in listed if isinstance(own, str) and own and own == own.strip()}
            require(
                len(distinct) == len(listed) > 1,
                f"MVP's choices must be a list of two or more different words, not {self.choices!r}.",
            )
            vars(self)["choices"] = tuple(listed)

    @property
    def _choices(self) -> Sequence[str]:
        return self.choices or ("Yes", "No")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_template(adapter)

    def check_request(self, request: Request) -> None:
        rivals = [method.name for method in request.methods if _would_be_idle(method)]
        if rivals or request.params.num_beams > 1:
            rival = rivals[0] if rivals else "beam search"
            raise UnsupportedError(f"MVP answers by a vote, on which {rival} cannot act. Leave one of them out.")

    def controls(self) -> list[Control]:
        return [Ablation("mvp:length=0", replace(self, length=0), label="no captions")] if self.length else []

    def prepare(self, row: RequestState) -> WithSideRequests[Prompt]:
        if not row.prompt.images:
            return row.prompt
        # The other methods prepare each view for themselves, so a view must not have been through them already.
        given = row.request.prompt
        words = Wording(row, given)
        if self.choices is None and not asks_yes_or_no(words.last_turn):
            raise UnsupportedError(
                f"MVP votes on yes/no questions, and {words.last_turn!r:.80} does not read as one. "
                "Use its `choices` to name the possible answers, as in mvp:choices=Yes/No."
            )
        captions = (yield from self._captions(row)) if self.length else [""] * len(VIEWS)
        views = [words.preceded_by(f"Caption of the image: {text}") if text else given for text in captions]
        outputs = yield [self._poll(row, view, number) for number, view in enumerate(views)]
        row.state["mvp"] = self.totals([output.tag.votes for output in outputs])
        return row.prompt

    def totals(self, views: Sequence[Sequence[tuple[str, float]]]) -> dict[str, float]:
        """Each choice's weighted votes."""
        totals = dict.fromkeys(self._choices, 0.0)
        for weight, votes in zip(VIEWS.values(), views, strict=True):
            for choice, vote in votes:
                totals[choice] += weight * vote
        return totals

    def start(self, row: RequestState) -> Openings:
        totals = {choice: total for choice, total in row.state.get("mvp", {}).items() if total > 0}
        if not totals:
            row.stats.count("mvp_no_vote")
            return {}
        winner = max(reversed(totals), key=totals.__getitem__)
        scores = {choice: min(math.log(total / totals[winner]), -_NEAREST) for choice, total in totals.items()}
        scores[winner] = 0.0
        adapter = VisionAdapter.of(row.engine.adapter)
        end = sorted(row.request.end_tokens)[:1]
        return {(*adapter.tokenize(choice), *end): score for choice, score in scores.items()}

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        return dictated(scores, evidence.tokens, evidence.states)

    def _captions(self, row: RequestState) -> WithSideRequests[list[str]]:
        """They do not depend on the question, so requests with the same image key share them."""
        words, seed = Wording(row), row.image_key("mvp")
        prompts = [words.asking(instruction) for instruction in VIEWS]
        params = SamplingParams(self.length, self.temperature, end_tokens=row.request.end_tokens, seed=seed)
        if self.temperature:
            params = replace(params, top_p=_CAPTION_TOP_P)
        requests = [
            Request(prompt, replace(params, seed=noise.derive(seed, number))) for number, prompt in enumerate(prompts)
        ]
        return (yield from recall_texts(row, ("mvp", params, prompt_key(prompts[0])), requests))

    def _poll(self, row: RequestState, view: Prompt, number: int) -> Request:
        request = row.request
        others = [method for method in request.methods if method is not self and not isinstance(method, Drafter)]
        seed = noise.derive(request.seed, "mvp", number)
        params = SamplingParams(1 + self.path_length, self.temperature, end_tokens=request.end_tokens, seed=seed)
        image_seed = request.seed if request.image_seed is None else request.image_seed
        return Request(view, params, [*others, POLL], tag=Ballot(self._choices, self.paths), image_seed=image_seed)


def _would_be_idle(method: object) -> bool:
    """Whether it changes answers, but cannot take part in a poll, which is a search of its own."""
    if isinstance(method, Drafter):
        return isinstance(method, Guide)
    return isinstance(method, Guard) or overrides(type(method), "search")
