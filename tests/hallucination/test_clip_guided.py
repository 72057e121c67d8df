from functools import cache
from statistics import fmean

import pytest
import torch

import mmdecode as mm
from mmdecode.core import noise
from mmdecode.utils.clip import Clip
from tests.hallucination.reference import SEED, Case
from tests.support import tiny, tiny_clip


def vowels(image, sentences):
    return [sum(letter in "aeiouAEIOU" for letter in sentence) / len(sentence) for sentence in sentences]


@cache
@torch.no_grad()
def terse(family):
    """A small model that ends a sentence every few tokens."""
    model, processor = tiny.build(family)
    head = model.get_output_embeddings().weight
    head[processor.tokenizer.convert_tokens_to_ids([".", "?", "!"])] *= 2.5
    return model, processor


def slow_search(case, method, count):
    """The best finished tokens, and its number of sentences."""

    def text(tokens):
        return case.processor.decode(tokens, skip_special_tokens=True).strip()

    @cache
    def logits(tokens):
        return case.logits(tokens)[-1]

    def over(tokens):
        return tokens[-1] == 3 or len(tokens) == count

    def sentence(tokens, number):
        while True:
            best = logits(tokens).topk(method.top_k).indices
            key = noise.derive(SEED, len(tokens), "draft", number)
            drawn = logits(tokens) / method.temperature + noise.gumbel([key], len(logits(tokens)), best.device)[0]
            tokens += (int(best[drawn[best].argmax()]),)
            if over(tokens) or text(tokens[-1:]) in (".", "?", "!"):
                return tokens

    def score(hypothesis):
        tokens, sentences = hypothesis
        fluency = fmean(float(logits(tokens[:at]).log_softmax(-1)[token]) for at, token in enumerate(tokens))
        return fmean(vowels(None, sentences) or [0]) + method.weight * fluency

    running, finished = [((), ())], []
    while running:
        drafts = {}
        for number, (tokens, sentences) in enumerate(each for each in running for _ in range(method.samples)):
            longer = sentence(tokens, number)
            drafts[longer] = (*sentences, *filter(None, [text(longer[len(tokens) :])]))
        best = sorted(drafts.items(), key=score, reverse=True)[: method.beams]
        finished += [each for each in best if over(each[0])]
        running = [each for each in best if not over(each[0])]
    tokens, sentences = max(finished, key=score)
    return list(tokens), len(sentences)


def test_equals_the_slow_version(family):
    case, method = Case(*terse(family), tiny.picture(0), "Hm?"), mm.CLIPGuided(vowels, 2, 3, temperature=1.0)
    answer = mm.wrap(*terse(family)).ask(case.image, case.text, methods=method, seed=SEED, max_new_tokens=20)
    tokens, sentences = slow_search(case, method, 20)
    assert answer.tokens == tokens
    assert sentences > 1


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "stop_strings": ["e"]}], ids=str)
def test_batched_under_a_guide(options):
    vlm, seeds = mm.wrap(*terse("llava")), [1, 2, 3, 4]
    options = {"methods": [mm.CLIPGuided(vowels, temperature=1.0), "vcd"], "max_new_tokens": 16, **options}
    alone = [vlm.ask(*pair, seed=seed, **options) for pair, seed in zip(tiny.QUESTIONS, seeds, strict=True)]
    together = vlm.ask_many(list(tiny.QUESTIONS), seed=seeds, explain=True, **options)
    assert [answer.tokens for answer in together] == [answer.tokens for answer in alone]
    assert any(token.overridden for answer in together for token in answer.explanation)
    if "stop_strings" in options:
        assert all("e" not in answer.text[:-1] for answer in alone)


def test_an_open_clip_model_by_name(tmp_path):
    name, vlm = tiny_clip.save(tmp_path), mm.wrap(*terse("llava"))
    clip = Clip.load(name)

    def tokens(method):
        return vlm.ask(tiny.picture(0), methods=method, seed=0, max_new_tokens=16).tokens

    def cosines(sign):
        return mm.CLIPGuided(lambda image, sentences: sign * clip.cosines([image], sentences)[0], temperature=1.0)

    assert tokens(f"clipguided:scorer={name},temperature=1") == tokens(cosines(1)) != tokens(cosines(-1))


def test_a_scorer_must_score_every_sentence():
    with pytest.raises(mm.MMDecodeError, match="one number per sentence"):
        tiny.vlm("llava").ask(tiny.picture(0), methods=mm.CLIPGuided(lambda *_: []), max_new_tokens=4)
