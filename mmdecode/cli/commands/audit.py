import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.cli.claims import ClaimPrinter, print_doubts
from mmdecode.cli.imports import heavy_imports
from mmdecode.cli.loading import load_model
from mmdecode.cli.media import open_all
from mmdecode.cli.running import run_and_report
from mmdecode.defaults import DEFAULT_MODEL, MARK
from mmdecode.errors import require

_OF_THE_MODEL = ("device", "dtype", "fast")
_OF_FILES = ("images", "id_field", "image_field", "answer_field", "limit", "batch_size")


def command(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files of captions; or images, with --caption.")],
    caption: Annotated[str | None, Option(metavar="TEXT", help="One caption of the images that are named.")] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="JSON lines, with claims.")] = None,
    images: flags.Images = None,
    id_field: flags.Field = None,
    image_field: flags.Field = None,
    answer_field: flags.Field = None,
    limit: flags.Limit = None,
    model: flags.Model = DEFAULT_MODEL,
    method: Annotated[
        list[str] | None,
        Option("--method", "-m", metavar="SPEC", help=f"Default: {MARK}. Without mark, what is denied is taken out."),
    ] = None,
    max_side: flags.MaxSide = None,
    frames: flags.Frames = None,
    fps: flags.Fps = None,
    batch_size: Annotated[int | None, Option(min=1, metavar="N", help="Captions checked together.")] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    as_json: flags.Json = False,
) -> None:
    """Check the things that captions made elsewhere name. For files, the same command resumes."""
    given = dict(locals())
    loading = {name: given[name] for name in _OF_THE_MODEL}
    of_files = {name: given[name] for name in _OF_FILES if given[name] is not None}
    options: dict[str, Any] = {"methods": method or MARK, "max_side": max_side, "frames": frames, "fps": fps}
    if caption is None:
        require(output, "Give --output for files of captions, or --caption for an image.")
        run_and_report(inputs, str(output), as_json, audit=True, model=model, **loading, **of_files, **options)
        return
    unused = [f"--{name.replace('_', '-')}" for name in ("output", *_OF_FILES) if given[name] is not None]
    require(not unused, f"With --caption there is no file of captions. Leave out {' and '.join(unused)}.")
    opened = open_all(inputs, frames, fps)
    with heavy_imports():
        from mmdecode.api import specs

    options["methods"] = specs.resolve(options["methods"])
    answer = load_model(model, makes="text", **loading).audit(opened, caption, **options)
    claims = answer.claims or []
    if as_json:
        print(json.dumps({"text": answer.text, "claims": [asdict(claim) for claim in claims]}))
        return
    ClaimPrinter().add(f"{answer.text}\n", claims)
    print_doubts(claims)
