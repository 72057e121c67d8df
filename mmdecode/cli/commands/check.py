import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

from mmdecode.cli import flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.utils.images import open_image


def command(
    image: Annotated[str | None, Argument(metavar="[IMAGE]", help="Default: a simple drawing.")] = None,
    model: flags.Model = DEFAULT_MODEL,
    method: flags.Method = None,
    all_methods: Annotated[bool, Option("--all-methods", help="Also try each built-in method.")] = False,
    speed: Annotated[bool, Option("--speed/--no-speed", help="Measure time and peak memory.")] = True,
    max_new_tokens: flags.MaxNewTokens = 32,
    max_side: flags.MaxSide = 512,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    compile: flags.Compile = False,
    as_json: flags.Json = False,
) -> None:
    """Check a model on this device: agreement with stock generate, speed and memory."""
    opened = None if image is None else open_image(image)

    with heavy_imports():
        from mmdecode.checking import check

    report = check(
        model,
        opened,
        methods=method,
        all_methods=all_methods,
        speed=speed,
        max_new_tokens=max_new_tokens,
        max_side=max_side,
        device=device,
        dtype=dtype,
        compile=compile,
    )
    print(json.dumps({"ok": report.ok, **asdict(report)}) if as_json else report)
    raise Exit(0 if report.ok else 1)
