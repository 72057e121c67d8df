"""Whatever a file holds, reading it gives records or a clear error."""

import io
import json
import tempfile
import warnings
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import openpyxl
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mmdecode as mm
from mmdecode.jobs.picture_orders import read_orders
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.settings import Settings
from mmdecode.records import read_records
from mmdecode.records.encoding import open_text
from mmdecode.utils.images import open_image
from tests.support.shown import content, encoded, url

ROWS = [{"index": n, "image": encoded("red"), "question": f"Café {n}?", "A": "x", "B": "y"} for n in range(3)]


def written(save):
    save(file := io.BytesIO())
    return file.getvalue()


def workbook(file):
    book = openpyxl.Workbook()
    for row in [list(ROWS[0]), *(list(row.values()) for row in ROWS)]:
        book.active.append(row)
    book.save(file)


def arrow(file):
    table = pyarrow.Table.from_pylist(ROWS)
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


COCO = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1, "caption": "x"}]}
SAMPLES = {
    "a.tsv": "\n".join("\t".join(map(str, row)) for row in [ROWS[0], *map(dict.values, ROWS)]).encode(),
    "a.csv": 'image;prompt;seed\r\na.png;"Café; x";1\r\n'.encode("cp1252"),
    "a.txt": "a.png\tIs it?\tYes\n".encode("utf-16"),
    "a.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "a.json": json.dumps(COCO).encode(),
    "metadata.jsonl": b'{"file_name": "a.png", "text": "x"}\n{"file_name": ["a.png"], "question": "y"}',
    "a.xlsx": written(workbook),
    "a.parquet": written(lambda file: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file)),
    "a.arrow": written(arrow),
}
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=3)


def edited(data, edits):
    for place, removed, added in edits:
        at = int(place * len(data))
        data = data[:at] + added + data[at + (removed or len(added)) :]
    return data


def read_everywhere(name, data):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        (path := Path(folder, name)).write_bytes(data)
        Path(folder, "a.png").write_bytes(content("red"))
        for source in (path, folder):
            with suppress(mm.MMDecodeError), closing(Plan(source, Settings(prompt_template="{A}{prompt}"))) as plan:
                assert len(list(plan.tasks())) == plan.size > 0
        with suppress(mm.MMDecodeError):
            assert read_orders(path, None, None, None, print)
        with suppress(mm.MMDecodeError):
            assert mm.score("pope", path, intervals=False)["n"]


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=40)
@given(EDITS)
def test_damaged_files(name, edits):
    read_everywhere(name, edited(SAMPLES[name], edits))


@given(EDITS, st.sampled_from(["xl/worksheets/sheet1.xml", "xl/workbook.xml", "xl/sharedStrings.xml"]))
def test_a_workbook_that_is_damaged_inside(edits, member):
    def save(file):
        with zipfile.ZipFile(io.BytesIO(SAMPLES["a.xlsx"])) as old, zipfile.ZipFile(file, "w") as new:
            for name in old.namelist():
                new.writestr(name, edited(old.read(name), edits) if name == member else old.read(name))

    read_everywhere("a.xlsx", written(save))


KEYS = st.sampled_from(
    """image images image_1 image_2 question prompt text conversations messages role from content value type url
    image_url body custom_id model options choices A B hint system seed guidance name size doc doc_id filtered_resps
    response_format format annotations id file_name label answer category bytes path user input""".split()  # noqa: SIM905
)
WORDS = ["user", "assistant", "text", "image", "image_url", "a.png", "<image>", "<image 1> a", "Is it?", "yes", "", "["]
LEAVES = st.sampled_from([*WORDS, url("red"), "data:;base64,!", "['a', 1]", None, 0, 1.5, True]) | st.text(max_size=3)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4), max_leaves=8
)
PARTS = st.fixed_dictionaries({"type": st.sampled_from(WORDS[2:5])}, optional=dict.fromkeys(WORDS[2:5], VALUES))
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(WORDS[:2]), "content": VALUES | st.lists(PARTS, max_size=3)},
        optional={"images": VALUES},
    ),
    max_size=3,
)
BASES = st.sampled_from([{}, {"image": "a.png"}, {"image": "a.png", "question": "Q <image> R"}]) | st.one_of(
    st.fixed_dictionaries({"messages": MESSAGES}),
    st.fixed_dictionaries({"custom_id": LEAVES, "body": st.fixed_dictionaries({"messages": MESSAGES})}),
    st.fixed_dictionaries({"doc_id": LEAVES, "filtered_resps": VALUES}),
)


