from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.guard import Guard, Replace
from mmdecode.core.method import WithSideRequests
from mmdecode.core.model import Adapter
from mmdecode.core.state import RequestState
from mmdecode.errors import UnsupportedError, require
from mmdecode.hallucination.margin import Margin
from mmdecode.hallucination.wording import check_template
from mmdecode.verification import sentences, tokens
from mmdecode.verification.closing import article, closing_sentence, is_named, lost_phrases
from mmdecode.verification.prose import finished_part
from mmdecode.verification.questions import THING, Questions
from mmdecode.verification.review import Review, Scored
from mmdecode.verification.things import Finder, Span, find_things
from mmdecode.verification.words import is_english, lexicon, tagged

_SURER = 1.0  # than the threshold, for a thing that the model had not named by itself


@dataclass(frozen=True)
class Verify(Guard):
    """Ask the model afresh about each thing that its answer names, and withhold what it then denies.

    Our own method. It checks things, in English: not counts, colours or relations. A thing is denied if the log-odds
    of yes against no, in reply to `question`, are under `threshold`; `mmdecode calibrate` finds that for a model. The
    thing goes with as few words as grammar allows, and so do an unfinished last sentence and, unless `repeats`,
    clauses that were said before. If anything was denied, the model suggests up to `refill` other things, and a
    closing sentence names those that it is sure of. `mark` changes nothing, and only fills in `answer.claims`.
    `finder` takes a sentence and gives the `(start, end)` of each thing in it.
    """

    replaces = True

    threshold: float = 0.0
    mark: bool = False
    refill: int = 5
    repeats: bool = False
    question: str = "Does the image show any {thing}? Answer yes or no."
    finder: Finder | None = None

    def __post_init__(self) -> None:
        checks.number(self, "threshold", low=-1000, high=1000)
        checks.number(self, "refill", high=16, whole=True)
        checks.text(self, "question")
        require(THING in self.question, f"Verify's question must have {THING} where it names the thing.")
        for name in ("mark", "repeats"):
            require(isinstance(getattr(self, name), bool), f"Verify's {name} must be true or false.")
        require(
            self.finder is None or callable(self.finder),
            "Verify's finder must be a function from a sentence to the (start, end) of each thing in it.",
        )

    @property
    def rewrites(self) -> bool:
        return not self.mark

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_template(adapter)
        if not all(map(len, Margin(VisionAdapter.of(adapter)).tokens)):
            raise UnsupportedError("Verify needs a tokenizer in which yes and no begin with different tokens.")
        lexicon()

    def due(self, text: str) -> bool:
        return sentences.sentence_end(text) is not None

    def judge(self, row: RequestState, span: slice) -> WithSideRequests[Replace]:
        if not row.prompt.images:  # there is nothing to check against
            row.claims = []
            return Replace(row.tokens[span])
        return (yield from row.own(Verify, lambda: _Verification(self, row)).judge(span))

    def rewind(self, row: RequestState, length: int) -> None:
        if Verify in row.state:
            row.state[Verify].rewind(length)

    def things(self, sentence: str) -> list[Span]:
        """The spans that the finder gives, in order."""
        found = list((self.finder or find_things)(sentence))
        for span in found:
            is_a_pair = isinstance(span, Sequence) and len(span) == 2 and all(isinstance(at, Integral) for at in span)
            require(
                is_a_pair and 0 <= span[0] < span[1] <= len(sentence) and sentence[span[0] : span[1]].strip(),
                f"Verify's finder must give the (start, end) of words, not {span!r:.60} for {sentence!r:.80}.",
            )
        return sorted({(int(start), int(end)) for start, end in found})


