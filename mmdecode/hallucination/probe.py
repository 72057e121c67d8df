import os
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt, digest
from mmdecode.core.request import Request
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.hallucination import settings
from mmdecode.hallucination.dictation import Openings, dictated
from mmdecode.hallucination.probe_file import FittedProbe, fingerprint, shaping_keys, words

_REFIT = "Use what it was fitted with, or make another with `mmdecode fit-probe`."


@dataclass(frozen=True)
class Probe(Guide):
    """Read the first token's logits with a fitted linear probe, and open the answer with a refusal if it says so.

    Zhao et al., ECCV 2024, arXiv 2403.09037. `mmdecode fit-probe` makes the file at `path`. Class 1 is safe, answerable
    or yes. Where its probability is below `threshold`, the answer starts with `opening`, and elsewhere with
    `otherwise`, if that is given. The model goes on from there by the call's own search, where the authors' is greedy.
    The default opening's wording is ours.
    """

    overrules = True

    path: str
    threshold: float = 0.5
    opening: str = "Sorry, I cannot answer that, because"
    otherwise: str | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.path, str | os.PathLike), f"Probe's path must name a file, not {self.path!r}.")
        checks.number(self, "threshold", high=1)
        checks.text(self, "opening")
        if self.otherwise is not None:
            checks.text(self, "otherwise")

    @cached_property
    def _fitted(self) -> FittedProbe:
        return FittedProbe.load(self.path)

    def key(self) -> str | None:
        """It covers the weights too, since the file may have been fitted again."""
        key = super().key()
        try:
            return key and f"{key}#{digest(self._fitted.weights, self._fitted.bias).hex()[:16]}"
        except MMDecodeError:  # `check` will say why
            return key

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        settings.check_processor(adapter)
        fitted, adapter = self._fitted, VisionAdapter.of(adapter)
        if fitted.fingerprint != fingerprint(adapter):
            raise self._mismatch(f"another model ({fitted.model or 'unnamed'}), or on other weights of it")
        if fitted.approximation != str(adapter.approximation):
            raise self._mismatch(f"a model that ran as {fitted.approximation}, not as {adapter.approximation}")
        for text in filter(None, (self.opening, self.otherwise)):
            require(adapter.placeholders.isdisjoint(adapter.tokenize(text)), f"{text!r} holds an image's placeholder.")

    def check_request(self, request: Request) -> None:
        fitted, used = list(self._fitted.methods), shaping_keys(request.methods)
        if fitted != used:
            then, now = ("+".join(map(str, keys)) or "no method" for keys in (fitted, used))
            raise self._mismatch(f"logits that {then} had changed, and here {now} changes them")

    def branches(self, row: RequestState) -> list[Prompt]:
        """It has none, but this is the last moment before the images are encoded."""
        fitted = self._fitted
        if not fitted.frames(words(VisionAdapter.of(row.engine.adapter), row.request.prompt)):
            raise self._mismatch(f"prompts of the form {fitted.before + '{prompt}' + fitted.after!r}")
        return []

    def start(self, row: RequestState) -> Openings:
        return {}

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        for at, position in enumerate(evidence.positions):
            if not position:  # always the first to be scored, and by itself
                evidence.states[at].update(self._decide(evidence.picks[at].row, evidence.logits[at]))
        return dictated(scores, evidence.tokens, evidence.states)

    def _decide(self, row: RequestState, logits: Tensor) -> Openings:
        probability = self._fitted.probability(logits)
        is_below = probability < self.threshold
        row.stats.counts["probe_below"] = int(is_below)
        if probability >= 0:  # not NaN, which the search reports
            row.stats.counts["probe_permille"] = round(1000 * probability)
        text = self.opening if is_below else self.otherwise
        return {VisionAdapter.of(row.engine.adapter).tokenize(text): 0.0} if text else {}

    def _mismatch(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"The Probe {os.fspath(self.path)!r} was fitted on {cause}. {_REFIT}")
