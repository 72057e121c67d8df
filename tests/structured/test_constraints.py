"""Schemas and regular expressions, against validators and a brute-force decoder."""

import copy
import json
import re
from dataclasses import dataclass
from typing import Literal

import jsonschema
import pydantic
import pytest
import regex
import torch

import mmdecode as mm
from mmdecode.api import registry
from mmdecode.checking.answering import every_method
from mmdecode.errors import UnsupportedError
from mmdecode.search.schemas import close_objects
from tests.support import literate, slow, tiny
from tests.support.drafters import Oracle

PICTURES = [tiny.picture(number) for number in range(3)]


class Size(pydantic.BaseModel):
    width: int = pydantic.Field(ge=0, le=99)


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    kind: Literal["cat", "dog", "Köter"]
    tame: bool
    size: Size


def ask(image=PICTURES[0], **options):
    return literate.vlm().ask(image, "What is this?", **{"seed": 0, **options})


def ask_many(**options):
    return literate.vlm().ask_many(PICTURES, "What is this?", seed=[0, 1, 2], **options)


def test_a_pydantic_model_comes_back_as_one_and_a_schema_as_plain_values():
    answer = ask(schema=Pet)
    assert isinstance(answer.parsed, Pet) and not answer.truncated
    for schema in (Pet.model_json_schema(), json.dumps(Pet.model_json_schema())):
        assert ask(schema=schema).parsed == answer.parsed.model_dump() == json.loads(answer.text)
    assert ask(max_new_tokens=4).parsed is None


@dataclass(frozen=True)
class Tilt(mm.Guide):
    """Prefers high tokens, among those that are a tenth as likely as the best."""

    def guide(self, scores, evidence):
        return mm.plausible(scores + torch.arange(scores.shape[1]) / 10, evidence.logits, 0.1)


@pytest.mark.parametrize("guided", [False, True])
def test_tokens_are_those_of_a_decoder_that_tries_every_token_against_the_pattern(guided):
    (model, processor), pattern = literate.shared(), "[a-m]{5,9}[0-9]{1,2}"
    inputs, words = tiny.inputs(processor), processor.tokenizer

    def scores(tokens):
        logits, text = slow.logits(model, inputs, tokens).flatten(), words.decode(tokens)
        allowed = torch.zeros(len(logits), dtype=torch.bool)
        for token in range(5, len(words)):
            allowed[token] = bool(regex.fullmatch(f" ?{pattern}", text + words.decode([token]), partial=True))
        allowed[3] = bool(re.fullmatch(f" ?{pattern}", text))
        logits = logits.masked_fill(~allowed, -torch.inf)
        tilted = (logits + torch.arange(len(logits)) / 10).masked_fill(logits < logits.max() - 2.302585, -torch.inf)
        return tilted if guided else logits

    answer = ask(regex=pattern, methods=[Tilt()] * guided)
    assert answer.tokens == slow.greedy(scores, 20, end=3)
    assert answer.tokens != ask(regex=pattern, methods=[Tilt()] * (not guided)).tokens


SHORT = {"opera": mm.OPERA(beams=2, candidates=2), "savcd": mm.SAVCD(distortion="noise")}
SHORT |= {"code": mm.CODE(length=4), "vdgd": mm.VDGD(length=4), "verify": mm.Verify(mark=True)}


