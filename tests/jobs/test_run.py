import io
import json
import math
from functools import partial, partialmethod

import pytest
import torch

import mmdecode as mm
from mmdecode.adapters.llava import Llava
from mmdecode.cli import main
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.jobs.prompts import Prompts
from mmdecode.jobs.running import run_sets
from mmdecode.runner.layers import LayerRunner
from mmdecode.utils.images import open_image
from tests.support import tiny
from tests.support.batch import essence, read, write
from tests.support.calls import call

SAMPLED = {"methods": "vcd", "temperature": 1.0, "max_new_tokens": 6, "progress": False}


def run(inputs, output, **settings):
    return mm.run(inputs, output, **{"model": tiny.vlm("llava"), "max_new_tokens": 6, "progress": False, **settings})


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or original(*given, **named))
    return calls


def test_answers_and_margins_are_those_of_the_stock_model(family, questions, tmp_path):
    model, processor = tiny.shared(family)
    lines = list(run(questions, tmp_path / "out.jsonl", model=tiny.vlm(family), batch_size=5))
    assert [{name: line[name] for name in ("question_id", "image", "text")} for line in lines] == read(questions)
    assert [line["line"] for line in lines] == list(range(1, 13))
    for line in lines:
        inputs = tiny.inputs(processor, [([tiny.picture(int(line["image"][0]))], line["text"])])
        stock = model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
        new = stock.sequences[0, inputs["input_ids"].shape[1] :]
        assert line["answer"] == processor.decode(new, skip_special_tokens=True).strip()
        assert line["stats"]["new_tokens"] == len(new)
        assert ("margin" in line) == line["text"].startswith("Is there")
        if "margin" in line:
            chances = stock.logits[0][0].softmax(0)
            yes, no = (chances[processor.tokenizer.convert_tokens_to_ids(list(word))].sum() for word in ("yY", "nN"))
            assert line["margin"] == pytest.approx(math.log(yes / no), abs=1e-3)


@pytest.mark.parametrize("kind", tiny.BUILDERS)
def test_a_reused_prompt_is_the_processors_own(kind, tmp_path):
    tiny.picture(0).save(tmp_path / "a.png")
    tiny.picture(1, (64, 24)).save(tmp_path / "b.png")
    photos, asking = (
        (str(tmp_path / "a.png"), str(tmp_path / "b.png")),
        call(tiny.vlm(kind), system="Be brief."),
    )
    photos, prompts = photos[: min(2, asking.adapter.most_images)], Prompts(asking, EncoderCache())
    first = prompts.make(photos, "One?")
    for text in ("Two, three?", "\n  Four", "?"):
        prompt = prompts.make(photos, text)
        assert prompt.images is first.images or kind not in tiny.FAMILIES
        assert prompt.ids == asking.prompt(photos, text).ids


def test_a_photo_is_encoded_and_prefilled_once_per_branch(questions, tmp_path, monkeypatch):
    encodings, prefills = counted(monkeypatch, Llava, "encode"), counted(monkeypatch, LayerRunner, "prefill")
    fresh = counted(monkeypatch, LayerRunner, "create")
    run(questions, tmp_path / "out.jsonl", methods="vcd", batch_size=2)
    assert len(encodings) == 4 * 2
    # All other sequences are forks.
    assert len(fresh) == 4 * 2 < sum(len(items) for _, items, _ in prefills)


def test_method_sets_share_encodings_and_equal_runs_of_their_own(questions, tmp_path, monkeypatch):
    sets = {tmp_path / "plain.jsonl": None, tmp_path / "vcd.jsonl": "vcd", tmp_path / "fastv.jsonl": "fastv"}
    alone = [essence(run(questions, f"{path}.alone", methods=methods)) for path, methods in sets.items()]
    encodings = counted(monkeypatch, Llava, "encode")
    together = run_sets(questions, sets, model=tiny.vlm("llava"), max_new_tokens=6, batch_size=1, progress=False)
    assert [essence(summary) for summary in together] == alone
    assert alone[0] != alone[1] and len(encodings) == 4 * 2


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"num_beams": 2}])
def test_a_record_stands_alone(questions, tmp_path, options):
    whole = essence(run(questions, tmp_path / "whole.jsonl", **SAMPLED, **options))
    backwards = write(tmp_path / "backwards.jsonl", read(questions)[::-1])
    other = run(backwards, tmp_path / "other.jsonl", **SAMPLED, **options, batch_size=1, draft=False)
    assert essence(other) == whole[::-1]
    reseeded = essence(run(questions, tmp_path / "reseeded.jsonl", **SAMPLED, **options, seed=1))
    assert [line[2] for line in reseeded] != [line[2] for line in whole]


