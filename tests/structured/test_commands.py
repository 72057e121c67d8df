"""Structured answers and confidence in `run`, `ask` and `chat`."""

import io
import json

import pytest

import mmdecode as mm
from mmdecode.cli import main
from mmdecode.utils.terminal import printable
from tests.support import literate, tiny

SCHEMA = {"type": "object", "properties": {"b": {"type": "boolean"}, "a": {"enum": [1, 2]}}, "required": ["a", "b"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return literate.save(tmp_path_factory.mktemp("literate"))


@pytest.fixture
def cli(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        tiny.picture(number).save(f"{number}.png")
    records = [{"image": f"{number}.png", "question": "What?", "confidence": "theirs"} for number in range(2)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))

    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments), "--model", folder])
        return stopped.value.code, *capsys.readouterr()

    return run


def lines(path="out.jsonl"):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ask_takes_a_schema_from_a_file(cli, tmp_path, encoding):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), encoding)
    code, out, _ = cli("ask", "0.png", "--schema", "schema.json")
    assert (code, json.loads(out)) == (0, literate.vlm().ask("0.png", schema=SCHEMA).parsed)


def test_ask_fails_when_the_json_is_cut_off(cli):
    code, out, error = cli("ask", "0.png", "--schema", json.dumps(SCHEMA), "--max-new-tokens", 3, "--json")
    assert code == 1 and "ran out of tokens" in error
    assert json.loads(out).items() >= {"truncated": True, "parsed": None}.items()


def test_ask_gives_probabilities_and_takes_openais_options(cli):
    expected = literate.vlm().ask("0.png", choices=["cat", "dog"])
    code, out, error = cli("ask", "0.png", "--choices", "cat, dog")
    assert (code, out) == (0, expected.text + "\n") and f"cat {expected.probabilities['cat']:.1%}" in error

    options = {"logit_bias": {90: 5}, "frequency_penalty": 1, "presence_penalty": 1, "stop": "q", "top_logprobs": 2}
    expected = literate.vlm().ask("0.png", max_new_tokens=9, **options)
    flags = ("--logit-bias", "90=5", "--frequency-penalty", 1, "--presence-penalty", 1, "--stop", "q")
    result = json.loads(cli("ask", "0.png", "--max-new-tokens", 9, "--top-logprobs", 2, "--json", *flags)[1])
    assert result["tokens"] == expected.tokens and [len(token["top"]) for token in result["logprobs"]] == [2] * 9
    assert result["confidence"]["min_logprob"] == pytest.approx(expected.confidence.min_logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--schema", "none.json"), "Cannot read"), (("--schema", "0.png"), "not JSON"), (("--logit-bias", "a"), "198=")],
)
def test_bad_flags(cli, flags, message):
    code, _, error = cli("ask", "0.png", *flags)
    assert code == 2 and message in error


def test_every_run_line_has_a_confidence_and_keeps_the_inputs_own(cli):
    assert cli("run", "in.jsonl", "-o", "out.jsonl", "--max-new-tokens", 5)[0] == 0
    for line in lines():
        expected = literate.vlm().ask(line["image"], "What?", max_new_tokens=5).confidence
        assert line["confidence"] == pytest.approx(vars(expected), abs=1e-4)
        assert line["input_confidence"] == "theirs" and line["truncated"]


def test_a_run_with_a_schema_resumes_only_with_that_schema(cli):
    assert cli("run", "in.jsonl", "-o", "out.jsonl", "--schema", json.dumps(SCHEMA), "--limit", 1)[0] == 0
    reordered = {**SCHEMA, "properties": dict(reversed(SCHEMA["properties"].items()))}
    code, _, error = cli("run", "in.jsonl", "-o", "out.jsonl", "--schema", json.dumps(reordered))
    assert code == 2 and "other settings" in error
    assert "1 earlier" in cli("run", "in.jsonl", "-o", "out.jsonl", "--schema", json.dumps(SCHEMA, indent=1))[1]
    assert [list(line["parsed"]) for line in lines()] == [["b", "a"]] * 2

    error = cli("run", "in.jsonl", "-o", "cut.jsonl", "--schema", json.dumps(SCHEMA), "--max-new-tokens", 2)[2]
    assert "2 answers ran out of tokens" in error and [line["parsed"] for line in lines("cut.jsonl")] == [None] * 2


def test_a_run_with_choices(cli):
    for _ in range(2):  # the second resumes
        mm.run("in.jsonl", "out.jsonl", model=literate.vlm(), choices=("cat", "dog"), logit_bias={9: 1}, progress=False)
    for line in lines():
        expected = literate.vlm().ask(line["image"], "What?", choices=["cat", "dog"])
        assert (line["answer"], line["probabilities"]) == (expected.text, pytest.approx(expected.probabilities))


def test_chat_is_the_librarys_conversation(cli):
    typed = "What?\n\n/image '1.png'\nAnd this?\n/clear\nWhat?\n/quit\nNever asked\n"
    code, out, _ = cli("chat", "0.png", "--max-new-tokens", 6, typed=typed)
    chat = literate.vlm().chat(max_new_tokens=6)
    first, second = chat.ask("0.png", "What?").text, chat.ask("1.png", "And this?").text
    assert (code, out) == (0, printable(f"{first}\n{second}\n{first}\n"))


def test_a_bad_line_does_not_end_a_chat(cli):
    code, out, error = cli("chat", "0.png", "--max-new-tokens", 6, typed="/image none.png\n/imgae\nWhat?\n")
    assert code == 2 and "does not exist" in error and "Did you mean '/image'" in error
    assert out == printable(literate.vlm().ask("0.png", "What?", max_new_tokens=6).text) + "\n"
