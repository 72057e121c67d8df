"""What a fresh process imports, and what it does to the garbage collector."""

import subprocess
import sys

import pytest

from tests.support import batch

HEAVY = {"torch", "transformers", "huggingface_hub", "pyarrow"}
COMMAND = "import atexit, sys, mmdecode.cli as cli; atexit.register(lambda: print(*sys.modules)); cli.main()"


def last_line(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=batch.environment())
    return done.stdout.splitlines()[-1].split()


def test_importing_the_package_imports_no_dependency():
    imported = last_line("import sys, mmdecode; print(*sys.modules)")
    assert "mmdecode" in imported and not {*HEAVY, "numpy", "PIL", "typer"} & {*imported}


@pytest.mark.parametrize("arguments", ["--help", "ask --help", "run --help"])
def test_help_stays_light(arguments):
    imported = last_line(COMMAND, *arguments.split())
    assert "typer" in imported and not HEAVY & {*imported}


def test_a_command_imports_no_other():
    imported = last_line(COMMAND, "ask", "--help")
    assert [name for name in imported if name.startswith("mmdecode.cli.commands.")] == ["mmdecode.cli.commands.ask"]


@pytest.mark.parametrize(
    ("before", "expected"),
    [("", "False True True"), ("sys.modules['torch'] = sys", "True True False"), ("gc.disable()", "False False False")],
    ids=["own process", "torch is imported", "collector is off"],
)
def test_the_collector_is_paused_only_in_the_commands_own_process(before, expected):
    script = f"""
import gc, sys
from mmdecode.cli.imports import heavy_imports
frozen = gc.get_freeze_count()
{before}
with heavy_imports():
    during = gc.isenabled()
print(during, gc.isenabled(), gc.get_freeze_count() > frozen)
"""
    assert last_line(script) == expected.split()


def test_transformers_scans_its_models_once_and_finds_the_same():
    script = """
import hashlib, sys
from mmdecode import compat
import transformers.utils.import_utils as utils
scan, opened = getattr(utils, compat.MODEL_SCAN), []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
{}
from transformers import models
names = hashlib.sha256(repr(sorted(models.__all__)).encode()).hexdigest()
print(names, getattr(utils, compat.MODEL_SCAN) is scan, any(path.endswith("modeling_llava.py") for path in opened))
"""
    names, *_ = last_line(script.format(""))
    assert last_line(script.format("compat.import_transformers_with_one_scan()")) == [names, "True", "False"]