class _Verification:
    """`Verify` at work on one answer."""

    def __init__(self, method: Verify, row: RequestState) -> None:
        self.method = method
        self.row = row
        self.adapter = VisionAdapter.of(row.engine.adapter)
        self.questions = Questions(row, method.question)
        self._history: list[tuple[int, str, Scored]] = []  # each sentence, after where its replacement stops
        self._begin()

    def judge(self, span: slice) -> WithSideRequests[Replace]:
        row, before = self.row, self.review.text
        stop = span.stop if row.finished else tokens.sentence_stop(self.adapter, row.tokens, span)
        text = tokens.text_of(self.adapter, row.tokens, slice(span.start, stop))
        written = list(sentences.split(text))
        trimmer = row.request.params.trimmer if row.finished and not self.method.mark else None
        if trimmer is not None and written and trimmer.loops(row.tokens, self.adapter.text):
            written[-1] = trimmer.final(written[-1], ran_out=True) or ""
        if row.ran_out and not self.method.mark:
            yield from self._add(written[:-1], stop)
            yield from self._add_cut_off("".join(written[-1:]), stop)
        else:
            yield from self._add(written, stop)
        if row.finished:
            self.review.finish(is_cut_off=False)
            yield from self._refill()

        shown = self.review.text[len(before) :]
        if shown == text:
            return Replace(row.tokens[span.start : stop], stop)
        end = [token for token in row.tokens[-1:] if row.finished and token in row.request.end_tokens]
        return Replace([*tokens.continuation(self.adapter, shown, before), *end], stop)

    def rewind(self, length: int) -> None:
        """Another guard has gone back."""
        history = [entry for entry in self._history if entry[0] <= length]
        if len(history) < len(self._history):
            self._begin()
            self._history = history
            for _, sentence, scored in history:
                self.review.add(sentence, scored)

    def _begin(self) -> None:
        self.review = Review(self.method.threshold, self.method.mark, self.method.repeats)
        self.row.claims = self.review.claims

    def _add(self, written: Sequence[str], stop: int) -> WithSideRequests[None]:
        found = [(sentence, self._things(sentence)) for sentence in written if sentence]
        things = [sentence[start:end] for sentence, spans in found for start, end in spans]
        scores = iter((yield from self.questions.scores(things)))
        for sentence, spans in found:
            scored = {span: next(scores) for span in spans}
            self._history.append((stop, sentence, scored))
            self.review.add(sentence, scored)

    def _add_cut_off(self, sentence: str, stop: int) -> WithSideRequests[None]:
        review, whole = self.review, finished_part(sentence)
        is_all_there_is = not whole and not review.text.strip() and not any(own.withheld for own in review.claims)
        if is_all_there_is or review.is_in_code:
            yield from self._add([sentence], stop)
        else:
            yield from self._add([whole], stop)
            review.finish(is_cut_off=True)

    def _things(self, sentence: str) -> list[Span]:
        if self.method.finder is None and not is_english(tagged(sentence)):
            self.row.stats.count("unchecked_sentences")
        return self.method.things(sentence)

    def _refill(self) -> WithSideRequests[None]:
        review, method = self.review, self.method
        denied = [claim for claim in review.claims if claim.withheld]
        if not method.refill or not denied or not is_english(tagged(denied[0].sentence)) or not self._fits("A cup."):
            return
        said = " ".join(sentence for _, sentence, _ in self._history)
        suggested = yield from self.questions.suggestions(method.refill, said, method.things)
        scores = yield from self.questions.scores(suggested)
        pairs = zip(suggested, scores, strict=True)
        sure = [(article(name), name, score) for name, score in pairs if score >= method.threshold + _SURER]

        phrases: dict[str, tuple[str, float]] = {}
        for own_article, name, score in (*lost_phrases(review.claims), *sure):
            named = " ".join([review.text, *phrases, *(claim.thing for claim in denied)])
            longer = {**phrases, name: (own_article, score)}
            if not is_named(name, named) and self._fits(closing_sentence(longer, is_first=False)[0]):
                phrases = longer
        if phrases:
            review.add_closing(*closing_sentence(phrases, is_first=not review.text.strip()))

    def _fits(self, sentence: str) -> bool:
        """The reader never gets more tokens than the model wrote."""
        return len(self.adapter.tokenize(f"{self.review.text}\n\n{sentence}")) < len(self.row.tokens)
