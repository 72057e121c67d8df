"""The engine's outputs in the forms that transformers' `generate` gives: to a streamer, and as its return value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from mmdecode import compat
from mmdecode.api.setup import HFGenerationSetup
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.state import RequestState


class StreamerFeed:
    """Feeds a streamer one position of the whole batch at a time, once every unfinished row has reached it."""

    def __init__(self, streamer: Any, rows: int, pad: int) -> None:
        self.streamer = streamer
        self.pad = pad
        self.unsent: list[list[int]] = [[] for _ in range(rows)]
        self.running = set(range(rows))

    def add(self, outputs: Sequence[RequestOutput]) -> None:
        for output in outputs:
            place = output.row.request.place
            self.unsent[place] += output.new_tokens
            if output.finished:
                self.running.remove(place)
        ready = min((len(self.unsent[place]) for place in self.running), default=max(map(len, self.unsent)))
        for column in _padded([tokens[:ready] for tokens in self.unsent], self.pad).T:
            self.streamer.put(column)
        self.unsent = [tokens[ready:] for tokens in self.unsent]


def _padded(rows: Sequence[Sequence[int]], fill: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=torch.long)


def generation_output(setup: HFGenerationSetup, rows: Sequence[RequestState], device: torch.device) -> Any:
    config, rules = setup.config, rows[0].request.rules
    count = config.num_return_sequences if config.num_beams > 1 else 1
    # If a guide left fewer distinct beams than were asked for, the last one is repeated.
    beams = [(row, row.beams[min(rank, len(row.beams) - 1)]) for row in rows if row.beams for rank in range(count)]
    prompts = rules.prompts.repeat_interleave(len(beams) // len(rows) or 1, 0).to(device)
    tokens = [list(beam.tokens) for _, beam in beams] or [row.shown() for row in rows]
    fill = setup.pad
    if beams and not fill:  # transformers' beam search pads with the end token when the padding id is 0
        fill = compat.first_end_token(config) or 0
    sequences = torch.cat([prompts, _padded(tokens, fill).to(prompts)], 1)
    if not config.return_dict_in_generate:
        return sequences
    fields: dict[str, Any] = {
        "sequences": sequences,
        "scores": tuple(rules.scores) if config.output_scores else None,
        "logits": tuple(rules.logits) if config.output_logits else None,
    }
    output: Any
    if beams:
        width = rows[0].request.params.num_beams
        origins = [[row.request.place * width + slot for slot in beam.origins] for row, beam in beams]
        fields["beam_indices"] = _padded(origins, -1).to(device)
        if config.output_scores:
            fields["sequences_scores"] = torch.tensor([beam.score for _, beam in beams], device=device)
        output = GenerateBeamDecoderOnlyOutput(**fields)
    else:
        output = GenerateDecoderOnlyOutput(**fields)
    output.stats = [row.stats for row in rows]
    output.claims = [row.claims for row in rows]
    output.seeds = [row.request.seed for row in rows]
    return output
