"""Bans hold against any guide's cut-off, and scores that allow no choice raise."""

import copy
from dataclasses import dataclass

import pytest
import torch
import transformers as tf

import mmdecode as mm
from mmdecode.checking.answering import every_method
from tests.support import slow, tiny

QUESTION = tiny.QUESTIONS[0]
LENGTH, END = 8, 3


@dataclass(frozen=True)
class Reversed(mm.Guide):
    """Keeps the model's best few, in reverse order."""

    keep: int = 2

    def guide(self, scores, evidence):
        return (-scores).masked_fill(scores < scores.topk(self.keep).values[:, -1:], -torch.inf)


class BansItsLastFavourite(tf.LogitsProcessor):
    """Has state, and bans with a finite number, as some libraries do."""

    def __init__(self):
        self.lengths = []

    def __call__(self, ids, scores):
        self.lengths.append(ids.shape[1])
        scores[:, len(self.lengths) % 2 :: 2] = torch.finfo(scores.dtype).min
        return scores


def by_length(image, sentences):
    return [len(sentence) for sentence in sentences]


@pytest.fixture(scope="module")
def vlm():
    return tiny.vlm("llava")


@pytest.fixture(scope="module")
def batch(vlm):
    return tiny.inputs(vlm.processor)


@pytest.fixture(scope="module")
def bans(vlm, batch):
    """Per name, the options and transformers' processor for them. Each bans the model's own favourites."""
    best = slow.logits(vlm.model, batch).topk(4).indices.tolist()
    words, start = [[token] for token in best], batch["input_ids"].shape[1]

    def allowed(row, ids):
        return [token for token in range(10 + len(ids) % 7, 70, 7) if token not in best]

    return {
        "min_new_tokens": (
            {"min_new_tokens": 5, "eos_token_id": best},
            tf.MinNewTokensLengthLogitsProcessor(start, 5, best),
        ),
        "no_repeat_ngram_size": ({"no_repeat_ngram_size": 1}, tf.NoRepeatNGramLogitsProcessor(1)),
        "bad_words_ids": ({"bad_words_ids": words}, tf.NoBadWordsLogitsProcessor(words)),
        "suppress_tokens": ({"suppress_tokens": best}, tf.SuppressTokensLogitsProcessor(best)),
        "prefix_allowed_tokens_fn": (
            {"prefix_allowed_tokens_fn": allowed},
            tf.PrefixConstrainedLogitsProcessor(allowed, 1),
        ),
    }


BANS = ["min_new_tokens", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "prefix_allowed_tokens_fn"]


def banned_after(batch, tokens, processor, vocabulary):
    ids = torch.cat([batch["input_ids"], torch.tensor([tokens], dtype=torch.long)], 1)
    return processor(ids, torch.zeros(1, vocabulary))[0] < -1e30


def check_slowly(vlm, batch, tokens, guide, processor):
    """Each token is the guide's best allowed one, or else the model's. Returns how often it was the model's."""
    every = slow.forward(vlm.model, batch, tokens).logits[0, -len(tokens) - 1 : -1]
    fallbacks = 0
    for position, logits in enumerate(every):
        banned = banned_after(batch, tokens[:position], processor, len(logits))
        scores = guide.guide(logits[None], None)[0].masked_fill(banned, -torch.inf)
        if scores.max() == -torch.inf:
            scores = logits.masked_fill(banned, -torch.inf)
            fallbacks += 1
        assert tokens[position] == scores.argmax()
    return fallbacks


@pytest.mark.parametrize("name", BANS)
def test_greedy_decoding_equals_the_slow_version(vlm, batch, bans, name):
    (options, processor), fallbacks = bans[name], 0
    for guide in (Reversed(1), Reversed(3)):
        tokens = vlm.ask(*QUESTION, methods=guide, max_new_tokens=LENGTH, **options).tokens
        fallbacks += check_slowly(vlm, batch, tokens, guide, processor)
        assert vlm.ask(*QUESTION, methods=[guide, "ngram"], max_new_tokens=LENGTH, **options).tokens == tokens
    assert fallbacks


SEARCHES = {
    "greedy": ([], {}),
    "sampled": ([], {"temperature": 1.5, "top_p": 0.9, "top_k": 10}),
    "beams": ([], {"num_beams": 3}),
    "sampled beams": ([], {"num_beams": 2, "temperature": 1.0}),
    "opera": ([mm.OPERA(beams=2, candidates=2)], {}),
    "clip": ([mm.CLIPGuided(by_length, beams=2, samples=2)], {}),
}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", BANS)
def test_a_cut_off_of_one_token_gives_stocks_greedy_answer_under_every_search(vlm, batch, bans, name, search):
    (methods, searching), options = SEARCHES[search], {**bans[name][0], "max_new_tokens": LENGTH}
    expected = vlm.model.generate(**batch, **options)[0, batch["input_ids"].shape[1] :].tolist()
    for guide in (Reversed(1), mm.VCD(beta=1.0)):
        assert vlm.ask(*QUESTION, methods=[guide, *methods], seed=0, **searching, **options).tokens == expected


