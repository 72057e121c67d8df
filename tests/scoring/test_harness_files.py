"""Answers as VLMEvalKit, lmms-eval, LLaVA and reasoning models write them."""

import json

import openpyxl
import pytest

import mmdecode as mm
from tests.support.batch import write


def test_a_shared_row_counts_in_each_of_its_variants(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["index", "question", "answer", "category", "prediction"])
    book.active.append([0, "Is there a cat?", "Yes", "random,popular,adversarial", "Yes"])
    book.active.append([1, "Is there a dog?", "No", "random, popular", "Yes"])
    book.active.append([2, "Is there a cow?", "No", "popular", "No"])
    book.save(tmp_path / "results.xlsx")
    groups = mm.score("pope", tmp_path / "results.xlsx")["groups"]
    found = {name: (own["n"], own["accuracy"]) for name, own in groups.items()}
    assert found == {"adversarial": (1, 1), "random": (2, 0.5), "popular": (3, pytest.approx(2 / 3))}


@pytest.mark.parametrize("parser", ["default", "pope", "vlmevalkit", "mme"])
def test_what_follows_the_reasoning_is_the_answer(parser):
    answers = [
        {"label": "no", "answer": "Yes, it seems so.\n</think>\n\nNo."},
        {"label": "yes", "answer": "<think>No, wait.</think> Yes."},
    ]
    assert mm.score("pope", answers, parser=parser)["accuracy"] == 1


def test_reasoning_names_no_objects_and_is_no_answer_when_cut_off(tmp_path):
    (tmp_path / "synonyms.txt").write_text("cat, kitten\ndog, puppy\n")
    captions = [{"image": "1.jpg", "objects": ["cat"], "answer": "A dog? No.</think>A cat."}]
    assert mm.score("chair", captions, synonyms=tmp_path / "synonyms.txt")["chair_i"] == 0
    assert mm.score("pope", [{"label": "yes", "answer": "<think>Yes, maybe"}])["unparsed"] == 1


@pytest.mark.parametrize("ending", ["", "."])
def test_a_question_without_its_question_mark_is_still_joined(tmp_path, ending):
    questions = {"Is it red?": "Yes", f"Is it blue{ending}": "No"}
    lines = (f"1.jpg\t{question} Please answer yes or no.\t{label}\n" for question, label in questions.items())
    (tmp_path / "color.txt").write_text("".join(lines))
    answers = [
        {"question_id": "color/1.jpg", "prompt": f"{question}\nAnswer the question using a single word.", "text": label}
        for question, label in reversed(questions.items())
    ]
    assert mm.score("mme", answers, tmp_path / "color.txt")["score"] == 200


def test_sample_logs_of_lmms_eval(tmp_path):
    said = [("yes", "Yes"), ("no", "Yes"), ("no", "No"), ("yes", "Yes")]
    new = [
        {
            "doc_id": n,
            "target": label,
            "filtered_resps": answer,
            "input": f"Is it {n}?\nAnswer with a word.",
            "mme_perception_score": {"question_id": f"count/{n // 2}.png", "category": "count", "score": 0},
        }
        for n, (label, answer) in enumerate(said)
    ]
    old = [
        {
            "doc_id": n,
            "target": "answer",
            "doc": {"question_id": str(n), "question": f"Is it {n}?", "answer": label, "category": "random"},
            "arguments": [[f"Is it {n}?", {}]],
            "resps": [[answer]],
            "filtered_resps": [answer],
        }
        for n, (label, answer) in enumerate(said)
    ]
    (tmp_path / "pope.json").write_text(json.dumps({"args": {"model": "x"}, "model_configs": {"a": {}}, "logs": old}))
    assert mm.score("mme", write(tmp_path / "samples_mme.jsonl", new))["score"] == 75 + 50
    for path in (tmp_path / "pope.json", write(tmp_path / "samples_pope.jsonl", old)):
        assert mm.score("pope", path)["groups"]["random"]["accuracy"] == 0.75


def test_reported_cases(shared):
    cases = shared / "cases"
    groups = mm.score("pope", cases / "pope-shared-rows/results.csv")["groups"]
    assert [(own["n"], own["accuracy"]) for own in groups.values()] == [(2, 0.5), (2, 1), (2, 1)]
    assert mm.score("pope", cases / "reasoning/answers.jsonl")["accuracy"] == 1
    assert mm.score("mme", cases / "mme-wording/answers.jsonl", cases / "mme-wording/position.txt")["score"] == 200
