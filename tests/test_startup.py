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
