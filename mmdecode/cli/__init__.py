"""The `mmdecode` command. Each file in `commands` is one command, and imports torch only once it runs."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from mmdecode.cli import commands
from mmdecode.cli.notes import printing_notes
from mmdecode.errors import MMDecodeError, shorten
from mmdecode.utils.terminal import printable
from mmdecode.version import __version__


def _version(asked: bool) -> None:
    if asked:
        print(f"mmdecode {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast, combinable decoding methods for vision-language models and image generators."""


def application(wanted: str | None = None) -> typer.Typer:
    """With the `wanted` command alone if there is one of that name, which spares importing the others."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    modules = {module.name.replace("_", "-"): module.name for module in pkgutil.iter_modules(commands.__path__)}
    for name, module in modules.items():
        if name == wanted or wanted not in modules:
            app.command(name)(import_module(f"{commands.__name__}.{module}").command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:2] == ["compare", "pictures"]:  # it has flags of its own, and so is a command of its own
        words[:2] = ["compare-pictures"]
    try:
        with printing_notes():
            application(words[0] if words else None)(words, prog_name="mmdecode")
    except (MMDecodeError, OSError) as error:
        print(f"Error: {printable(shorten(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, MMDecodeError) else 1)