@pytest.mark.parametrize("name", sorted(every_method().keys() - {"mvp", "tiledrop"}))  # LLaVA has no tiles
def test_every_method_keeps_to_the_schema_alone_and_in_a_batch(name):
    options = {"schema": Pet, "methods": {**every_method(), **SHORT}[name], "temperature": float(name == "cntp")}
    together = literate.vlm().ask_many(PICTURES[:2], "What is this?", seed=[0, 1], **options)
    assert all(isinstance(answer.parsed, Pet) for answer in together)
    assert together[0].tokens == ask(**options).tokens


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "top_k": 5},
        {"num_beams": 3},
        {"num_beams": 2, "temperature": 1.0, "repetition_penalty": 1.3, "methods": "vcd"},
        {"frequency_penalty": 2.0, "logit_bias": {3: 100, 4: 100}, "methods": "vcd"},
        {"runtime": "generic", "methods": "ngram:nodes=5"},
    ],
    ids=str,
)
def test_every_search_keeps_to_the_schema(options):
    for answer in ask_many(schema=Pet, **options):
        jsonschema.validate(json.loads(answer.text), Pet.model_json_schema())


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "methods": ["vcd"]}], ids=["greedy", "guided"])
def test_drafts_change_nothing_even_where_they_break_the_schema(options):
    plain = [answer.tokens for answer in ask_many(schema=Pet, **options)]
    free = [answer.tokens for answer in ask_many(max_new_tokens=60, **options)]
    for drafter in ("ngram:nodes=8", "jacobi:window=4", *(Oracle(dict(enumerate(own))) for own in (plain, free))):
        drafted = ask_many(schema=Pet, **{**options, "methods": [*options.get("methods", ()), drafter]})
        assert [answer.tokens for answer in drafted] == plain


def test_forced_tokens_take_no_pass_of_their_own(monkeypatch):
    drafted = ask(schema=Pet)
    monkeypatch.setattr("mmdecode.search.grammar._Matcher.forced", lambda self, tokens: [])
    stepped = ask(schema=Pet)
    assert drafted.tokens == stepped.tokens
    assert stepped.stats.passes == len(stepped.tokens) > 2 * drafted.stats.passes


def test_when_bans_empty_a_guides_cut_off_the_next_best_token_is_an_allowed_one():
    for search in ({}, {"num_beams": 2}, {"methods": "vcd:beta=1+cntp", "temperature": 1.0}):
        options = {"methods": "vcd:beta=1", **search}
        answer = literate.vlm().ask(PICTURES[0], "?", regex="[B-K]{10}", no_repeat_ngram_size=1, seed=0, **options)
        assert sorted(answer.text) == list("BCDEFGHIJK")


@dataclass(frozen=True)
class NoThrees(mm.Guard):
    def due(self, text):
        return len(text) >= 3

    def judge(self, row, span):
        texts = [row.engine.adapter.detokenize([token]) for token in row.tokens[span]]
        return mm.Rewind(span.start + texts.index("3")) if "3" in texts else mm.Accept()


def test_a_guard_may_go_back_under_a_constraint():
    options = {"regex": "[3-5]{12}", "temperature": 2.0}
    assert "3" in ask(**options).text
    assert re.fullmatch("[45]{12}", ask(methods=NoThrees(), **options).text)


@pytest.mark.parametrize("pattern", ["[ a]{6}", " {2}x\n", "[é猫]{3}/\\d", re.compile("ab[c-e]{4}", re.IGNORECASE)])
def test_the_text_matches_the_pattern_whole_and_streamed(pattern):
    for seed in range(4):
        stream = literate.vlm().stream(PICTURES[0], regex=pattern, temperature=3.0, seed=seed)
        text = "".join(stream)
        assert re.fullmatch(pattern, text) and text == stream.answer.text


def test_an_answer_that_ran_out_of_tokens_says_so():
    answer = ask(schema=Pet, max_new_tokens=7)
    assert (answer.truncated, answer.parsed, answer.stats.finish_reason, len(answer.tokens)) == (
        True,
        None,
        "length",
        7,
    )
    assert ask(schema=Pet).tokens[:7] == answer.tokens


def test_a_models_own_validator_fails_only_its_own_answer():
    class Never(pydantic.BaseModel):
        flag: bool

        @pydantic.field_validator("flag")
        def refuse(cls, value):
            raise ValueError("not this")

    answers = ask_many(schema=Never)
    with pytest.raises(pydantic.ValidationError, match="not this"):
        _ = answers[0].parsed


