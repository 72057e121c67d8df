"""Each kind of file that users have, and what the model is handed for it."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from PIL import Image

import mmdecode as mm
from mmdecode.jobs.picture_orders import read_orders
from mmdecode.records import Record
from mmdecode.records.columns import Columns
from tests.support import literate, shown, tiny
from tests.support.batch import write
from tests.support.shown import content, encoded, paint, run, url


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paint(tmp_path)


def human(text):
    return {"from": "human", "value": text}


def gpt(text):
    return {"from": "gpt", "value": text}


def user(*parts, **more):
    return {"role": "user", "content": parts[0] if len(parts) == 1 else list(parts), **more}


def text(words):
    return {"type": "text", "text": words}


def request(messages, **body):
    return {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": messages, **body}}


TWO = ["red.png", "blue.png"]
ASKED = {
    "LLaVA": ({"image": "red.png", "conversations": [human("<image>\nWhat?"), gpt("A.")]}, "u:[red]What?.a:"),
    "LLaVA, marker last": ({"image": "red.png", "conversations": [human("What?\n<image>")]}, "u:[red]What?.a:"),
    "LLaVA, several turns": (
        {"image": "red.png", "conversations": [human("<image>\nWhat?"), gpt("A."), human("Why?"), gpt("B.")]},
        "u:[red]What?.a:A..u:Why?.a:",
    ),
    "LLaVA, an image in each turn": (
        {"images": TWO, "conversations": [human("<image>One"), gpt("A"), human("<image>Two")]},
        "u:[red]One.a:A.u:[blue]Two.a:",
    ),
    "LLaVA, text only": ({"id": 1, "conversations": [human("Why?"), gpt("B.")]}, "u:Why?.a:"),
    "ShareGPT's system field": (
        {"images": ["red.png"], "system": "Be brief", "messages": [user("<image>What?")]},
        "s:Be brief.u:[red]What?.a:",
    ),
    "OpenAI": (
        {
            "messages": [
                {"role": "developer", "content": "Be brief"},
                user(text("Is"), {"type": "image_url", "image_url": {"url": url("lime")}}, text("green?")),
            ]
        },
        "s:Be brief.u:Is[lime]green?.a:",
    ),
    "transformers' parts": (
        {
            "images": ["blue.png"],
            "messages": [user({"type": "image", "image": "red.png"}, text("or"), {"type": "image"})],
        },
        "u:[red]or[blue].a:",
    ),
    "messages as the prompt": ({"image": "red.png", "prompt": [user("What?")]}, "u:[red]What?.a:"),
    "the Cauldron": ({"images": ["red.png"], "texts": [{"user": "What?", "assistant": "A."}]}, "u:[red]What?.a:"),
    "Ollama's chat": (
        {"model": "llava", "stream": False, "messages": [user("What?", images=[encoded("blue", "JPEG"), "red.png"])]},
        "u:[blue][red]What?.a:",
    ),
    "Ollama's generate": (
        {"model": "llava", "system": "Be brief", "prompt": "What?", "images": [encoded("blue")]},
        "s:Be brief.u:[blue]What?.a:",
    ),
    "an OpenAI batch": (
        request([user(text("What?"), {"type": "image_url", "image_url": {"url": url("red")}})], model="any"),
        "u:What?[red].a:",
    ),
    "a request to continue": (
        request([user("What?", images=["red.png"]), {"role": "assistant", "content": "It is"}]),
        "u:[red]What?.a:It is",
    ),
    "a batch of responses": (
        {
            "custom_id": "a",
            "url": "/v1/responses",
            "body": {
                "instructions": "Be brief",
                "input": [user({"type": "input_image", "image_url": url("red")}, {"type": "input_text", "text": "Hm"})],
            },
        },
        "s:Be brief.u:[red]Hm.a:",
    ),
    "a data URL": ({"image": url("yellow"), "question": "What?"}, "u:[yellow]What?.a:"),
    "markers": ({"image": TWO, "question": "Then <image> now <image> Why?"}, "u:Then [red] now [blue] Why?.a:"),
    "markers at both ends": ({"image": TWO, "question": "<image> or <image>"}, "u:[red] or [blue].a:"),
    "one marker for two": ({"image": TWO, "question": "<image>\nWhich?"}, "u:[red][blue]Which?.a:"),
    "MMMU": (
        {
            "image_1": "red.png",
            "image_2": "blue.png",
            "image_3": "lime.png",
            "image_4": None,
            "question": "Is <image 2> darker? See <image 2>.",
            "options": "['<image 1>', \"it's not\"]",
        },
        "u:[lime]Is [blue] darker? See image 2.\nA. [red]\nB. it's not.a:",
    ),
    "numbers for a list": ({"images": TWO, "question": "<image_2> or <image_1>?"}, "u:[blue] or [red]?.a:"),
    "lettered columns": (
        {"image": "red.png", "question": "Which?", "hint": "Look.", "A": "x", "B": "", "C": 0, "answer": "A"},
        "u:[red]Look.\nWhich?\nA. x\nC. 0.a:",
    ),
    "ScienceQA": (
        {"image": None, "question": "Which?", "choices": ["x", "y"], "hint": "", "answer": 1},
        "u:Which?\nA. x\nB. y.a:",
    ),
    "options in the question": (
        {"image": "red.png", "query": "Which? (A) x (B) y", "choices": ["x", "y"]},
        "u:[red]Which? (A) x (B) y.a:",
    ),
    "NumPy's list": ({"image": "red.png", "text": "Q", "options": "['x y' 'z']"}, "u:[red]Q\nA. x y\nB. z.a:"),
    "options with gaps and letters": (
        {"image": "red.png", "text": "Q", "A": "A.x", "C": "C.y"},
        "u:[red]Q\nA.x\nC.y.a:",
    ),
    "numbers as options": ({"image": "red.png", "text": "Q", "options": "[1, 2]"}, "u:[red]Q\nA. 1\nB. 2.a:"),
    "parts with an index": (
        {"images": TWO, "messages": [user({"type": "image", "index": 1}, text("or"), {"type": "image", "index": 0})]},
        "u:[blue]or[red].a:",
    ),
    "an image named twice": ({"image": "red.png", "messages": [user("Q", images=["red.png"])]}, "u:[red]Q.a:"),
    "a dataset that names its model": (
        {"model": "teacher", "image": "red.png", "messages": [user("Q"), {"role": "assistant", "content": "A"}]},
        "u:[red]Q.a:",
    ),
    "an empty image beside its path": ({"image": "", "image_path": "red.png", "question": "Q"}, "u:[red]Q.a:"),
}


@pytest.mark.parametrize("kind", ASKED)
def test_a_record_is_read_whole(kind):
    record, expected = ASKED[kind]
    result = run(write(Path("in.jsonl"), [record]))
    assert result.prompts == [expected]
    assert not [note for note in result.notes if "only text" not in note]
    assert "answer" in result.lines[0] and len(json.dumps(result.lines[0])) < 1500
    assert not any(encoded(colour)[:60] in json.dumps(result.lines) for colour in shown.COLOURS)
    assert mm.preview("in.jsonl", model=literate.vlm()).first[0].tokens == len(result.requests[0].prompt.ids)


def test_a_conversation_keeps_its_question_and_reference_for_scoring():
    records = [{"image": "red.png", "conversations": [human(f"<image>\nIs it {n}?"), gpt("Yes")]} for n in "ab"]
    result = run(records, choices=["Yes", "Yes."], max_new_tokens=8, prompt_template="{prompt} Be brief")
    assert result.prompts == ["u:[red]Is it a? Be brief.a:", "u:[red]Is it b? Be brief.a:"]
    assert [(line["prompt"], line["input_answer"]) for line in result.lines] == [
        ("Is it a?", "Yes"),
        ("Is it b?", "Yes"),
    ]
    assert mm.score("pope", "out.jsonl")["accuracy"] == 1
    assert run(records, "common.jsonl", prompt="Say").prompts == ["u:[red]Say.a:"] * 2


def test_messages_in_a_table_and_in_parquet():
    messages = [user(text("What?"), {"type": "image_url", "image_url": {"url": url("red")}})]
    Path("in.csv").write_text('id,messages\n1,"{}"\n'.format(json.dumps(messages).replace('"', '""')))
    rows = [{"images": [{"bytes": content("red"), "path": None}], "messages": [user(text("What?"), {"type": "image"})]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
    result = run(["in.csv", "in.parquet"])
    assert result.prompts == ["u:What?[red].a:"] * 2 and encoded("red")[:60] not in Path("out.jsonl").read_text()


def test_a_request_has_its_own_settings():
    asked = [user("What?", images=["red.png"])]
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [7]}}}
    records = [
        request(asked, max_tokens=5, temperature=0.7, top_p=0.5, seed=11, stop=["zz"]),
        request(asked, max_completion_tokens=4, top_p=0.5, response_format=schema),
        {"model": "llava", "messages": asked, "options": {"num_predict": 3, "mirostat": 1}},
        request(asked, temperature=-1),
        request(asked),
    ]
    result = run(write(Path("in.jsonl"), records))
    first, second, third, plain = (own.params for own in result.requests)
    assert (first.max_new_tokens, first.temperature, first.top_p, first.seed, first.stop) == (5, 0.7, 0.5, 11, ("zz",))
    assert (second.temperature, third.max_new_tokens, plain.max_new_tokens) == (0, 3, 2)
    options = {"max_new_tokens": 5, "temperature": 0.7, "top_p": 0.5, "seed": 11}
    assert result.lines[0]["answer"] == literate.vlm().ask("red.png", "What?", **options).text
    assert result.lines[1]["parsed"] == 7 and "parsed" not in result.lines[4]
    assert "temperature" in result.lines[3]["error"] and result.lines[0]["custom_id"] == "a"
    assert any("mirostat" in note for note in result.notes)


VLMEVALKIT = [
    ["index", "image", "question", "A", "B", "answer"],
    [1, 2, "Ahead?", "x", "y", "A"],
    [2, encoded("red", "JPEG"), "Here?", "x", None, "A"],
    [3, str([encoded("lime"), encoded("blue")]), "Two?", 1.5, 2.0, "B"],
    [1000002, 2, "Again?", "y", "x", "B"],
]


@pytest.mark.parametrize("name", ["in.tsv", "in.xlsx"])
def test_vlmevalkit(name):
    if name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in [["My questions"], [], *VLMEVALKIT]:
            book.active.append(row)
        book.create_sheet("More").append(["image"])
        book.save(name)
    else:
        cells = [["" if cell is None else str(cell).removesuffix(".0") for cell in row] for row in VLMEVALKIT]
        Path(name).write_text("".join("\t".join(row) + "\n" for row in cells))
    result = run(name)
    assert result.prompts == [
        "u:[red]Ahead?\nA. x\nB. y.a:",
        "u:[red]Here?\nA. x.a:",
        "u:[lime][blue]Two?\nA. 1.5\nB. 2.a:",
        "u:[red]Again?\nA. y\nB. x.a:",
    ]
    assert [line["image"] for line in result.lines] == [None] * 4
    assert any("'More'" in note for note in result.notes) == name.endswith("xlsx")
    assert run(name, "first.jsonl", limit=1).prompts == result.prompts[:1]


def test_a_cell_of_real_size():
    noise = Image.effect_noise((600, 600), 90).convert("RGB")
    noise.paste("red", (0, 0, 8, 8))
    noise.save("noise.bmp")
    cell = shown.base64.b64encode(Path("noise.bmp").read_bytes()).decode()
    Path("in.tsv").write_text(f"index\timage\tquestion\n0\t{cell}\tWhat?\n1\t{cell[:32767]}\tCut?\n")
    result = run("in.tsv")
    assert len(cell) > 10**6 and result.prompts == ["u:[red]What?.a:"]
    assert "truncated" in result.lines[1]["error"] and Path("out.jsonl").stat().st_size < 3000


def test_coco_gives_its_images_to_a_run_and_its_captions_to_an_audit():
    images = [{"id": n, "file_name": name} for n, name in enumerate(TWO, 7)]
    captions = [{"id": n, "image_id": 7, "caption": "Red."} for n in range(3)]
    Path("in.json").write_text(json.dumps({"info": {}, "images": images, "annotations": captions}))
    Path("test.json").write_text(json.dumps({"licenses": [{"id": 1}], "images": images, "categories": [{"id": 1}]}))
    for name in ("in.json", "test.json"):
        result = run(name, f"{name}l", prompt="Say")
        assert result.prompts == ["u:[red]Say.a:", "u:[blue]Say.a:"]
        assert [line["image_id"] for line in result.lines] == [7, 8]
    paint(".", "red/7.png")
    audit = run("in.json", "audit.jsonl", images="red", audit=True, methods="verify:mark=true")
    assert [line["answer"] for line in audit.lines] == ["Red."] * 3


def test_a_folder_answers_every_picture_and_names_the_other_files():
    Path("f/deep").mkdir(parents=True)
    for name, colour, kind in [("1.jpe", "red", "JPEG"), ("2.jp2", "lime", "JPEG2000"), ("3", "blue", "PNG")]:
        Path("f", name).write_bytes(content(colour, kind))
    Path("f/4.dat").write_bytes(content("white", "WEBP"))
    paint(".", "elsewhere/yellow.png")
    Path("f/deep/link").symlink_to("../../elsewhere")
    paint(".", "elsewhere/inner/black.png")
    Path("f/deep/a").symlink_to("../../elsewhere/inner")
    Path("f/deep/circle").symlink_to("..")
    for name in ("a.pdf", "b.pdf", "raw.cr2"):
        Path("f", name).write_text("not a picture")
    result = run("f", prompt="Say")
    assert result.prompts == [f"u:[{colour}]Say.a:" for colour in ("red", "lime", "blue", "white", "black", "yellow")]
    assert "a.pdf and 1 like it, raw.cr2" in result.notes[0]


def test_an_image_folder_with_captions_is_captioned_and_its_columns_can_be_named():
    paint("f", "train/red.png", "train/blue.png", "train/lime.png")
    rows = [
        {"file_name": name, "text": f"My {name[:3]}?", "place": "Rome"} for name in ("red.png", "red.png", "blue.png")
    ]
    write(Path("f/train/metadata.jsonl"), [*rows, {"file_name": "gone.png", "text": "x"}])
    result = run("f")
    assert result.prompts == [f"u:[{colour}]Describe this image..a:" for colour in ("red", "blue", "lime")]
    assert all(any(word in note for note in result.notes) for word in ("1 rows", "place", '--prompt-field "text"'))
    named = run("f", "named.jsonl", prompt_template="{folder} in {place}: {text}")
    assert named.prompts == ["u:[red]train in Rome: My red?.a:", "u:[blue]train in Rome: My blu?.a:", named.prompts[2]]
    assert named.prompts[2] == "u:[lime]train in : .a:"


def test_an_image_folder_with_questions_or_classes():
    paint("f", "red.png", "blue.png", "lime.png")
    Path("f/metadata.csv").write_text("file_name,question,answer\nred.png,One?,x\nred.png,Two?,y\nblue.png,Three?,z\n")
    result = run("f")
    assert result.prompts == ["u:[red]One?.a:", "u:[red]Two?.a:", "u:[blue]Three?.a:"] and "lime.png" in result.notes[0]
    assert len(run("f", "all.jsonl", prompt="Say").prompts) == 3
    paint("g", "train/yes/red.png")
    assert run("g", "g.jsonl", prompt_template="A {label}").prompts == ["u:[red]A yes.a:"]


def test_datasets_and_data_frames():
    import datasets

    pictures = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue")]
    dataset = datasets.Dataset.from_dict({"image": pictures, "question": ["One?", "Two?"]})
    dataset.save_to_disk("saved")
    dataset.to_parquet("hub/data/test-00000-of-00001.parquet")
    for number, given in enumerate([dataset, dataset.to_pandas(), "saved", "hub"]):
        assert run(given, f"{number}.jsonl").prompts == ["u:[red]One?.a:", "u:[blue]Two?.a:"]
    assert not run(dataset, "0.jsonl").prompts  # it resumes
    with pytest.raises(mm.MMDecodeError, match=r"dataset\['test'\]"):
        run(datasets.DatasetDict(test=dataset))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{prompt}\\nThe letter:", "Look.\nWhich?\nA. x\nB. y\nThe letter:"),
        ("{question} {A} or {B}? ({Hint})", "Which? x or y? (Look.)"),
        ("{prompt} Is it {A}?", "Look.\nWhich?\nA. x\nB. y Is it x?"),
        ("{Main Topic}: {question}\\n{options}", "art: Look.\nWhich?\nA. x\nB. y"),
        ('{text} as {"A": 1} or {{hint}}, {unknown}', 'Look.\nWhich?\nA. x\nB. y as {"A": 1} or {hint}, {unknown}'),
    ],
)
def test_a_template_names_any_column(template, expected):
    record = {"image": "red.png", "question": "Which?", "hint": "Look.", "A": "x", "B": "y", "main_topic": "art"}
    result = run([record], prompt_template=template)
    assert result.prompts == [f"u:[red]{expected}.a:"]
    assert any("{unknown} is no column" in note for note in result.notes) == ("unknown" in template)


def test_what_version_0_1_asked_is_still_asked():
    record = {"image": "red.png", "question": "Q", "text": "Reference", "a": 3, "b": 4}
    assert run([record], prompt_template="{text} Short").prompts == ["u:[red]Q Short.a:"]
    odd = {"image": "red.png", "candidates": [*range(30)], "conversations": [{"from": "function_call", "value": "x"}]}
    assert run([odd], "odd.jsonl", prompt="Say").prompts == ["u:[red]Say.a:"]


def test_scienceqa_and_missing_values_of_pandas():
    import pandas

    paint("test/5", "red.png")
    Path("test/5/red.png").rename("test/5/image.png")
    Path("problems.json").write_text(json.dumps({"5": {"question": "Q", "image": "image.png", "split": "test"}}))
    rows = [{"image": "red.png", "question": "Q", "hint": hint, "A": "x", "B": hint} for hint in (None, "y")]
    assert run("problems.json").prompts == ["u:[red]Q.a:"]
    assert run(pandas.DataFrame(rows).convert_dtypes(), "frame.jsonl").prompts[0] == "u:[red]Q\nA. x.a:"


def test_a_template_without_the_question_is_told_of():
    result = run([{"image": "red.png", "question": "Q", "topic": "T"}], prompt_template="{topic}")
    assert result.prompts == ["u:[red]T.a:"] and "leaves out its questions" in result.notes[0]


def test_a_column_that_only_later_records_have():
    records = [{"image": "red.png", "question": "A"}, {"image": "red.png", "question": "B", "context": "C "}]
    assert run(records, prompt_template="{context}{prompt}").prompts == ["u:[red]A.a:", "u:[red]C B.a:"]


@pytest.mark.parametrize(
    ("record", "before", "after"),
    [
        ({"image": "red.png", "question": "Q", "context": "C"}, "[red]Q", "[red]C\nQ"),
        ({"image": "red.png", "question": "Q", "text": "T"}, "[red]Q", "[red]T\nQ"),
        ({"image": "red.png", "photo": "blue.png", "question": "Q"}, "[red]Q", "[red][blue]Q"),
        ({"image": "red.png", "question": "Q", "system": "llava-1.5"}, "[red]Q", "[red]llava-1.5\nQ"),
        ({"image": "red.png", "mask": "blue.png", "question": "Q"}, "[red]Q", "[red][blue]Q"),
        ({"image": "red.png", "question": "Q", "messages": [user("M")]}, "[red]Q", "[red]M"),
    ],
)
def test_the_advice_on_what_is_left_out_works(record, before, after):
    result = run([record])
    (note,) = result.notes
    flag, value = shlex.split(note[note.rindex("--") :])
    followed = run([record], "again.jsonl", **{flag[2:].replace("-", "_"): value})
    assert (result.prompts, followed.prompts) == ([f"u:{before}.a:"], [f"u:{after}.a:"]) and not followed.notes


def test_odd_keys_of_messages_are_named_and_a_system_flag_wins():
    part = {"type": "image_url", "image_url": {"url": url("red"), "detail": "low"}}
    messages = [{"role": "system", "content": "Theirs"}, user(part, text("Q"), name="Kim", tool_calls=[])]
    result = run([{"messages": messages}], system="Mine")
    assert result.prompts == ["s:Mine.u:[red]Q.a:"]
    assert "detail, name" in result.notes[0] and "--system replaces" in result.notes[1]


def test_naming_the_first_numbered_image_brings_the_others_that_are_mentioned():
    record = {"image_1": "red.png", "image_2": "blue.png", "question": "<image 1> or <image 2>?"}
    assert run([record], image_field="image_1").prompts == ["u:[red] or [blue]?.a:"]


def test_a_record_without_an_image():
    records = [{"question": "One?"}, {"image": "red.png", "question": "Two?"}, {"image": "", "question": "<image> Hm?"}]
    result = run(records)
    assert result.prompts == ["u:One?.a:", "u:[red]Two?.a:"] and "names no image" in result.lines[2]["error"]
    assert "1 record" in result.notes[0]


def test_images_keep_their_places_under_a_template_that_puts_them_first():
    model, processor = literate.build()
    processor.chat_template = (
        "{% for m in messages %}{% for p in m['content'] if p['type'] == 'image' %}<image>\n{% endfor %}"
        "{% for p in m['content'] if p['type'] == 'text' %}{{ p['text'] }}{% endfor %}{% endfor %}"
    )
    records = [{"image": TWO, "question": "Then <image> now <image>?"}, {"image": "red.png", "question": "Q"}]
    assert run(records, vlm=mm.wrap(model, processor)).prompts == ["Then [red] now [blue]?", "[red]\nQ"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": TWO, "question": "A <image> b"}, "marks 1 places with <image>, and has 2"),
        ({"image_1": "red.png", "question": "<image 2>?"}, "mentions <image 2>"),
        ({"messages": [user("Q"), {"role": "tool", "content": "x"}]}, "message 2: the role 'tool'"),
        ({"messages": [user(text("Q"), {"type": "input_audio"})]}, "not 'input_audio'"),
        ({"messages": [{"role": "assistant", "content": "A"}]}, "no message is the user's"),
        ({"image": "red.png", "conversations": "Hello"}, "not a list of messages"),
        ({"custom_id": 1, "url": "/v1/embeddings", "body": {"input": "x"}}, "not to '/v1/embeddings'"),
        (request([user("Q")], max_tokens="many"), "max_tokens must be a number"),
        ({"image": "https://example.invalid/a.png"}, "URLs are not fetched"),
    ],
)
def test_what_cannot_be_read_whole_is_refused_before_the_model_loads(record, message):
    with pytest.raises(mm.MMDecodeError, match=f"in.jsonl, line 1.*{message}"):
        mm.run(write(Path("in.jsonl"), [record]), "out.jsonl", model="no-such-folder/model")


def test_answers_to_a_part_of_a_question_are_not_resumed(monkeypatch):
    record = {"image": "red.png", "question": "Which?", "A": "x", "B": "y"}
    with monkeypatch.context() as patch:
        patch.setattr("mmdecode.jobs.questions.read_options", lambda record: ({}, []))
        assert run([record]).prompts == ["u:[red]Which?.a:"]
    with pytest.raises(mm.MMDecodeError, match="read only a part"):
        run([record])


def test_a_dry_run_shows_the_prompts_without_weights(capsys):
    literate.save("model")
    Path("model/model.safetensors").unlink()
    write(Path("in.jsonl"), [ASKED["markers"][0] | {"topic": "\x1b[2J"}] * 5)
    before = set(Path().rglob("*"))
    arguments = ["run", "in.jsonl", "--dry-run", "--system", "Hi", "--prompt-template", "{topic}{prompt}"]
    output = shown.command(capsys, *arguments, "--model", "model", "--max-side", 12).out
    assert output.count("s:Hi.u:\\x1b[2JThen <image> now <image> Why?.a:") == 3 and "5 records" in output
    assert "red.png, 24x16, scaled to 12x8, 16 tokens" in output and set(Path().rglob("*")) == before
    bare = shown.command(capsys, *arguments, "--model", "./absent")
    assert "system: Hi" in bare.out and "without the model's chat template" in bare.err
    assert "--dry-run" in shown.command(capsys, "run", "in.jsonl", status=2).err


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "llava_next", "instructblip"])
def test_a_model_without_weights_makes_the_prompts_of_the_loaded_one(kind):
    records = [ASKED["LLaVA, several turns"][0]]
    bare, loaded = (mm.preview(records, model=model) for model in (tiny.save(kind, "model"), tiny.vlm(kind)))
    assert bare == loaded and bare.first[0].tokens and not bare.notes


def test_the_summary_counts_what_was_cut_off_and_prints_the_notes(tiny_folder, capsys):
    write(Path("in.jsonl"), [{"image": name, "context": "x"} for name in TWO])
    arguments = ["run", "in.jsonl", "-o", "out.jsonl", "--model", tiny_folder, "--max-new-tokens", 3]
    output = shown.command(capsys, *arguments, "--min-new-tokens", 3, "--no-repeat-ngram-size", 2)
    assert "2 of 2 answered" in output.out and "2 cut off" in output.out and "--whole-sentences" in output.err
    assert output.err.count("Note: in.jsonl: the model is not shown context") == 1
    assert json.loads(Path("out.jsonl.manifest.json").read_text())["settings"]["no_repeat_ngram_size"] == 2


CASES = {
    "conversations/questions.json": ["What colour is the shape?.a:", "How many shapes are there?.a:"],
    "multiple-choice/questions.tsv": ["D. a black line.a:", "outline.\nWhich of these is shown?\nA. a blue disc\nB."],
    "coco-annotations/captions.json": ["Describe"] * 3,
    "skipped-files/photos": ["Describe"] * 4,
    "broken-exif/photos": ["Describe"] * 3,
    "embedded-images/questions.tsv": ["]Is the shape red?", "]Is the shape green?"],
    "chat-requests/requests.jsonl": ["What colour is the shape?["] * 2,
    "interleaved/questions.jsonl": ["Yesterday: [white] Today: [white] What"],
    "interleaved/numbered.jsonl": ["Does [white] have the colour of [white]?"],
    "text-only/questions.jsonl": ["]Is the shape red?", "u:Does a square"],
    "heic/phone.heic": ["]Describe"],
}


@pytest.mark.parametrize("case", CASES)
def test_reported_cases(shared, case):
    shutil.copytree(shared / "cases" / Path(case).parent, Path(case).parent)
    result = run(case)
    assert all(part in prompt for part, prompt in zip(CASES[case], result.prompts, strict=True))
    assert all(visual.source.size == (96, 64) for own in result.requests for visual in own.prompt.images)


def test_heic_without_its_reader_says_what_to_install(monkeypatch):
    import pillow_heif

    pillow_heif.from_pillow(Image.new("RGB", (32, 32), "blue")).save("phone.heic")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        assert "HEIC format. To read it, run: pip install pillow-heif" in run("phone.heic").lines[0]["error"]
    assert run("phone.heic").prompts == ["u:[blue]Describe this image..a:"]
    assert ".heic" not in Image.registered_extensions()


@pytest.mark.parametrize(
    ("record", "folder"),
    [
        ({"image_path": "shoes/1.jpg"}, "shoes"),
        ({"image": "shop\\shoes\\1.jpg"}, "shoes"),
        ({"video": "shoes/1.mp4"}, "shoes"),
        ({"image": encoded("red", "JPEG")}, None),
    ],
)
def test_the_folder_of_a_template_is_that_of_whatever_is_shown(record, folder):
    assert Columns("{folder}").values(Record(record, "records", 1)).get("folder") == folder


def test_a_template_may_repeat_a_question_that_has_several_parts():
    paint(".", "red.png")
    parts = [{"type": "text", "text": "A"}, {"type": "image", "image": "red.png"}, {"type": "text", "text": "B"}]
    result = run([{"messages": [{"role": "user", "content": parts}]}], prompt_template="{prompt} Again: {prompt}")
    assert result.prompts == ["u:A[red]B Again: A\nB.a:"]


def test_a_data_frame_of_prompts_gives_its_rows():
    import pandas

    orders = read_orders(pandas.DataFrame({"prompt": ["a fox", "a hen"], "seed": [7, None]}), None, None, None, print)
    assert [(order.prompt, order.seed) for order in orders] == [("a fox", 7), ("a hen", None)]


@pytest.mark.parametrize("limit", [0, -1, 1.5])
def test_a_limit_on_prompts_is_a_count(limit):
    with pytest.raises(mm.MMDecodeError, match="limit must be"):
        read_orders(["a fox"], None, None, limit, print)
