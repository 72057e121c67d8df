"""`Verify` in the engine, against the stock forward pass. A guide dictates what the small random models write."""

import json
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import mmdecode as mm
from mmdecode import cli
from mmdecode.adapters.llava import Llava
from mmdecode.api import specs
from mmdecode.cli.claims import ClaimPrinter
from mmdecode.errors import UnsupportedError
from mmdecode.verification import tokens
from tests.support import slow, tiny
from tests.support.drafters import Oracle

PICTURE = tiny.picture(0)
CAPTION = "There is a cup and a fork. The room has a sofa.\nA dog naps."
THINGS = ["cup", "fork", "room", "sofa", "dog"]
WITHOUT = {
    "cup": "There is a fork. The room has a sofa.\nA dog naps.",
    "fork": "There is a cup. The room has a sofa.\nA dog naps.",
    "room": "There is a cup and a fork.\nA dog naps.",
    "sofa": "There is a cup and a fork.\nA dog naps.",
    "dog": "There is a cup and a fork. The room has a sofa.",
}
QUESTION = "Any {thing}?"


@dataclass(frozen=True)
class Dictate(mm.Guide):
    text: str = CAPTION

    def start(self, row):
        return [*row.engine.adapter.tokenize(self.text), min(row.request.end_tokens)]

    def guide(self, scores, evidence):
        wanted = [own[min(at, len(own) - 1)] for own, at in zip(evidence.states, evidence.positions, strict=True)]
        return scores.scatter(1, torch.tensor(wanted)[:, None], 1e4)


def stock_scores(vlm, picture=PICTURE, things=THINGS):
    ids = [vlm.processor.tokenizer.convert_tokens_to_ids(list(letters)) for letters in ("yY", "nN")]
    scores = {}
    for thing in things:
        logits = slow.logits(vlm.model, tiny.inputs(vlm.processor, [([picture], f"Any {thing}?")]), [])
        scores[thing] = float(logits[ids[0]].logsumexp(0) - logits[ids[1]].logsumexp(0))
    return scores


def denying_one(scores, **settings):
    """The thing with the lowest score, and a `Verify` that denies only that."""
    lowest, second = sorted(scores, key=scores.get)[:2]
    return lowest, mm.Verify((scores[lowest] + scores[second]) / 2, question=QUESTION, **{"refill": 0, **settings})


@pytest.fixture(scope="module")
def vlm():
    return tiny.vlm("llava")


def test_it_equals_stock_questions_in_every_family(family):
    vlm = tiny.vlm(family)
    scores = stock_scores(vlm)
    denied, verify = denying_one(scores)
    answer = vlm.ask(PICTURE, "What is it?", methods=[Dictate(), verify])
    assert {claim.thing: claim.score for claim in answer.claims} == pytest.approx(scores, abs=2e-4)
    assert answer.text == WITHOUT[denied] == vlm.processor.decode(answer.tokens, skip_special_tokens=True).strip()
    assert [claim.thing for claim in answer.claims if claim.withheld] == [denied]
    assert all(answer.text[slice(*claim.span)] == claim.thing for claim in answer.claims if claim.fate == "confirmed")


def test_it_combines(vlm):
    denied, verify = denying_one(stock_scores(vlm))
    written = vlm.ask(PICTURE, methods=Dictate(), seed=0)
    for others, options in [
        ([Oracle({0: written.tokens})], {}),
        ([mm.VCD(beta=0), mm.FastV(), mm.NGram()], {}),
        ([mm.DivPrune(keep=0.5)], {"runtime": "generic"}),
        ([], {"temperature": 1.0, "explain": True}),
    ]:
        assert vlm.ask(PICTURE, methods=[*others, Dictate(), verify], seed=0, **options).text == WITHOUT[denied]
    for other, message in [(mm.Verify(), "each rewrite"), (mm.OPERA(), "checks text")]:
        with pytest.raises(UnsupportedError, match=message):
            vlm.ask(PICTURE, methods=[verify, other])


