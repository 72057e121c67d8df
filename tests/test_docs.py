"""Runs the manual's Python blocks and the basic examples, with a tiny model in place of any named one."""

import re
import runpy
import shlex
import sys
from functools import partial

import pytest
import transformers
import typer

import mmdecode as mm
from mmdecode.adapters import families
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api import registry
from mmdecode.cli import application
from mmdecode.cli.commands.methods import describe
from tests.conftest import REPOSITORY
from tests.support import reference_page, tiny

PAPER = r"(?:al\.|Salimans)[^()]*?arXiv\s(\d+\.\d+)"
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def title(page):
    return str(page.relative_to(REPOSITORY))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    model, processor = tiny.build("llava")
    pipeline = partial(transformers.pipeline, "image-text-to-text", model, processor=processor, device="cpu")
    monkeypatch.setattr(mm, "load", lambda *_, **__: mm.wrap(model, processor), raising=False)
    monkeypatch.setattr(sys.modules["transformers"], "pipeline", lambda *_, **__: pipeline())
    monkeypatch.setattr(VisionAdapter, "registry", dict(families()))
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(("cat.jpg", "dog.jpg")):
        tiny.picture(number).save(name)
    return {"model": model, "processor": processor, "inputs": tiny.inputs(processor), "__name__": __name__}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=title)
def test_python_blocks(page, workplace):
    if elsewhere := re.search(r"<!-- tested by (\S+) -->", page.read_text()):
        assert page.name in (REPOSITORY / elsewhere[1]).read_text()
        return
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), workplace)


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_commands_parse_and_links_lead_somewhere(page, workplace):
    commands = typer.main.get_command(application()).commands
    for line in "\n".join(blocks(page, "sh|bash|console")).replace("\\\n", " ").splitlines():
        if line.startswith("mmdecode "):
            name, *arguments = shlex.split(re.split(r" [|>] ", line)[0], comments=True)[1:]
            commands[name].make_context(name, arguments)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_api_reference_is_up_to_date():
    is_current = reference_page.PAGE.read_text("utf-8") == reference_page.page()
    assert is_current, f"docs/api.md is stale. Run: {reference_page.COMMAND}"


def test_every_public_class_and_function_has_a_docstring():
    assert not reference_page.undocumented()


def test_the_reference_lists_every_method_as_it_is():
    lines = ["| Spec | Kind | Settings and defaults | What it does |", "|---|---|---|---|"]
    for method in map(describe, sorted(registry.builtin())):
        pairs = method["settings"].items()
        settings = ", ".join(f"`{name}={value}`" if " " not in value else f"`{name}`" for name, value in pairs)
        summary = " ".join(method["description"].split("\n\n")[0].split())
        papers = [f"[Paper](https://arxiv.org/abs/{number})" for number in re.findall(PAPER, method["description"])]
        kind = f"{', '.join(method['slots'])}; {', '.join(method['runs_on'])}"
        lines.append(f"| `{method['name']}` | {kind} | {settings} | {' '.join([summary, *papers[:1]])} |")
    table = "\n".join(lines)
    assert table in (REPOSITORY / "docs/methods.md").read_text(), f"docs/methods.md should hold:\n{table}"


def test_the_manuals_draft_table_opens(tmp_path):
    (tmp_path / "table.json").write_text(*blocks(REPOSITORY / "docs/formats.md", "json"))
    (table := mm.NGram().table).load(tmp_path / "table.json")
    assert table.followers((504, 2443)) == {2744: 3.5, 19000: 1}


@pytest.mark.parametrize("name", ["caption", "drop_in", "look_at_the_image", "check_each_sentence"])
def test_examples(name, workplace, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "cat.jpg"])
    runpy.run_path(str(REPOSITORY / "examples" / f"{name}.py"), run_name="__main__")
    assert len(capsys.readouterr().out.strip()) > 5
