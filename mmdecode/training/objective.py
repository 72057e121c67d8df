"""What the drafter learns: the target's next state, and through the target's head, its next token."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import noise
from mmdecode.speculative.msd import head_rows
from mmdecode.speculative.network import Network
from mmdecode.training.samples import Sample

_NOISE = 0.5  # of the states' spread. Deeper in a tree the drafter reads its own, inexact, states.


def frequent_tokens(samples: Sequence[Sample], vocabulary: int, size: int) -> Tensor:
    """The ids that the target emits most. Among those it never did, low ids win: tokenizers put common words first."""
    answers = torch.cat([sample.ids[-int(sample.answered) :] for sample in samples])
    return answers.bincount(minlength=vocabulary).argsort(descending=True, stable=True)[:size].sort().values


class Objective(nn.Module):
    """MSD's loss, with the token term weighted up: with little data, it matters more than the exact state."""

    def __init__(self, network: Network, target: VisionAdapter, vocabulary: Tensor, guided: bool) -> None:
        super().__init__()
        self.network, self.target = network, target
        # A guide's choice is not the head's distribution, so only the emitted token is then learnt.
        self.softness = 0.0 if guided else 0.5
        self.head = nn.Buffer(head_rows(target, vocabulary).float())
        self.numbers = nn.Buffer(
            torch.full((target.vocabulary,), -1).index_put_((vocabulary,), torch.arange(len(vocabulary)))
        )

    def forward(self, samples: Sequence[Sample], key: int) -> Tensor:
        device, inputs, wanted, tokens = self.head.device, [], [], []
        for number, sample in enumerate(samples):
            ids, states = sample.ids.to(device), sample.states.to(device, torch.float32)
            with torch.no_grad():
                known = ids.masked_fill(ids >= self.target.vocabulary, 0).to(self.target.device)
                embeds = self.target.embed(known[:-1], known[:-1]).to(states)
            embeds[sample.visual[:-1]] = sample.images.to(embeds)
            jitter = torch.rand(states.shape, generator=torch.Generator().manual_seed(noise.derive(key, number)))
            noisy = states + (jitter.to(states) * 2 - 1) * (_NOISE * states.std(0))
            # The last token has no state, and the one before it is the last to be fed.
            inputs.append(self.network.slots(embeds, noisy, sample.visual[:-1], self.network.shape.visual, key))
            count = int(sample.answered) - 1
            wanted.append(states[-count:])
            tokens.append(ids[-count:])
        outputs = self.network(pad_sequence(inputs, batch_first=True))
        rows = zip(outputs, inputs, wanted, strict=True)
        predicted = torch.cat([output[len(own) - len(truth) : len(own)] for output, own, truth in rows])
        truth = torch.cat(wanted)

        log_q = F.linear(predicted, self.head).float().log_softmax(-1)
        loss = F.smooth_l1_loss(predicted.float(), truth)
        numbers = self.numbers[torch.cat(tokens)]
        loss = loss + (1 - self.softness) * F.nll_loss(log_q, numbers, ignore_index=-1, reduction="sum") / len(truth)
        if self.softness:
            loss = loss - self.softness * (F.linear(truth, self.head).float().softmax(-1) * log_q).sum(-1).mean()
        return loss