def test_a_batch_gives_each_its_own_answer_from_one_encoding(vlm, monkeypatch):
    pictures, encodings, encode = [tiny.picture(number) for number in range(3)], [], Llava.encode
    methods = [Dictate(), denying_one(stock_scores(vlm), refill=2)[1]]
    alone = [vlm.ask(picture, methods=methods) for picture in pictures]
    monkeypatch.setattr(Llava, "encode", lambda *given: encodings.append(1) or encode(*given))
    together = vlm.ask_many([*pictures, None], "What is it?", methods=methods, batch_size=2)
    assert [answer.tokens for answer in together[:3]] == [answer.tokens for answer in alone] and len(encodings) == 3
    assert (together[3].text, together[3].claims) == (CAPTION, [])
    inputs = tiny.inputs(vlm.processor, [([picture], "What is it?") for picture in pictures])
    output = mm.generate(vlm, **inputs, methods=methods, max_new_tokens=99, return_dict_in_generate=True)
    texts = vlm.processor.batch_decode(output.sequences[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert [text.strip() for text in texts] == [answer.text for answer in alone] and all(output.claims)


def test_a_sentences_questions_share_one_pass_on_the_images_keys(vlm):
    engine, passes = mm.Engine(vlm), []
    prefill = engine.runner.prefill
    engine.runner.prefill = lambda items, taps: passes.append(items) or prefill(items, taps)
    starts = []
    fork = engine.runner.fork
    engine.runner.fork = lambda seq, length, **rest: (rest and starts.append(length)) or fork(seq, length, **rest)
    request = vlm.request(PICTURE, methods=[Dictate(), mm.Verify(mark=True, question=QUESTION)])
    (output,) = engine.run([request])
    assert [len(items) for items in passes] == [1, 2, 2, 1] and output.stats.counts["questions"] == 5
    assert len(starts) == 5 and min(starts) >= vlm.adapter.spans(request.prompt)[-1].stop


def test_a_stream_holds_text_until_it_is_checked(vlm):
    denied, verify = denying_one(stock_scores(vlm))
    stream, shown = vlm.stream(PICTURE, methods=[Dictate(), verify]), ""
    for piece in stream:
        shown += piece
        assert piece.endswith(".") and denied not in piece
        assert {thing for thing in THINGS if thing in shown} <= {claim.thing for claim in stream.claims}
    assert shown == stream.answer.text == WITHOUT[denied]


def test_marking_changes_nothing(vlm):
    denied, verify = denying_one(stock_scores(vlm), mark=True)
    for methods, length in [([], 30), ([Dictate()], 99), ([Dictate()], 44)]:
        plain, marked = (vlm.ask(PICTURE, methods=own, max_new_tokens=length) for own in (methods, [*methods, verify]))
        assert marked.tokens == plain.tokens and plain.claims is None
    answer = vlm.ask(PICTURE, methods=[Dictate(), verify])
    assert [answer.text[slice(*claim.span)] for claim in answer.claims if claim.fate == "doubtful"] == [denied]
    audited = vlm.audit(PICTURE, CAPTION, methods=verify).claims
    assert audited == [replace(claim, score=pytest.approx(claim.score, abs=2e-4)) for claim in answer.claims]
    assert vlm.audit(PICTURE, CAPTION, methods=replace(verify, mark=False)).text == WITHOUT[denied]
    assert vlm.audit(PICTURE, "").claims == []


@pytest.mark.parametrize(
    ("length", "text"),
    [(5, "There"), (20, "There is a cup."), (26, CAPTION[:26]), (27, CAPTION[:26]), (44, CAPTION[:26])],
)
def test_an_answer_that_is_cut_off_ends_on_a_whole_sentence(vlm, length, text):
    answer = vlm.ask(PICTURE, methods=[Dictate(), mm.Verify(-99)], max_new_tokens=length)
    assert (answer.text, answer.stats.finish_reason) == (text, "length")


def test_a_cut_off_answer_is_not_emptied_for_lack_of_a_sentence(vlm):
    methods = [Dictate("Here is a list:\n1. Cup and fork"), mm.Verify(-99)]
    assert vlm.ask(PICTURE, methods=methods, max_new_tokens=21).text == "Here is a list:\n1. Cu"


def test_a_finder_of_ones_own(vlm):
    def naps(sentence):
        return [(at, at + 4) for at in range(len(sentence)) if sentence.startswith("naps", at)]

    answer = vlm.ask(PICTURE, methods=[Dictate(), mm.Verify(99, finder=naps)])
    assert (answer.text, [claim.thing for claim in answer.claims]) == (WITHOUT["dog"], ["naps"])
    for bad in (["dog"], [(0, 999)], [(3, 3)], [(0.0, 2.0)]):
        with pytest.raises(mm.MMDecodeError, match="finder must give"):
            vlm.ask(PICTURE, methods=[Dictate(), mm.Verify(finder=lambda sentence, bad=bad: bad)])
    for spec in ("verify:question=Is it there?", "verify:refill=99", "verify:finder=dog", "verify:threshold=nan"):
        with pytest.raises(mm.MMDecodeError):
            vlm.ask(PICTURE, methods=spec)


@pytest.mark.parametrize("first", [True, False])
def test_another_guard_may_go_back_into_what_was_replaced(vlm, first):
    class Shorten(mm.Guard):
        def due(self, text):
            return "naps" in text

        def judge(self, row, span):
            return mm.Rewind(len("There is a cup and a fork. The room"), finish=True)

    verify = mm.Verify(-99)
    stream = vlm.stream(PICTURE, methods=[Dictate(), *([verify, Shorten()] if first else [Shorten(), verify])])
    assert "".join(stream) == stream.answer.text == "There is a cup and a fork. The room"
    assert [claim.thing for claim in stream.answer.claims] == ["cup", "fork", "room"]


def test_a_replacement_must_be_declared_and_stay_in_its_span(vlm):
    class Shout(mm.Guard):
        stop = None

        def due(self, text):
            return False

        def judge(self, row, span):
            adapter = row.engine.adapter
            return mm.Replace(adapter.tokenize(adapter.text(row.tokens[span]).upper()), self.stop)

    with pytest.raises(mm.MMDecodeError, match="replaces = True"):
        vlm.ask(PICTURE, methods=[Dictate(), Shout()])
    Shout.replaces = True
    assert vlm.ask(PICTURE, methods=[Dictate(), Shout()]).text == CAPTION.upper()
    Shout.stop = 0
    with pytest.raises(mm.MMDecodeError, match="may stop between 1 and"):
        vlm.ask(PICTURE, methods=[Dictate(), Shout()])
    with pytest.raises(mm.MMDecodeError, match="needs a guard"):
        vlm.audit(PICTURE, CAPTION, methods="vcd")


def test_edits_survive_a_tokenizer_that_folds_spaces_into_words():
    letters = ["\u2581", "\n", *"Aact."]
    backend = Tokenizer(models.BPE({text: at for at, text in enumerate([*letters, "\u2581A"])}, [("\u2581", "A")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)

    class Words:
        tokenize = staticmethod(lambda text: tuple(tokenizer.encode(text)))
        text = staticmethod(tokenizer.decode)

    for before, text in [("A cat.", " A cat."), ("A cat.", "\n\nA cat."), ("A cat.\n", "A cat."), ("", "A cat.")]:
        ids = [*Words.tokenize(before), *tokens.continuation(Words, text, before)]
        assert tokenizer.decode(ids) == before + text
        assert tokens.text_of(Words, ids, slice(len(Words.tokenize(before)), len(ids))) == text


def test_calibration_follows_its_rule(vlm, tmp_path, monkeypatch, capsys):
    pictures = [tiny.picture(number) for number in range(4)]
    lists = [["cup", "fork", "bowl"], ["dog", "sofa", "lamp"], ["boat", "pier", "gull"], ["tree", "bench", "cup"]]
    keys = [vlm.prompt(picture).images[0].key for picture in pictures]

    class PerPhoto(Dictate):
        def start(self, row):
            own = lists[keys.index(row.prompt.images[0].key)]
            return Dictate("There is a {}, a {} and a {}.".format(*own)).start(row)

    found = vlm.calibrate(pictures, method=mm.Verify(question=QUESTION), methods=PerPhoto())
    every = sorted({thing for own in lists for thing in own})
    scores = [stock_scores(vlm, picture, every) for picture in pictures]
    named = [scores[at][thing] for at, own in enumerate(lists) for thing in own]
    strangers = [scores[at][thing] for at, own in enumerate(lists) for thing in every if thing not in own]
    halfway = (torch.tensor(named).quantile(0.5) + torch.tensor(strangers).quantile(0.8)) / 2
    assert found.threshold == pytest.approx(float(halfway), abs=0.006) and found.method.question == QUESTION
    assert found.auroc == pytest.approx(sum(a > b for a in named for b in strangers) / 12 / 32, abs=0.01)
    with pytest.raises(mm.MMDecodeError, match="4 to 200 photos"):
        vlm.calibrate(pictures[:2])
    with pytest.raises(mm.MMDecodeError, match="too few different things"):
        vlm.calibrate(pictures, methods=Dictate())

    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    monkeypatch.setattr("mmdecode.api.load", lambda *_, **__: vlm)
    monkeypatch.setattr(vlm, "calibrate", partial(vlm.calibrate, methods=PerPhoto()))
    with pytest.raises(SystemExit):
        cli.main(["calibrate", str(tmp_path), "-m", f"verify:question={QUESTION}"])
    assert specs.resolve(capsys.readouterr().out.strip()) == [found.method]


def test_runs_and_audits_write_claims(vlm, tiny_folder, tmp_path, capsys):
    PICTURE.save(tmp_path / "7.png")
    denied, verify = denying_one(stock_scores(vlm))
    record = {"image": str(tmp_path / "7.png"), "claims": "mine"}
    (line,) = mm.run([record], tmp_path / "run.jsonl", model=vlm, methods=[Dictate(), verify])
    assert line["answer"] == WITHOUT[denied] and line["input_claims"] == "mine"
    assert [claim["thing"] for claim in line["claims"] if claim["fate"] == "withheld"] == [denied]
    (line,) = mm.run([record], tmp_path / "plain.jsonl", model=vlm, max_new_tokens=2)
    assert line["claims"] == "mine"

    captions, output = tmp_path / "captions.jsonl", tmp_path / "audit.jsonl"
    captions.write_text("".join(json.dumps({"image": "7.png", "text": text}) + "\n" for text in (CAPTION, "")))
    spec = f"verify:mark=true,threshold={verify.threshold},question={QUESTION}"
    common = ["--model", str(tiny_folder), "-m", spec, "--json"]
    for arguments in [[str(captions), "-o", str(output)]] * 2 + [[str(tmp_path / "7.png"), "--caption", CAPTION]]:
        with pytest.raises(SystemExit) as exit:
            cli.main(["audit", *arguments, *common])
        assert not exit.value.code
    first, second, single = map(json.loads, capsys.readouterr().out.splitlines())
    full, empty = map(json.loads, output.read_text().splitlines())
    assert (first["answered"], second["resumed"], empty["claims"]) == (2, 2, [])
    assert full["answer"] == full["text"] == single["text"] == CAPTION
    for claims in (full["claims"], single["claims"]):
        assert [CAPTION[own["start"] : own["end"]] for own in claims if own["fate"] == "doubtful"] == [denied]
    with pytest.raises(mm.MMDecodeError, match="--answer-field"):
        mm.run([record], tmp_path / "none.jsonl", model=vlm, methods="verify", audit=True)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_shows_doubtful_words(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    claims = [mm.Claim("cat", 2, 5, 1.0, "confirmed", ""), mm.Claim("dog", 9, 12, -1.0, "doubtful", "")]
    printer = ClaimPrinter()
    for piece in ("A cat.", " A dog\x1b."):
        printer.add(piece, claims)
    dog = "\x1b[31m\x1b[4mdog\x1b[0m" if is_terminal else "dog"
    assert capsys.readouterr().out == f"A cat. A {dog}\\x1b."


def test_the_real_model_denies_what_is_absent_and_names_what_was_missed(smolvlm, photos):
    caption = "There is a stove and a giraffe. A surfboard leans against a snowman, and it is covered in thick snow."
    answer = smolvlm.audit(photos[0], caption, methods="verify", max_side=512)
    fates = {claim.thing: claim.fate for claim in answer.claims}
    assert fates["stove"] == "confirmed" and {fates["giraffe"], fates["surfboard"], fates["snowman"]} == {"withheld"}
    assert answer.text.startswith("There is a stove. The image also shows a") and fates["refrigerator"] == "added"
    assert len(answer.tokens) <= len(smolvlm.adapter.tokenize(caption))
