import copy

import pytest
import torch

import mmdecode as mm
from mmdecode.runner.layers import LayerRunner
from mmdecode.speculative.self_draft import _Rehearsing
from tests.speculative.spying import drafts_of
from tests.support import tiny
from tests.support.clock import simulated_clock

LONG = {"max_new_tokens": 21, "eos_token_id": [1], "seed": 0}


@torch.no_grad()
def slow_chain(model, batch, tokens, layers, length):
    """Stock layers on a copy of the stock cache, which all layers filled. Gives each guess and its odds."""
    ids = torch.cat([batch["input_ids"], torch.tensor([tokens[:-1]], dtype=torch.long)], 1)
    cache = copy.deepcopy(model(input_ids=ids, pixel_values=batch["pixel_values"]).past_key_values)
    decoder, chain = model.model.language_model, [(tokens[-1], 1.0)]
    for position in range(ids.shape[1], ids.shape[1] + length):
        hidden = decoder.embed_tokens(torch.tensor([[chain[-1][0]]]))
        table = decoder.rotary_emb(hidden, torch.tensor([[position]]))
        for layer in layers:
            output = decoder.layers[layer](hidden, position_embeddings=table, past_key_values=cache)
            hidden = output[0] if isinstance(output, tuple) else output
        chance, token = (1.4 * model.lm_head(decoder.norm(hidden))[0, 0]).softmax(0).max(0)
        chain.append((int(token), float(chance)))
    return chain[1:]


@pytest.mark.parametrize(
    ("settings", "layers"),
    [({}, [0, 2, 3]), ({"exit": 2}, [0, 1]), ({"skip": (0, 2)}, [1, 3]), ({"exit": 3, "skip": (1,)}, [0, 2])],
    ids=str,
)
def test_drafts_equal_the_stock_layers_and_stop_when_unsure(settings, layers, monkeypatch):
    (model, processor), drafts = tiny.shared("llava"), drafts_of(_Rehearsing, monkeypatch)
    batch, method = tiny.inputs(processor), mm.SelfDraft(**settings, confidence=0.35, depth=3, nodes=8)
    assert torch.equal(mm.generate(model, **batch, methods=method, **LONG), mm.generate(model, **batch, **LONG))
    for _, tokens, odds in drafts:
        expected, path, probability = {}, (), 1.0
        for token, chance in slow_chain(model, batch, tokens, layers, 3):
            path, probability = (*path, token), probability * chance
            expected[path] = probability
            if chance < 0.35:
                break
        assert odds == pytest.approx(expected, rel=1e-3)
    assert len({len(odds) for *_, odds in drafts}) > 1


@pytest.mark.parametrize("runtime", ["auto", "portable"])
@pytest.mark.parametrize("search", [{}, {"temperature": 1.0}], ids=["greedy", "sampled"])
def test_with_all_its_layers_it_is_always_right(family, search, runtime):
    """Only if it reads the right cache, at the right positions, and leaves nothing behind in it."""
    vlm, options = tiny.vlm(family), {**LONG, **search, "runtime": runtime, "batch_size": 3}
    drafted = vlm.ask_many(tiny.QUESTIONS, methods=["fastv", mm.SelfDraft(exit=4, confidence=0, nodes=5)], **options)
    assert [own.tokens for own in drafted] == [
        own.tokens for own in vlm.ask_many(tiny.QUESTIONS, methods="fastv", **options)
    ]
    assert [own.stats.passes for own in drafted] == [1 + 20 // 5] * len(drafted)


@pytest.mark.parametrize(("settings", "share", "pays"), [({"exit": 1}, 0.6, False), ({"exit": 4}, 0.2, True)])
def test_it_rests_when_it_loses_and_remembers_that(settings, share, pays, monkeypatch):
    """On a simulated clock, where a pass costs 1 and a level of a draft `share`."""
    clock, through = simulated_clock(monkeypatch, 0.02), LayerRunner.decode_through

    def timed(*arguments):
        clock[0] += share
        return through(*arguments)

    monkeypatch.setattr(LayerRunner, "decode_through", timed)
    vlm, times = mm.wrap(*tiny.build("llava")), []
    for _ in range(9):  # a rest may last several answers
        clock[0] = 0.0
        vlm.ask(tiny.picture(0), methods=mm.SelfDraft(**settings, confidence=0.2), max_new_tokens=101, eos_token_id=[1])
        times.append(clock[0])
    assert sum(times[1:]) < 800 * 0.6 if pays else 800 < sum(times[1:]) < 800 / 0.98


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("selfdraft:exit=5", "past this model's 4 layers"),
        ("selfdraft:skip=1/4", "outside this model's"),
        ("selfdraft:exit=1,skip=0", "leave no layer"),
        ("selfdraft:confidence=2", "between 0 and 1"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        tiny.vlm("llava").ask(tiny.picture(0), methods=spec)
