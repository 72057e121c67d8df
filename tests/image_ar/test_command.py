"""`mmdecode draw`, the examples and the manual."""

import json
import re
import runpy
import sys

import pytest
from PIL import Image

import mmdecode as mm
from mmdecode.cli import main
from tests.conftest import REPOSITORY
from tests.support import generators


@pytest.fixture(scope="module")
def janus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("janus")
    for part in generators.janus():
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output

    return run


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(REPOSITORY / "examples" / f"{name}.py"), run_name="__main__")


def opened(path):
    with Image.open(path) as image:
        image.load()
        return image


def test_one_picture(run, janus, tmp_path):
    output = run("draw", "un café, 狐", "-o", "new/fox.png", "--model", janus, "--seed", 7, "--guidance", 3)
    assert output.out == "new/fox.png\n" and "16/16" in output.err
    image = opened("new/fox.png")
    assert image.tobytes() == mm.load(janus).draw("un café, 狐", seed=7, guidance=3).image.tobytes()
    assert (image.info["model"], image.info["prompt"], image.info["seed"]) == (janus, "un café, 狐", "7")
    assert image.info["methods"].startswith("jacobi")
    record = json.loads(image.info["mmdecode"])
    assert (record["version"], record["guidance"], record["size"]) == (1, 3, [8, 8])


def test_nothing_is_overwritten_silently(run, janus, tmp_path):
    for name in ("fox.png", "cat-2.png", "picture.png"):
        (tmp_path / name).write_text("mine")
    for options in (["-o", "fox.png"], ["-o", "cat.png", "-n", 2]):
        assert "already exists" in run("draw", "a fox", "--model", "not-even-loaded", *options, status=2).err
    assert run("draw", "a fox", "--model", janus).out == "picture_2.png\n"
    with pytest.raises(mm.MMDecodeError, match="already exists"):
        mm.load(janus).draw("a fox").save("fox.png")
    assert {(tmp_path / name).read_text() for name in ("fox.png", "cat-2.png", "picture.png")} == {"mine"}
    run("draw", "a fox", "--model", janus, "-o", "fox.png", "--overwrite")
    assert opened("fox.png").size == (8, 8)


def test_a_file_of_prompts_and_its_sheet(run, janus, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("a fox\r\n\r\na cat\r\n".encode("utf-16"))
    output = run("draw", "--prompts", "prompts.txt", "-n", 2, "-o", "all.png", "--model", janus, "--json", "--no-draft")
    records = sorted(map(json.loads, output.out.splitlines()), key=lambda record: record["file"])
    assert [record["prompt"] for record in records] == ["a fox", "a fox", "a cat", "a cat"]
    assert len({record["seed"] for record in records}) == 4 and records[0]["stats"]["passes"] == 16
    assert mm.load(janus).draw("a cat", seed=records[3]["seed"]).tokens == records[3]["tokens"]
    last = opened("all.png").crop((104, 120, 200, 216)).resize((8, 8), Image.Resampling.NEAREST)
    assert last.tobytes() == opened("all-4.png").tobytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a fox", "--size", "64x64"], "8x8 pixels only"),
        (["a fox", "-o", "fox.jpg"], "must end in .png"),
        (["a fox", "-o", "."], "is a folder"),
        (["a fox", "-n", 50_001], "limit"),
        (["a fox", "-m", "vcd"], "is for text"),
        (["--prompts", "absent.txt"], "does not exist"),
        ([], "draws from a text"),
    ],
)
def test_mistakes(run, janus, tmp_path, arguments, message):
    assert message in run("draw", "--model", janus, *arguments, status=2).err
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_draw(run, tiny_folder):
    assert "cannot draw" in run("draw", "a fox", "--model", tiny_folder, status=2).err


def test_approximate_methods_are_labelled(run):
    listed = json.loads(run("methods", "--json").out)
    assert {method["name"] for method in listed if method["approximate"]} == {"cspd", "recap", "varcode", "zipar"}
    assert len(re.findall(r"^(cspd|recap|varcode|zipar) .*approximate", run("methods").out, re.MULTILINE)) == 4


def test_text_to_image_example(janus, tmp_path):
    example("text_to_image", "a fox", tmp_path / "foxes", "--model", janus)
    assert (
        opened(tmp_path / "foxes/4.png").info["prompt"] == "a fox" and opened(tmp_path / "foxes/sheet.png").width > 96
    )


def test_own_generator_example(golden, tmp_path, capsys):
    example("own_generator", golden.weights("igpt_mnist"), tmp_path / "digits.png")
    assert float(capsys.readouterr().out.split()[0]) > 5 and (tmp_path / "digits.png").exists()
    assert len((REPOSITORY / "examples/own_generator.py").read_text().splitlines()) < 100


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "digits"
    example("train_digits", folder, "--steps", 3)
    return folder


def test_training_example_and_classes(run, digits):
    assert "Unknown class 10" in run("draw", 10, "--model", digits / "tokens", status=2).err
    method = f"cspd:draft={digits / 'mar-small'},gamma=4"
    output = run("draw", 7, "--model", digits / "mar-large", "-m", method, "--steps", 5, "-o", "seven.png")
    assert "approximate" in output.err and json.loads(opened("seven.png").info["mmdecode"])["approximate"]


def test_varcode_on_the_examples_models(run, digits):
    method = f"varcode:refiner={digits / 'var-small'}"
    output = run("draw", 7, "--model", digits / "var-large", "-m", method, "-o", "seven.png", "--seed", 1)
    assert "155 tokens in 8 passes" in output.err and "approximate" in output.err
    record = json.loads(opened("seven.png").info["mmdecode"])
    again = mm.load(record["model"]).draw(record["prompt"], seed=record["seed"], methods=record["methods"])
    assert again.image.tobytes() == opened("seven.png").tobytes()


def test_continuing_a_picture_resumes_by_its_pixels(run, digits):
    given = mm.load(digits / "tokens").draw(3, seed=0)
    given.save("given.png")
    arguments = ["draw", 7, "--model", digits / "tokens", "--image", "given.png", "--keep", 0.25, "-o", "out/"]
    assert json.loads(run(*arguments, "--json").out)["tokens"][:16] == given.tokens[:16]
    assert "1 of 1 pictures were there already" in run(*arguments).err
    mm.load(digits / "tokens").draw(3, seed=1).save("given.png", overwrite=True)
    assert "is not this picture" in run(*arguments, status=2).err


def test_comparing(run, digits):
    output = run("compare", "pictures", 3, 7, "--model", digits / "tokens", "--with", "zipar:window={3,8}", "-n", 2)
    assert re.search(r"zipar:window=3 \(approximate\) +34.0 ", output.out) and "pictures.html" in output.err
    assert "in quotes" in run("compare", "pictures", "--with", "zipar:window=3", "zipar:window=8", status=2).err
    assert "Give at least one set" in run("compare-pictures", 3, "--model", digits / "tokens", status=2).err


def test_the_manual(janus, digits, monkeypatch, tmp_path):
    load = mm.load
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits").symlink_to(digits)
    monkeypatch.setattr(mm, "load", lambda name: load(janus if "Janus" in name else name), raising=False)
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/image-generation.md").read_text(), re.DOTALL)
    namespace = {}
    for block in blocks:
        exec(block, namespace)
    assert (tmp_path / "fox.png").exists()
