"""Log-probabilities and the probabilities of choices, against the stock forward pass."""

import math
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

import mmdecode as mm
from tests.support import literate, slow, tiny

PICTURE = tiny.picture(0)


def ask(**options):
    return literate.vlm().ask(PICTURE, "What is this?", **{"seed": 0, "max_new_tokens": 12, **options})


def stock_logprobs(tokens):
    """[tokens, vocabulary]: the distribution before each token."""
    model, processor = literate.shared()
    return slow.forward(model, tiny.inputs(processor), tokens).logits[0, -len(tokens) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5, "top_k": 1},
        {"methods": "vcd:beta=1+ngram:nodes=4", "repetition_penalty": 1.5},
        {"num_beams": 3},
        {"methods": mm.OPERA(beams=2, candidates=2)},
        {"methods": "cntp", "temperature": 1.0},
        {"methods": "vcd", "explain": True},
        {"regex": r"name\d{3}"},
        {"choices": ["a cat", "a dog"]},
    ],
    ids=str,
)
def test_logprobs_are_the_models_own(options):
    answer = ask(top_logprobs=3, **options)
    expected = stock_logprobs(answer.tokens)
    own = expected[range(len(answer.tokens)), answer.tokens].tolist()
    assert [token.logprob for token in answer.logprobs] == pytest.approx(own, abs=1e-4)
    assert answer.confidence.mean_logprob == pytest.approx(sum(own) / len(own), abs=1e-4)
    assert answer.confidence.min_logprob == pytest.approx(min(own), abs=1e-4)
    assert [[rival.token for rival in token.top] for token in answer.logprobs] == expected.topk(3).indices.tolist()
    assert "".join(token.text for token in answer.logprobs).strip().lower() == answer.text.lower()
    plain = ask(**options)
    assert plain.logprobs is None and plain.confidence.min_logprob == pytest.approx(min(own), abs=1e-4)


def test_the_unforced_confidence_leaves_out_what_the_constraint_dictated():
    answer = ask(regex=r"xyz\dq\dxyz", top_logprobs=0)
    digits = [token.logprob for token in answer.logprobs if token.text.isdigit()]
    assert len(digits) == 2
    assert answer.unforced_confidence == mm.Confidence(pytest.approx(sum(digits) / 2), min(digits))
    assert ask().unforced_confidence is None is ask(regex="xyz").unforced_confidence


def test_a_requests_own_notes_are_kept_beside_the_logprobs():
    vlm = literate.vlm()
    params = mm.SamplingParams(max_new_tokens=4, logprobs=0)
    (output,) = mm.Engine(vlm).run([mm.Request(vlm.prompt(PICTURE), params, annotate=lambda choice: choice.position)])
    assert output.notes == [0, 1, 2, 3] and len(output.logprobs) == 4
    (output,) = mm.Engine(vlm).run([mm.Request(vlm.prompt(PICTURE), mm.SamplingParams(max_new_tokens=4))])
    assert output.confidence is None


def begins_with(text):
    """The chance that the stock model's answer begins with some spelling of this."""
    total = 0.0
    for spelling in {space + form for space in ("", " ") for form in (text, text[0].upper() + text[1:])}:
        tokens = literate.shared()[1].tokenizer.encode(spelling, add_special_tokens=False)
        total += stock_logprobs(tokens)[range(len(tokens)), tokens].double().sum().exp().item()
    return total


@pytest.mark.parametrize("runtime", ["auto", "generic"])
@pytest.mark.parametrize("nodes", [128, 3])
def test_each_choice_gets_the_chance_that_the_answer_begins_with_it(runtime, nodes, monkeypatch):
    monkeypatch.setattr("mmdecode.search.choices._NODES", nodes)
    chances = {choice: begins_with(choice) for choice in ("cat", "cats", "dog days", "dog gone", "Köter", "1")}
    chances["cat"] -= chances["cats"]
    answer = ask(choices=list(chances), runtime=runtime)
    expected = {choice: chance / sum(chances.values()) for choice, chance in chances.items()}
    assert answer.probabilities == pytest.approx(expected, rel=1e-3, abs=0)
    assert answer.text == max(expected, key=expected.get) and not answer.truncated
    assert nodes == 3 or answer.stats.passes == 2


@dataclass(frozen=True)
class Contrary(mm.Guide):
    def guide(self, scores, evidence):
        return mm.plausible(-scores, evidence.logits, 1e-9)


def test_guides_and_biases_decide_the_choice_but_leave_the_probabilities_alone():
    plain = ask(choices=["1", "2"])
    other = "2" if plain.text == "1" else "1"
    token = literate.shared()[1].tokenizer.convert_tokens_to_ids(other)
    for options in ({"logit_bias": {token: 50}}, {"methods": Contrary()}):
        steered = ask(choices=["1", "2"], **options)
        assert steered.text == other and steered.probabilities == pytest.approx(plain.probabilities)
    assert ask(choices=["1", "2"], methods="vcd:beta=1").probabilities == pytest.approx(plain.probabilities)


def test_choices_are_the_same_in_a_batch_and_with_a_drafter():
    pictures, choices = [tiny.picture(number) for number in range(3)], ["a cat", "a dog", "no"]
    together = literate.vlm().ask_many(pictures, "?", choices=choices, methods="vcd+ngram", seed=[0, 1, 2])
    for seed, (picture, answer) in enumerate(zip(pictures, together, strict=True)):
        alone = literate.vlm().ask(picture, "?", choices=choices, methods="vcd", seed=seed)
        assert alone.text == answer.text and alone.probabilities == pytest.approx(answer.probabilities, rel=1e-3)


def test_sampled_choices_follow_their_probabilities():
    answers = literate.vlm().ask_many(None, ["?"] * 200, choices=list("1234"), temperature=1.0, seed=0, batch_size=50)
    counts = Counter(answer.text for answer in answers)
    assert len(counts) > 1
    for choice, chance in answers[0].probabilities.items():
        assert abs(counts[choice] - 200 * chance) <= 4 * math.sqrt(200 * chance * (1 - chance)) + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": "cat"}, "a list"),
        ({"choices": ["cat"]}, "2 to"),
        ({"choices": ["cat", " cat"]}, "twice"),
        ({"choices": ["cat", ""]}, "some text"),
        ({"choices": ["cat", "</s>"]}, "plain text"),
        ({"choices": ["cat", "x" * 40]}, "max_new_tokens"),
        ({"choices": ["cat", "x" * 30_000]}, "256 tokens"),
        ({"choices": [f"{'猫' * 60}{number}" for number in range(200)]}, "too many tokens"),
        ({"choices": ["cat", "dog"], "methods": "opera"}, "replace the search"),
        ({"top_logprobs": -1}, "from 0 to 100"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        ask(**options)


def test_real_weights_choose_what_they_would_have_said(smolvlm, photos):
    chat_options = {"max_side": 512, "max_new_tokens": 4}
    question = "Is there a giraffe in the image? Answer yes or no."
    free = smolvlm.ask(photos[0], question, **chat_options)
    chosen = smolvlm.ask(photos[0], question, choices=["yes", "no"], **chat_options)
    assert free.text.lower().startswith(chosen.text) and chosen.probabilities[chosen.text] > 0.5
    assert chosen.stats.passes == 1 and torch.tensor([*chosen.probabilities.values()]).sum() == pytest.approx(1)
