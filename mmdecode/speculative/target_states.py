"""What a trained drafter takes from the target's passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.drafts import Verification
from mmdecode.core.host import send
from mmdecode.core.prompt import Layout
from mmdecode.core.scores import Pick
from mmdecode.core.state import RequestState, Segment
from mmdecode.core.tree import TRUNK


class TargetText(NamedTuple):
    """T tokens that went through the whole of the target's decoder."""

    layout: Layout
    embeds: Tensor  # [T, d], the input of its first layer
    states: Tensor  # [T, taps * d]
    is_placeholder: Tensor  # [T] on the CPU. Unlike `layout.image`, it counts a picture's row markers too


def placeholders(ids: Tensor, target: VisionAdapter) -> Tensor:
    return torch.isin(ids, torch.tensor(sorted(target.placeholders), dtype=ids.dtype))


def prompt_text(segment: Segment, taps: Sequence[int]) -> TargetText:
    """Of the tokens that no dropper has removed."""
    survivors = segment.computed[-1]

    def surviving(layer: int) -> Tensor:
        present = segment.computed[min(layer, segment.depth - 1)]
        if present is survivors:
            return segment.states[layer]
        places = torch.zeros(int(present.origin.max()) + 1, dtype=torch.long)
        places[present.origin] = torch.arange(len(present))
        return segment.states[layer][places[survivors.origin]]

    embeds = surviving(0)
    states = torch.cat([surviving(layer).to(embeds) for layer in taps], 1)
    return TargetText(
        survivors, embeds, states, placeholders(survivors.ids, VisionAdapter.of(segment.row.engine.adapter))
    )


def emitted_states(rows: Sequence[RequestState], verdict: Verification, taps: Sequence[int]) -> Sequence[Tensor]:
    """Per row, a copy [n, taps * d] of the states from which a pass chose its n newest tokens."""
    paths = [verdict.paths[row] or [TRUNK] for row in rows]
    picks = [Pick(row, node) for row, path in zip(rows, paths, strict=True) for node in path]
    device = rows[0].engine.adapter.device
    states = torch.cat([verdict.scores.hidden(picks, layer).to(device) for layer in taps], 1)
    return states.split([len(path) for path in paths])


def table_rows(target: VisionAdapter, ids: Tensor) -> Tensor:
    """[n, d] of the target's embedding table, for `ids` on the CPU. A placeholder may lie outside it."""
    known = send(ids.masked_fill(ids >= target.vocabulary, 0), target.device)
    return target.embed(known, known).detach()


def head_rows(target: VisionAdapter, ids: Tensor) -> Tensor:
    """[ids, d] of the target's head, read by running it, so that it may be quantised, offloaded or have a LoRA."""
    head = target.generator.get_output_embeddings()
    if type(head) is nn.Linear and not head.weight.is_meta:
        return head.weight.detach()[ids.to(head.weight.device)]
    like = table_rows(target, ids[:1].cpu())
    with torch.no_grad():
        basis = torch.eye(like.shape[1]).to(like).split(256)
        return torch.cat([head(rows[None])[0][:, ids] for rows in basis]).T.contiguous()
