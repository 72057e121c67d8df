"""OPERA against a version that keeps whole attention matrices and runs every candidate from the start."""

import copy
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from statistics import multimode

import pytest
import torch

import mmdecode as mm
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.utils.images import open_image
from tests.hallucination import reference
from tests.support import slow, tiny


@contextmanager
def eager(model):
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(usual)


@cache
@torch.no_grad()
def overtrusting(family):
    """A small model whose last layer dwells for some steps on even token ids, so that rollbacks happen."""
    model, processor = tiny.build(family)
    decoder = model.get_decoder()
    # Two features reach the last layer unchanged: a constant, and a mark on those ids.
    embeddings = decoder.get_input_embeddings().weight
    embeddings[:, 0], embeddings[:, 1] = 4, 4.0 * (torch.arange(len(embeddings)) % 2 == 0)
    for layer in decoder.layers:
        layer.self_attn.o_proj.weight[:2] = layer.mlp.down_proj.weight[:2] = 0
    attention, turning = decoder.layers[-1].self_attn, (decoder.rotary_emb.inv_freq - 0.1).abs().argmin()
    attention.q_proj.weight[turning, 0] = attention.k_proj.weight[turning, 1] = 2.5
    return model, processor


@torch.no_grad()
def slow_opera(case, method, count, end, guide=None):
    """The finished (score, tokens), best first, and the number of rollbacks."""
    inputs, width = dict(case.inputs), method.beams
    length, on_image = inputs["input_ids"].shape[1], inputs["input_ids"][0] == case.model.config.image_token_id
    seen, features = {}, None
    if "pixel_attention_mask" in inputs:  # the encoder is most of a real model's pass, and its output never changes
        pixels = (inputs.pop("pixel_values"), inputs.pop("pixel_attention_mask"))
        features = case.model.get_image_features(*pixels, return_dict=True)

    def run(texts):
        """Note the next logits, the response's attention matrix, and its last token's attention on the image."""
        texts = [tokens for tokens in texts if tokens not in seen]
        if not texts:
            return
        batch = {name: torch.cat([value] * len(texts)) for name, value in inputs.items() if name != "attention_mask"}
        extra = torch.tensor(texts, dtype=torch.long)
        batch["input_ids"] = torch.cat([batch["input_ids"], extra], 1)
        for name in batch.keys() & {"mm_token_type_ids", "token_type_ids"}:
            batch[name] = torch.cat([batch[name], 0 * extra], 1)
        if features:
            repeated = replace(features, pooler_output=torch.cat([*features.pooler_output] * len(texts)))
            batch["mm_encoder_outputs"] = {"image": repeated}
        output = case.model(**batch, use_cache=False, output_attentions=True, logits_to_keep=1)
        attention = slow.decoder_output(output).attentions[-1]
        for tokens, logits, heads in zip(texts, output.logits[:, -1], attention, strict=True):
            rows = heads.amax(0).double()
            rows /= rows.sum(-1, keepdim=True)
            logits = guide(tokens)[-1] if guide else logits
            seen[tokens] = (logits.double(), rows[length:, length:], rows[-1, :length][on_image].sum())

    def judge(tokens):
        """What is added to the last token's logit, and the summary position."""
        _, matrix, image = seen[tokens]
        columns = [1e-7 * float((method.scale * matrix[j:, j]).prod()) for j in range(len(tokens))]
        change = image if len(tokens) <= 10 else -min(max(columns), 65504)
        return method.alpha * change, columns.index(max(columns))

    running, finished = [(0.0, (), 0)], []  # a running beam is (score, tokens, its parent's slot)
    states, histories, visits, bans = [], [[] for _ in range(width)], Counter(), defaultdict(list)
    while True:
        states.append((running, finished))
        run([tokens for _, tokens, _ in running])
        best = {tokens: seen[tokens][0].topk(method.candidates).indices.tolist() for _, tokens, _ in running}
        run([(*tokens, token) for tokens, own in best.items() for token in own])
        rows, votes = [], []
        for _, tokens, _ in running:
            logits, locations = seen[tokens][0], []
            rows.append(torch.full_like(logits, -torch.inf))
            for token in best[tokens]:
                if logits[token].isfinite():
                    change, location = judge((*tokens, token))
                    rows[-1][token] = logits[token] + change
                    locations.append(location)
            votes.append(min(multimode(locations)))
        votes += votes[:1] * (width - len(votes))
        for history, vote in zip(histories, votes, strict=True):
            history.append(vote)

        summary = min(multimode(votes))
        targets = [r for r in (summary + 1, summary) if visits[r] < method.candidates]
        if summary >= 10 and targets and all(history.count(summary) > method.threshold for history in histories):
            r = targets[0]
            visits[r] += 1
            bans[r] += [(slot, tokens[-1]) for _, tokens, slot in states[r + 1][0]]
            bans[r + 1] = []
            running, finished = states[r]
            states, histories = states[: r + 1], [history[: r + 1] for history in histories]
            rows = [seen[tokens][0].clone() for _, tokens, _ in running]
            for slot, token in bans[r]:
                if slot < len(rows):
                    rows[slot][token] = rows[slot].min()

        totals = torch.stack([row.log_softmax(-1) + score for row, (score, _, _) in zip(rows, running, strict=True)])
        ranked = []
        for score, index in zip(*(part.tolist() for part in totals.flatten().topk(2 * width)), strict=True):
            slot, token = divmod(index, totals.shape[1])
            if score > -torch.inf:
                ranked.append((score, (*running[slot][1], token), slot))
        n = len(ranked[0][1])
        ended = [(score / n, tokens) for score, tokens, _ in ranked[:width] if tokens[-1] == end or n == count]
        finished = sorted(finished + ended, reverse=True)[:width]
        running = [beam for beam in ranked if beam[1][-1] != end][:width]
        if n == count or not running or (len(finished) == width and running[0][0] / n <= finished[-1][0]):
            return finished, visits.total()