GUIDES = {name: method for name, method in every_method().items() if isinstance(method, mm.Guide)}
GUIDES["savcd"] = mm.SAVCD(distortion="noise")


@pytest.mark.parametrize("others", [[], ["ngram"]], ids=["plain", "drafted"])
def test_a_processor_with_state_is_called_once_per_position(vlm, batch, others):
    processor, start = BansItsLastFavourite(), batch["input_ids"].shape[1]
    tokens = vlm.ask(
        *QUESTION, methods=[Reversed(1), *others], logits_processor=[processor], max_new_tokens=LENGTH
    ).tokens
    assert processor.lengths == list(range(start, start + len(tokens)))
    assert check_slowly(vlm, batch, tokens, Reversed(1), BansItsLastFavourite())


@pytest.mark.parametrize("search", ["beams", "opera"])
def test_beams_call_it_once_per_position_too(vlm, batch, search):
    (methods, searching), processor = SEARCHES[search], BansItsLastFavourite()
    options = {"logits_processor": [processor], "max_new_tokens": LENGTH, **searching}
    tokens = vlm.ask(*QUESTION, methods=[Reversed(1), *methods], **options).tokens
    assert len(processor.lengths) == len(set(processor.lengths)) == len(tokens)
    assert check_slowly(vlm, batch, tokens, Reversed(1), BansItsLastFavourite())


@pytest.mark.parametrize("search", SEARCHES)
def test_banning_everything_raises(vlm, search):
    methods, searching = SEARCHES[search]
    with pytest.raises(mm.MMDecodeError, match="Every token is banned"):
        vlm.ask(*QUESTION, methods=["vcd", *methods], suppress_tokens=[*range(vlm.adapter.vocabulary)], **searching)


@pytest.fixture(scope="module")
def damaged(vlm):
    model = copy.deepcopy(vlm.model)
    model.lm_head.weight.data[40] = torch.nan
    return mm.wrap(model, vlm.processor)


@pytest.mark.parametrize("guide", [[], [Reversed()], ["vcd"]], ids=["plain", "own", "vcd"])
@pytest.mark.parametrize("search", SEARCHES)
def test_nan_raises_under_every_search(damaged, search, guide):
    methods, searching = SEARCHES[search]
    for options in ({}, {"no_repeat_ngram_size": 2}):
        with pytest.raises(mm.MMDecodeError, match="NaN"):
            damaged.ask(*QUESTION, methods=[*guide, *methods], max_new_tokens=3, **searching, **options)


@pytest.mark.parametrize("guide", GUIDES)
def test_nan_raises_under_every_guide(damaged, guide):
    with pytest.raises(mm.MMDecodeError, match="NaN"):
        damaged.ask(*QUESTION, methods=GUIDES[guide], max_new_tokens=3, temperature=1.0)


def test_opera_in_float16_with_products_that_overflow():
    model, processor = tiny.build("llava", attention_bias=True)
    attention = model.get_decoder().layers[-1].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data.view(-1, 16)[:, [7, 15]] = 250  # the slowest rotation, so 2 * 250 * 250 at any distance
    vlm, options = mm.wrap(model.half(), processor), {"max_new_tokens": 14, "min_new_tokens": 14}
    assert len(vlm.ask(*QUESTION, methods=mm.OPERA(beams=2, candidates=2), **options).tokens) == 14


def test_a_real_one_word_answer_goes_on_with_real_tokens(smolvlm, photos):
    options = {"methods": "vcd", "max_side": 512, "max_new_tokens": 8, "seed": 0}
    question = "Is this a photo? Answer with one word."
    answer = smolvlm.ask(photos[0], question, min_new_tokens=8, **options)
    assert answer.text.startswith(("Yes.", "No.")) and len(answer.tokens) == 8
    assert not {0, *smolvlm.adapter.default_end_tokens()} & set(answer.tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"repetition_penalty": 1.5}, {"min_new_tokens": 4}, {"no_repeat_ngram_size": 2}])
def test_inputs_may_stay_on_the_cpu(vlm, batch, options):
    model, options = copy.deepcopy(vlm.model).cuda(), {"max_new_tokens": LENGTH, **options}
    expected = model.generate(**{name: value.cuda() for name, value in batch.items()}, **options).cpu()
    assert torch.equal(mm.generate(model, **batch, **options), expected)
    assert [mm.wrap(model, vlm.processor).ask(*QUESTION, **options).tokens] == slow.new_tokens(expected, batch)