def test_constrained_and_free_requests_share_an_engine():
    vlm, forms = literate.vlm(), [{"schema": Pet}, {}, {"regex": r"\d{4}"}, {"choices": ["cat", "dog days"]}]
    options = {"methods": [mm.VCD()], "max_new_tokens": 90, "seed": 0}
    requests = [vlm.request(PICTURES[0], "What is this?", tag=at, **options, **form) for at, form in enumerate(forms)]
    texts = {output.tag: output.text for output in mm.Engine(vlm).run(requests)}
    assert texts == {at: ask(**options, **form).text for at, form in enumerate(forms)}


def test_objects_are_closed_only_where_that_shuts_out_no_named_field():
    own = {"type": "object", "properties": {"a": {"type": "object", "properties": {"b": {}}}}}
    close_objects(closed := copy.deepcopy(own))
    assert closed["additionalProperties"] is closed["properties"]["a"]["additionalProperties"] is False
    joined = {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}
    branched = {"properties": {"a": {}}, "anyOf": [{"properties": {"b": {}}}]}
    for schema in (joined, branched, {"properties": {"a": {}}, "required": ["z"]}, {"type": "object"}):
        close_objects(closed := copy.deepcopy(schema))
        assert closed == schema


@pytest.mark.parametrize("bounds", [(0, 0.5), (-0.001, 0), (1, 1.5), (-1.5, -1), (0, 1), (0.05, 0.5)], ids=str)
def test_an_exclusive_bound_is_never_the_answer(bounds):
    schema = {"type": "number", "exclusiveMinimum": bounds[0], "exclusiveMaximum": bounds[1]}
    vlm = literate.vlm()
    matcher = vlm.request(schema=schema).params.constraint.matcher()

    def is_an_answer(number):
        tokens = vlm.adapter.tokenize(str(number))
        return matcher.accepts([], tokens) and matcher.is_whole(tokens)

    assert is_an_answer(sum(bounds) / 2) and not any(map(is_an_answer, (*bounds, "-0")))


def flags(*names):
    return {"type": "object", "properties": {name: {"type": "boolean"} for name in names}, "required": list(names)}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"schema": {"oneOf": [flags("a"), flags("a", "b")]}}, "oneOf"),
        ({"schema": {"const": 10**22}}, "constants"),
        ({"schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"regex": re.compile("a # one\n b", re.VERBOSE)}, "line breaks"),
        ({"schema": {"name": "string"}}, "no `type`"),
        ({"schema": "{"}, "not JSON"),
        ({"schema": int}, "pydantic model"),
        ({"schema": nested(150)}, "nested"),
        ({"schema": {"const": "x" * 300_000}}, "characters"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text"),
        ({"regex": ""}, "regular expression"),
        ({"regex": "a", "schema": Pet}, "only one"),
        ({"schema": Pet, "stop": ","}, "stop could cut"),
        ({"schema": Pet, "methods": "verify"}, "mark=true"),
        ({"regex": "a", "methods": "mvp"}, "MVP puts words"),
    ],
)
def test_what_cannot_work_is_refused_before_any_image_is_read(options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        ask("missing.png", **options)


def test_a_pattern_that_spells_a_special_token_says_so():
    with pytest.raises(mm.MMDecodeError, match="special token"):
        ask(regex="a<image>")


def test_every_method_that_writes_words_of_its_own_is_known():
    writers = {name for name, kind in registry.builtin().items() if getattr(kind, "overrules", False)}
    assert writers == {"mvp", "probe"}
    with pytest.raises(UnsupportedError):
        ask(choices=["yes", "no"], methods="mvp")


def test_real_weights_write_valid_json_with_and_without_a_guide(smolvlm, photos):
    prompt = "Describe the animal as JSON."
    for methods in (None, "vcd+ngram"):
        answer = smolvlm.ask(photos[0], prompt, schema=Pet, methods=methods, max_side=512, seed=0)
        assert isinstance(answer.parsed, Pet) and answer.stats.passes < len(answer.tokens) / 2
        assert answer.confidence.min_logprob < answer.unforced_confidence.min_logprob