@settings(max_examples=250)
@given(BASES, st.dictionaries(KEYS, VALUES, max_size=3), st.sampled_from(["a.jsonl", "metadata.jsonl"]))
def test_records_of_any_shape(base, more, name):
    read_everywhere(name, json.dumps(base | more).encode())


def turned(file, kind):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker", 0x011A: 72})
    Image.new("RGB", (8, 6), "red").save(file, kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@settings(max_examples=60)
@given(EDITS)
def test_damaged_images(kind, edits):
    with suppress(mm.MMDecodeError), warnings.catch_warnings(action="ignore"):
        assert open_image(edited(written(lambda file: turned(file, kind)), edits)).mode == "RGB"


WESTERN = st.lists(st.sampled_from(["a", "café", "Größe", "5 €", "“so”", "¿Qué?", "…", "©", "Ærø"]), min_size=1)
ANY = st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff"))


def read_back(data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.csv")).write_bytes(data)
        with open_text(path) as text:
            return text.read()


@given(ANY, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]))
def test_any_text_in_unicode(text, encoding):
    assert read_back(f"q\n{text}".encode(encoding)) == f"q\n{text}"


@given(WESTERN, st.sampled_from([("cp1252", "\r\n"), ("mac-roman", "\r")]), st.sampled_from([0, 10**5]))
def test_western_text_however_late_it_begins(words, saved, filler):
    text = "q\n" * (1 + filler) + " ".join(words)
    assert read_back(text.replace("\n", saved[1]).encode(saved[0])) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_sample_never_ends_inside_a_character(encoding, shift):
    text = "q" * (1 + shift) + "猫😀😀é\n" * 150_000
    assert read_back(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Что это?", "cp1251"),
        ("图片里有什么?", "gbk"),
        ("これは何ですか?", "shift_jis"),
        ("이것은 무엇입니까?", "euc-kr"),
        ("Τι είναι αυτό;", "cp1253"),  # noqa: RUF001
        ("Příliš žluťoučký", "cp1250"),
    ],
)
@pytest.mark.parametrize("rows", [0, 20_000])
def test_other_code_pages_are_refused_and_not_misread(tmp_path, text, encoding, rows):
    (tmp_path / "a.csv").write_bytes(("image,question\n" + "a.jpg,Hm?\n" * rows + f"a.jpg,{text}\n").encode(encoding))
    with pytest.raises(mm.MMDecodeError, match=f"line {rows + 2}: the text is neither UTF-8"):
        list(read_records(tmp_path / "a.csv"))


def test_another_encoding_after_the_sample_is_refused():
    with pytest.raises(mm.MMDecodeError, match="neither UTF-8"):
        read_back("a.jpg,café?\n".encode("cp1252") * 200_000 + "a.jpg,café?\n".encode())


def test_an_error_on_a_long_line_names_the_record(tmp_path):
    records = [{"image": "a.png", "question": f"{n}?"} for n in range(5000)]
    text = json.dumps(records).replace('"4000?"', '"4000"?"')
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(mm.MMDecodeError, match=rf"column {text.index('4000') + 6}, in record 4001\)"):
        list(read_records(tmp_path / "a.json"))
    (tmp_path / "a.json").write_text(json.dumps(records).replace('"26?"', '""'))
    with pytest.raises(mm.MMDecodeError, match="line 1, record 27: the question is empty"):
        Plan(tmp_path / "a.json", Settings())