def test_repeats_are_kept_and_no_input_field_is_lost(questions, tmp_path):
    record = {
        "id": 1,
        "image": "0.png",
        "question": "<image>\nWhy\u2028not?",
        "Answer": "yes",
        "source": "me",
        "x": math.nan,
    }
    lines = list(run(write(tmp_path / "twice.jsonl", [record, record]), tmp_path / "out.jsonl", **SAMPLED))
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2
    assert lines[0]["seed"] != lines[1]["seed"]
    for line in lines:
        assert (line["input_answer"], line["input_source"], line["x"]) == ("yes", "me", None)
        assert line["question"] == record["question"] and math.isfinite(line["margin"])


def test_folders_tables_and_parquet_ask_the_same(questions, tmp_path):
    import pyarrow.parquet

    rows = []
    for number in range(4):
        tiny.picture(number).save(content := io.BytesIO(), "png")
        rows.append({"image": {"bytes": content.getvalue(), "path": None}, "question": "Describe this image."})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "set.parquet")
    (tmp_path / "set.csv").write_text("Foto;Frage\n" + "".join(f"{n};Describe this image.\n" for n in range(4)))
    expected = [tiny.vlm("llava").ask(tiny.picture(number), max_new_tokens=6).text for number in range(4)]
    named = {"image_field": "foto", "prompt_field": "Frage"}
    for name, settings in (("", {}), ("set.parquet", {}), ("set.csv", named)):
        assert [line["answer"] for line in run(tmp_path / name, tmp_path / f"{name}out", **settings)] == expected


def test_mme_templates_find_their_subtasks_images(tmp_path):
    for number, subtask in enumerate(("color", "count")):
        (tmp_path / subtask).mkdir()
        tiny.picture(number).save(tmp_path / subtask / "1.png")
        (tmp_path / f"{subtask}.txt").write_text("1.png\tIs it?\tYes\n")
    lines = list(run(tmp_path, tmp_path / "out.jsonl"))
    expected = [tiny.vlm("llava").ask(tiny.picture(number), "Is it?", max_new_tokens=6).text for number in range(2)]
    assert [(line["category"], line["answer"]) for line in lines] == list(
        zip(("color", "count"), expected, strict=True)
    )


def test_a_bad_record_costs_only_itself_and_is_retried(questions, tmp_path, tiny_folder, capsys):
    whole = essence(run(questions, tmp_path / "whole.jsonl"))
    good, output = (tmp_path / "1.png").read_bytes(), tmp_path / "out.jsonl"
    (tmp_path / "1.png").write_bytes(good[:100])
    (tmp_path / "2.png").rename(tmp_path / "away")
    command = ["run", str(questions), "-o", str(output), "--model", tiny_folder, "--max-new-tokens", "6", "--json"]
    with pytest.raises(SystemExit, match="1"):
        main(command)
    assert "6 of 12 records failed" in capsys.readouterr().err
    assert [line["image"] for line in read(output) if "error" in line] == ["1.png", "2.png"] * 3
    (tmp_path / "1.png").write_bytes(good)
    (tmp_path / "away").rename(tmp_path / "2.png")
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert json.loads(capsys.readouterr().out)["resumed"] == 6
    assert essence(read(output)) == whole


def test_a_refusal_inside_the_engine_costs_only_its_record(questions, tmp_path):
    class Picky(mm.VCD):
        def prepare(self, row):
            if len(row.prompt.ids) > 55:
                raise mm.MMDecodeError("Too long for me.")
            return row.prompt

    whole = run(questions, tmp_path / "whole.jsonl", methods="vcd")
    lines = list(run(questions, tmp_path / "out.jsonl", methods=Picky()))
    assert [line.get("error") for line in lines] == [None] * 8 + ["Too long for me."] * 4
    assert essence(lines)[:8] == essence(whole)[:8]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Allocator: can't allocate memory")])
