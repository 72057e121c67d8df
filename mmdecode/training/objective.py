"""What a drafter learns: the target's next token, and if it predicts states, those too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import noise
from mmdecode.speculative.bound import DraftRuntime, embed, own_table
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.speculative.heads import Heads
from mmdecode.speculative.network import Slots, VisualMode
from mmdecode.speculative.target_states import TargetText, head_rows, placeholders
from mmdecode.training.forward import AnswerPass
from mmdecode.training.samples import Sample

_JITTER = 0.5  # of the states' spread. Deeper in a tree the drafter reads its own, inexact, states.
_LEVEL_WEIGHT = 0.8  # of each level's loss, against that of the level above
# The head would take most of a step, so the softmax is over the batch's own tokens and a sample of the others.
_COLUMNS = 2048
_UNSEEN = 2500  # counts that are shared out among all drafted tokens, so that each can be sampled


def token_counts(samples: Sequence[Sample], vocabulary: int) -> Tensor:
    return torch.cat([sample.ids[-int(sample.answered) :] for sample in samples]).bincount(minlength=vocabulary)


def frequent_tokens(counts: Tensor, size: int) -> Tensor:
    """The ids that the target emits most. Among those it never did, low ids win: tokenizers put common words first."""
    return counts.argsort(descending=True, stable=True)[:size].sort().values


@dataclass(frozen=True)
class _Batch:
    """One entry for each slot of the answers."""

    answers: AnswerPass
    truth: Tensor  # [n, d] the target's state that a slot predicts
    fed: Tensor  # [n] the token in it, on the CPU
    remaining: Tensor  # [n] slots after it in its answer
    head: Tensor  # [columns, d] of the drafter
    labels: Tensor  # [n, columns]


class Objective(nn.Module):
    """`softness` is the share of a label that is the target's whole distribution, and not only the emitted token."""

    def __init__(
        self, checkpoint: Checkpoint, target: VisionAdapter, softness: float, visual: VisualMode | None = None
    ) -> None:
        super().__init__()
        self.network, self.target = checkpoint.network, target
        self.softness, self.visual = softness, visual
        self.runtime = DraftRuntime(self.network)
        self.ids = torch.arange(target.vocabulary) if checkpoint.vocabulary is None else checkpoint.vocabulary
        self.counts = torch.zeros(target.vocabulary, dtype=torch.long)  # of the emitted tokens
        self.target_head = nn.Buffer(head_rows(target, self.ids), persistent=False)
        self._embed = partial(embed, table=own_table(checkpoint, target), target=target)

    def forward(self, samples: Sequence[Sample], key: int, unroll: bool = False) -> Tensor:
        """With `unroll`, a drafter without heads also learns to go on from its own output."""
        batch = self._batch(samples, key, jitter=_JITTER if self.network.predicts_states else 0.0)
        if self.network.draft_heads is not None:
            return self._heads_loss(self.network.draft_heads, batch)
        loss = self._level_loss(batch.answers.outputs, batch)
        if unroll:
            # An answer's first slot is given another answer's state, which is rare enough to pass for noise.
            parents = batch.answers.outputs.detach().roll(1, 0).float()
            guesses = batch.answers.as_guesses(self.network.join(self._embeds(batch.fed), parents, None))
            loss = loss + _LEVEL_WEIGHT * self._level_loss(guesses, batch)
        return loss

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], key: int) -> float:
        """The cross-entropy of the first level, with the states as they are. Lower is better."""
        batch = self._batch(samples, key, jitter=0.0)
        heads, outputs = self.network.draft_heads, batch.answers.outputs
        return float(self._token_loss(outputs if heads is None else heads(outputs, 0), batch))

    def _level_loss(self, outputs: Tensor, batch: _Batch) -> Tensor:
        loss = self._token_loss(outputs, batch)
        return loss + F.smooth_l1_loss(outputs.float(), batch.truth) if self.network.predicts_states else loss

    def _token_loss(self, outputs: Tensor, batch: _Batch, rows: Tensor | slice = slice(None)) -> Tensor:
        logits = F.linear(self.network.before_head(outputs), batch.head).float()
        return F.cross_entropy(logits, batch.labels[rows], reduction="sum") / max(1, len(logits))

    def _heads_loss(self, heads: Heads, batch: _Batch) -> Tensor:
        """The slots take turns at the lower levels, which together then cost as much as one."""
        outputs = batch.answers.outputs
        loss = self._level_loss(heads(outputs, 0), batch)
        turns = torch.arange(len(outputs)) % (heads.levels - 1) + 1
        for level in range(1, heads.levels):
            rows = ((turns == level) & (batch.remaining >= level)).nonzero()[:, 0]
            states = heads(outputs[rows], level)
            own = self._token_loss(states, batch, rows + level)
            if heads.link is not None:  # the candidates are picked without it, so both must be learnt
                linked = states + heads.link(outputs[rows], level, self._embeds(batch.fed[rows + level]))
                own = (own + self._token_loss(linked, batch, rows + level)) / 2
            loss = loss + _LEVEL_WEIGHT**level * own
        return loss

    def _embeds(self, ids: Tensor) -> Tensor:
        return self._embed(ids).to(self.target_head.device, torch.float32)

    def _batch(self, samples: Sequence[Sample], key: int, jitter: float) -> _Batch:
        counts = [int(sample.answered) - 1 for sample in samples]  # the last token is never fed
        texts = [self._slots(sample, noise.derive(key, number), jitter) for number, sample in enumerate(samples)]
        sized = list(zip(samples, counts, strict=True))
        truth = torch.cat([sample.states[-count:] for sample, count in sized]).to(self.target_head.device).float()
        emitted = torch.cat([sample.ids[-count:] for sample, count in sized])

        columns = self._columns(emitted, key)
        target_head = self.target_head[columns].float()
        labels = (1 - self.softness) * (emitted[:, None] == self.ids[columns]).to(truth)
        if self.softness:
            labels = labels + self.softness * F.linear(truth, target_head).float().softmax(-1)
        return _Batch(
            AnswerPass(self.runtime, texts, counts),
            truth,
            fed=torch.cat([sample.ids[-count - 1 : -1] for sample, count in sized]),
            remaining=torch.cat([torch.arange(count).flip(0) for count in counts]),
            head=target_head if self.network.predicts_states else self.network.get_parameter("lm_head.weight")[columns],
            labels=labels,
        )

    def _columns(self, emitted: Tensor, key: int) -> Tensor:
        if len(self.ids) <= _COLUMNS:
            return torch.arange(len(self.ids))
        popularity = 0.75 * (self.counts[self.ids] + _UNSEEN / len(self.ids)).log()
        race = popularity + noise.gumbel([key], len(self.ids), self.ids.device)[0]
        return race.masked_fill(torch.isin(self.ids, emitted), torch.inf).topk(_COLUMNS).indices

    def _slots(self, sample: Sample, key: int, jitter: float) -> Slots:
        layout = sample.layout
        embeds = self._embeds(layout.ids)
        if self.network.predicts_states:
            embeds[layout.visual] = sample.images.to(embeds)
        states = (sample.states if sample.tapped is None else sample.tapped).to(embeds)
        if jitter:
            shares = torch.rand(states.shape, generator=torch.Generator().manual_seed(key)).to(states) * 2 - 1
            states = states + shares * (jitter * states.std(0))
        text = TargetText(layout, embeds, states, placeholders(layout.ids, self.target))
        return self.network.prefix(text, self._embeds, self.visual, key)
