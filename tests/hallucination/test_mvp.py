import math
import re
from dataclasses import replace

import pytest
import torch

import mmdecode as mm
from mmdecode.core import noise
from mmdecode.hallucination.ballots import Ballot
from mmdecode.hallucination.mvp import VIEWS
from tests.hallucination.reference import SEED, Case, nucleus
from tests.support import tiny

LETTERS = tuple("ABCDEFGHIJKLM")
SHORT = mm.MVP(LETTERS, length=3, paths=20, path_length=4)


def drawn(p, *labels):
    return int((p.log() + noise.gumbel([noise.derive(*labels)], len(p), p.device)[0]).argmax())


def caption(case, number, instruction):
    asked, tokens = replace(case, text=instruction), []
    seed = noise.derive(noise.derive(SEED, "image", "mvp"), number)
    while len(tokens) < 3 and 3 not in tokens:
        p = (asked.logits(tokens)[-1] / 0.7).softmax(-1)
        tokens.append(
            drawn(torch.zeros_like(p).index_fill(0, torch.tensor(nucleus(p, 0.95)), 1) * p, seed, len(tokens))
        )
    return case.processor.decode(tokens, skip_special_tokens=True).strip()


def slow_votes(case, rule):
    """Each path is sampled to its end, and read afterwards. A token is one character here."""
    totals, continued = dict.fromkeys(LETTERS, 0.0), 0
    for number, (instruction, weight) in enumerate(zip(VIEWS, (0.4, 0.4, 0.2), strict=True)):
        scores = rule(replace(case, text=f"Caption of the image: {caption(case, number, instruction)}\n{case.text}"))
        chances, firsts = scores([])[-1].softmax(-1).topk(20)
        for rank, (chance, token) in enumerate(zip(chances.tolist(), firsts.tolist(), strict=True)):
            tokens, leads = [token], [1]
            while case.processor.decode(token).upper() not in LETTERS and len(tokens) < 5 and 3 not in tokens:
                p = (scores(tokens)[-1] / 0.7).softmax(-1) if chance >= 0.001 else torch.eye(4)[3]
                leads.append(float(p.sort().values[-1] - p.sort().values[-2]))
                tokens.append(drawn(p, noise.derive(SEED, "mvp", number), len(tokens), "path", rank))
            if found := re.search(r"\b[A-M]\b", case.processor.decode(tokens, skip_special_tokens=True).upper()):
                totals[found[0]] += weight * chance * leads[found.start()]
                continued += len(tokens) > 1
    return totals, continued


def test_example():
    detail = [("Yes", 0.5), ("No", 0.4), ("Yes", 0.1 * 0.6)]
    scene = [("Yes", 0.2), ("No", 0.7), ("No", 0.05 * 0.8)]
    assert mm.MVP().totals([detail, scene, [("Yes", 0.8), ("No", 0.15)]]) == pytest.approx({"Yes": 0.464, "No": 0.486})


@pytest.mark.parametrize(
    ("text", "choice"), [("There is no, yes", "No"), ("I'd say YES.", "Yes"), ("Not in my eyes, nor now", None)]
)
def test_the_first_whole_word_counts(text, choice):
    found = Ballot(("Yes", "No"), 3).named(text)
    assert (found and found[0]) == choice


@pytest.mark.parametrize("guide", [[], ["m3id:rate=0.3,beta=0"]], ids=["alone", "guided"])
def test_the_votes_equal_the_slow_version(guide):
    case, vlm = Case(*tiny.shared("llava"), tiny.picture(2, (32, 32)), "Which?"), tiny.vlm("llava")

    def blind_contrast(view):
        def scores(tokens):
            z = view.logits(tokens)
            return z + math.expm1(0.3 * len(tokens)) * (z - replace(view, image=None).logits(tokens))

        return scores

    totals, continued = slow_votes(case, blind_contrast if guide else lambda view: view.logits)
    request = vlm.request(case.image, case.text, methods=[SHORT, *guide], seed=SEED)
    (output,) = mm.Engine(vlm).run([replace(request, annotate=lambda choice: choice.guided.softmax(-1))])
    shares = {letter: float(output.notes[0][vlm.adapter.tokenize(letter)[0]]) for letter in LETTERS}
    assert continued
    assert shares == pytest.approx({letter: own / sum(totals.values()) for letter, own in totals.items()}, abs=1e-4)
    assert (output.text, output.stats.finish_reason) == (max(totals, key=totals.get), "end")
    assert output.tokens != vlm.ask(case.image, case.text, max_new_tokens=2).tokens


@pytest.mark.parametrize("others", ["", "+vcd:beta=1", "+ngram"])
def test_a_tie_is_no_whatever_else_is_listed(monkeypatch, others):
    monkeypatch.setattr(mm.MVP, "totals", lambda *_: {"Yes": 0.3, "No": 0.3})
    answer = tiny.vlm("llava").ask(tiny.picture(0), "Is it red?", methods=f"mvp:length=0,path_length=0{others}")
    assert (answer.text, answer.stats.finish_reason) == ("No", "end")


def test_without_a_vote_the_model_answers():
    vlm, question = tiny.vlm("llava"), (tiny.picture(0), "Is it red?")
    answer = vlm.ask(*question, methods="mvp:length=0,paths=1,path_length=1,temperature=0", max_new_tokens=8)
    assert answer.tokens == vlm.ask(*question, max_new_tokens=8).tokens
    assert answer.stats.counts["mvp_no_vote"] == 1


def test_each_turn_of_a_chat_must_ask_yes_or_no():
    chat = tiny.vlm("llava").chat(methods="mvp:length=0,path_length=0", max_new_tokens=1)
    chat.ask(tiny.picture(0), "Is it red?")
    chat.ask(None, "Is it round?")
    with pytest.raises(mm.MMDecodeError, match="does not read as one"):
        chat.ask(None, "What colour is it?")


def test_questions_about_one_image_share_the_captions():
    vlm, method = tiny.vlm("llava"), mm.MVP(LETTERS, length=3, path_length=0)
    questions = [(tiny.picture(0), "Which?"), (tiny.picture(0), "What?")]
    answers = vlm.ask_many(questions, methods=method, seed=[0, 0], batch_size=1, max_new_tokens=1)
    assert [answer.stats.counts["side_passes"] for answer in answers] == [3 * 3 + 3, 3]


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ("mvp", {}, "does not read as one"),
        ("mvp", {"num_beams": 2}, "beam search cannot act"),
        ("mvp+cntp", {"temperature": 1}, "CNTP cannot act"),
        ("mvp+mvp", {}, "each overrule"),
        ("mvp:choices=a/A", {}, "two or more different"),
    ],
)
def test_refusals(methods, options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        tiny.vlm("llava").ask(tiny.picture(0), "What is this?", methods=methods, **options)
