"""The control for captions that say less: the greedy ones, cut short until they recall as little."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmdecode.scoring.chair import Chair, Growth
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.intervals import RESAMPLES, resampled_sums
from mmdecode.scoring.sets import Answers, mean_of, measure

_TIE = 1e-12  # recalls this close differ only by rounding


class Cuts:
    """A set's scores when all its captions end after the same number of words, for each such number."""

    def __init__(self, chair: Chair, source: Answers, title: str) -> None:
        self.chair, self.source, self.title = chair, source, title
        runs = [[Growth(chair, entry) for entry in run] for run in source.runs]
        captions = [caption for run in runs for caption in run]
        # Recall is level between these lengths, in every resample too, and the first of a level stretch stands for it.
        turns = {length for caption in captions for length in caption.turns}
        self.lengths = np.array(sorted({0, *turns, max(len(caption.words) for caption in captions)}))
        scores, samples = zip(*map(self._score, runs), strict=True)
        self.scores = mean_of(scores)  # each is [lengths]
        self.samples = mean_of(samples)  # each is [resamples, lengths]

    def _score(self, captions: Sequence[Growth]) -> tuple[dict[str, Any], dict[str, Any]]:
        tallies = [caption.at(self.lengths) for caption in captions]
        counts = {key: np.stack([tally[key] for tally in tallies]) for key in tallies[0]}
        totals = {key: own.sum(0) for key, own in counts.items()}
        resampled = {key: resampled_sums(self.chair, self.source.entries, own) for key, own in counts.items()}
        return self.chair.metrics(totals), self.chair.metrics(resampled)

    def curve(self) -> dict[str, Any]:
        points = [
            {"words": int(length), **{key: float(self.scores[key][place]) for key in self.chair.paired}}
            for place, length in enumerate(self.lengths)
            if self.scores["mentions"][place]
        ]
        return {"set": self.source.name, "title": self.title, "points": points}

    def controls(self, sets: Sequence[Answers]) -> list[Answers]:
        """One for each method that recalls less than the source. The method is told of it."""
        measure(self.chair, sets)
        whole = self.source.scores["recall"]
        return [self._control(own) for own in sets if own.role == "method" and own.scores["recall"] < whole - _TIE]

    def _control(self, method: Answers) -> Answers:
        words = int(self.lengths[_nearest(self.scores["recall"], method.scores["recall"])])
        first, *repeats = ([self._cut(entry, words) for entry in run] for run in self.source.runs)
        control = Answers(f"{self.title} cut as {method.name}", "control", first, repeats=repeats)
        measure(self.chair, [control])
        # The length was fitted to these photos, so each resample fits its own.
        places = _nearest(self.samples["recall"], method.samples["recall"][:, None])
        control.samples = {key: values[np.arange(RESAMPLES), places] for key, values in self.samples.items()}
        method.controls.append(control.name)
        method.about["cut"] = {"control": control.name, "words": words}
        return control

    def _cut(self, entry: Entry, words: int) -> Entry:
        kept = self.chair.synonyms.words(entry.answer)[:words]
        bare = replace(entry.record, fields={})  # its statistics describe the whole caption
        return replace(entry, record=bare, answer=entry.answer[: kept[-1].end] if kept else "")


def _nearest(recalls: np.ndarray, wanted: Any) -> Any:
    """The place along the last axis. Of lengths that match equally well, the shortest."""
    gaps = np.abs(recalls - wanted)
    return np.argmax(gaps <= gaps.min(-1, keepdims=True) + _TIE, -1)
