"""Explanations, and a guide of the user's own, in Python and from the command line."""

import json
import tomllib

import pytest
import torch
from PIL import ImageOps

import mmdecode as mm
from mmdecode.api.explain import read_notes
from mmdecode.cli import main
from mmdecode.core import noise
from tests.conftest import REPOSITORY
from tests.hallucination import reference
from tests.hallucination.reference import SEED, Case
from tests.support import tiny

CASE = Case(*tiny.shared("llava"), tiny.picture(0), "What is this?")


def ask(**options):
    return tiny.vlm("llava").ask(CASE.image, CASE.text, seed=SEED, max_new_tokens=24, **options)


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("methods", ["vcd", "vcd+ngram:nodes=4"])
def test_an_explanation_equals_the_slow_version(methods, temperature):
    answer = ask(methods=methods, temperature=temperature, explain=True)
    tokens, notes = answer.tokens, answer.explanation
    logits, guided = CASE.logits(tokens[:-1]), reference.vcd(CASE)(tokens[:-1]) / (temperature or 1)
    gumbel = noise.gumbel([noise.derive(SEED, at) for at in range(len(tokens))], logits.shape[1], logits.device)
    unguided = (logits / temperature + gumbel if temperature else logits).argmax(-1).tolist()
    chosen = (range(len(tokens)), tokens)

    assert [note.token for note in notes] == tokens == ask(methods=methods, temperature=temperature).tokens
    assert [note.probability for note in notes] == pytest.approx(guided.softmax(-1)[chosen].tolist(), abs=1e-3)
    assert [note.unguided_probability for note in notes] == pytest.approx(logits.softmax(-1)[chosen].tolist(), abs=1e-3)
    assert [note.unguided_token for note in notes] == unguided
    assert [note.unguided_text for note in notes] == [
        CASE.processor.decode(t, skip_special_tokens=True) for t in unguided
    ]
    assert [note.overridden for note in notes] == [a != b for a, b in zip(tokens, unguided, strict=True)]
    assert 0 < answer.stats.counts["overridden"] == sum(note.overridden for note in notes) < len(tokens)
    assert "".join(note.text for note in notes).strip() == answer.text


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"repetition_penalty": 5}, {"num_beams": 3}], ids=str)
def test_without_a_guide_nothing_is_overridden(options):
    notes = ask(explain=True, **options).explanation
    assert not any(note.overridden for note in notes)
    assert all(note.token == note.unguided_token for note in notes) == ("temperature" in options)
    assert ask(**options).explanation is None


def test_a_method_that_declines_to_search_is_explained_as_sampled():
    class Declines(mm.Method):
        def search(self, engine):
            return None

    notes = ask(methods=Declines(), temperature=1.0, explain=True).explanation
    assert [note.unguided_token for note in notes] == [note.token for note in notes]


def test_a_beam_carries_its_own_notes():
    answer = ask(methods="opera:beams=3,alpha=5", explain=True)
    expected = CASE.logits(answer.tokens[:-1]).softmax(-1)[range(len(answer.tokens)), answer.tokens]
    assert [note.unguided_probability for note in answer.explanation] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_split_character_belongs_to_its_last_token():
    tokens = list("a€b".encode())
    notes = [(torch.ones(2), torch.tensor([token, token])) for token in tokens]
    explained = read_notes(tokens, notes, lambda own: bytes(own).decode(errors="replace"))
    assert [note.text for note in explained] == ["a", "", "", "€", "b"]


@pytest.fixture
def command(tiny_folder, tmp_path, capsys):
    CASE.image.save(tmp_path / "cat.png")

    def run(*arguments):
        fixed = ["--model", tiny_folder, "-p", CASE.text, "--seed", str(SEED), "--max-new-tokens", "24"]
        with pytest.raises(SystemExit) as stopped:
            main(["ask", str(tmp_path / "cat.png"), *fixed, *arguments])
        assert stopped.value.code == 0
        return capsys.readouterr().out

    return run


def test_explain_in_the_terminal(command):
    notes = json.loads(command("-m", "vcd", "--explain", "--json"))["explanation"]
    assert [note["token"] for note in notes] == ask(methods="vcd").tokens
    *lines, total = command("-m", "vcd", "--explain").splitlines()
    assert total == f"{sum(note['overridden'] for note in notes)} of {len(notes)} tokens overridden"
    for note, line in zip(notes, lines[-len(notes) :], strict=True):
        assert f"{note['probability']:.3f}" in line
        assert ("overridden" in line) == note["overridden"]


def test_the_example_guide_works_through_its_entry_point(command, tmp_path, monkeypatch):
    # What installing the example leaves on the path: its module, and a note of its entry points.
    folder, info = REPOSITORY / "examples/own_guide", tmp_path / "mmdecode_greyscale-0.1.0.dist-info"
    ((group, points),) = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"].items()
    info.mkdir()
    (info / "METADATA").write_text("Name: mmdecode-greyscale\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(tmp_path)

    tokens = json.loads(command("-m", "greyscale:alpha=2", "--json"))["tokens"]
    grey = Case(CASE.model, CASE.processor, ImageOps.grayscale(CASE.image).convert("RGB"), CASE.text)
    expected = reference.contrasted(CASE.logits(tokens[:-1]), grey.logits(tokens[:-1]), alpha=2)
    assert tokens == expected.argmax(-1).tolist() != ask().tokens
    with pytest.raises(mm.MMDecodeError, match="Did you mean 'alpha'"):
        ask(methods="greyscale:alfa=2")