def test_running_out_of_memory_halves_the_batch(questions, tmp_path, monkeypatch, capsys, error):
    whole = essence(run(questions, tmp_path / "whole.jsonl", **SAMPLED))

    def cramped(original, self, items, taps=()):
        if len(items) > room:
            raise error
        return original(self, items, taps)

    for name in ("prefill", "decode"):
        monkeypatch.setattr(LayerRunner, name, partialmethod(partial(cramped, getattr(LayerRunner, name))))
    room = 6
    assert essence(run(questions, tmp_path / "out.jsonl", **SAMPLED, batch_size=4)) == whole
    assert "batches of 2" in capsys.readouterr().err
    room = 0
    assert run(questions, tmp_path / "none.jsonl", **SAMPLED, limit=1, batch_size=1).failed == 1


def test_the_draft_table_is_saved_only_when_asked_and_then_saves_passes(questions, tmp_path):
    before = set(tmp_path.iterdir())
    plain = run(questions, tmp_path / "plain.jsonl", max_new_tokens=12)
    assert {path.name for path in set(tmp_path.iterdir()) - before} == {"plain.jsonl", "plain.jsonl.manifest.json"}
    settings = {"methods": "ngram:nodes=8", "draft_table": tmp_path / "table.json", "max_new_tokens": 12}
    cold, warm = (run(questions, tmp_path / name, **settings) for name in ("cold.jsonl", "warm.jsonl"))
    assert essence(cold) == essence(warm) == essence(plain)
    assert sum(line["stats"]["passes"] for line in warm) < 0.7 * sum(line["stats"]["passes"] for line in cold)


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([{"image": "0.png"}], {"images": "nowhere"}, "image folder nowhere does not exist"),
        ([{"image": "9.png"}], {}, "None of the images was found"),
        ([{"foto": "0.png"}], {}, "line 1.*--image-field"),
        ([{"image": "0.png", "frage": "Was ist das?"}], {}, "line 1.*--prompt-field"),
        ([{"image": "0.png", "text": "A?"}, {"image": "0.png", "text": " "}], {}, "line 2: the question is empty"),
        ([{"image": "0.png", "text": "A?"}, {"image": "0.png"}], {}, "line 2: some records have a question"),
        ([{"image": "0.png"}], {"prompt_field": "q"}, "no field 'q'"),
        ([{"image": "0.png"}], {"prompt_template": "no slot"}, "has no {prompt}"),
        ([{"image": "0.png"}], {"methods": "vdc"}, "Did you mean 'vcd'"),
        ([{"image": "0.png"}], {"workers": 2}, "needs --backend ray"),
        ([], {}, "holds no records"),
    ],
)
def test_bad_input_fails_before_the_model_loads(questions, tmp_path, records, settings, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        run(write(tmp_path / "bad.jsonl", records), tmp_path / "out.jsonl", model=tmp_path / "no-model", **settings)
    assert not list(tmp_path.glob("*out.jsonl*"))


def test_memory_keeps_to_its_bounds_and_protects_small_values():
    memory = EncoderCache(2**20, entries=40)
    memory.put("small", torch.zeros(10))
    for number in range(20):
        memory.put(number, torch.zeros(2**16))
        assert memory.used <= 2**20
    assert memory.get("small") is not None and memory.get(19) is not None and memory.get(0) is None
    for number in range(100):
        memory.put(number, torch.zeros(1))
    assert sum(memory.get(number) is not None for number in range(100)) == 40


def test_real_answers_equal_a_stock_loop(smolvlm, shared, tmp_path):
    records = read(shared / "data/coco/pope_adversarial.jsonl")
    records = [record for record in records if record["image"] == records[-1]["image"]][:2]
    images = shared / "data/coco/images"
    lines = list(run(records, tmp_path / "out.jsonl", model=smolvlm, images=images, max_side=512, max_new_tokens=3))
    asked = [([open_image(images / records[1]["image"])], records[1]["text"])]
    inputs = tiny.inputs(smolvlm.processor, asked, size={"longest_edge": 512})
    new = smolvlm.model.generate(**inputs, max_new_tokens=3)[0, inputs["input_ids"].shape[1] :]
    assert lines[1]["answer"] == smolvlm.processor.decode(new, skip_special_tokens=True).strip()
    revision = json.loads((tmp_path / "out.jsonl.manifest.json").read_text())["model"]["revision"]
    assert len(revision) == 40
    assert all((line["margin"] > 0) == line["answer"].startswith("Yes") for line in lines)