def agrees(case, method, count, end=3, guide=None, **options):
    """Check every finished beam and its score. Returns the best tokens and the number of rollbacks."""
    with eager(case.model):
        expected, rollbacks = slow_opera(case, method, count, end, guide and reference.RULES[guide](case))
    options = {"max_new_tokens": count, "return_dict_in_generate": True, "output_scores": True, **options}
    methods = [method, guide] if guide else [method]
    output = mm.generate(
        case.model, **case.inputs, methods=methods, seed=reference.SEED, num_return_sequences=len(expected), **options
    )
    assert slow.new_tokens(output.sequences, case.inputs, end) == [list(tokens) for _, tokens in expected]
    assert output.sequences_scores.tolist() == pytest.approx([score for score, _ in expected], abs=2e-3, rel=1e-3)
    assert output.stats[0].counts["rollbacks"] == rollbacks
    assert len(output.scores) <= count
    return expected[0][1], rollbacks


@pytest.mark.parametrize("beams", [1, 3])
def test_rollbacks_equal_the_slow_version(family, case, beams):
    case = replace(case, model=overtrusting(family)[0])
    _, rollbacks = agrees(case, mm.OPERA(beams, candidates=3, scale=30, threshold=2), 30, end=None, eos_token_id=None)
    assert rollbacks


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
def test_the_penalty_equals_the_slow_version(case, runtime):
    tokens, _ = agrees(case, mm.OPERA(2, 3, scale=200), 20, runtime=runtime)
    assert tokens != agrees(case, mm.OPERA(2, 3, scale=0), 20)[0]


@pytest.mark.parametrize("family", sorted(set(tiny.BUILDERS) - set(tiny.FAMILIES)))
def test_the_other_families_equal_the_slow_version(case):
    plain = case.model.generate(**case.inputs, num_beams=2, max_new_tokens=16, eos_token_id=None)
    tokens, _ = agrees(case, mm.OPERA(2, 3, scale=200, alpha=8), 16, end=None, eos_token_id=None)
    assert list(tokens) != plain[0, -16:].tolist()


def test_opera_searches_over_a_guide(case):
    assert agrees(case, mm.OPERA(2, 3), 12, guide="vcd")[0] != agrees(case, mm.OPERA(2, 3), 12)[0]


def test_rollbacks_equal_the_slow_version_on_real_weights(smolvlm, photos):
    # A quarter-size tile keeps a hundred stock passes without a cache affordable.
    processor, size = copy.copy(smolvlm.processor), {"longest_edge": 256}
    processor.image_seq_len = 16
    options = (("do_image_splitting", False), ("size", size), ("max_image_size", size))
    image = open_image(photos[2]).resize((256, 256))
    real = reference.Case(smolvlm.model, processor, image, "Describe this image in detail.", options)
    end = real.model.generation_config.eos_token_id
    with FastOperators():  # only for the test's running time
        _, rollbacks = agrees(real, mm.OPERA(2, 2, scale=25, threshold=2), 26, end=end)
    assert rollbacks


@pytest.mark.parametrize(
    ("others", "search"), [([], {"repetition_penalty": 1.3}), (["vcd", "fastv"], {"do_sample": True})], ids=str
)
def test_rows_of_a_batch_roll_back_on_their_own(others, search):
    model, processor = overtrusting("llava")
    options = {"methods": [mm.OPERA(2, 3, scale=30, threshold=2), *others], "max_new_tokens": 30, **search}
    batch, alone = tiny.inputs(processor, tiny.QUESTIONS), []
    for seed, question in enumerate(tiny.QUESTIONS):
        inputs = tiny.inputs(processor, [question])
        alone += slow.new_tokens(mm.generate(model, **inputs, seed=seed, **options), inputs)
    output = mm.generate(model, **batch, seed=range(4), return_dict_in_generate=True, **options)
    assert slow.new_tokens(output.sequences, batch) == alone
    assert len({stats.counts["rollbacks"] for stats in output.stats}) > 1


def test_one_pass_per_token_and_one_lane_for_all_beams():
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 9, "min_new_tokens": 9}
    stats = vlm.ask(tiny.picture(0), methods="opera", **options).stats
    assert stats.passes == 1 + 9
    assert stats.prompt_cache_bytes == vlm.ask(tiny.picture(0), **options).stats.prompt_cache_bytes


def test_a_banned_candidate_gives_way_to_the_next_best_token():
    vlm, method = tiny.vlm("llava"), mm.OPERA(beams=2, candidates=1)
    options = {"max_new_tokens": 6, "suppress_tokens": vlm.ask(tiny.picture(0), max_new_tokens=1).tokens}
    assert vlm.ask(tiny.picture(0), methods=method, **options).tokens == vlm.ask(tiny.picture(0), **options).tokens
