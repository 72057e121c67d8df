import json
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.cli.loading import load_model
from mmdecode.defaults import DEFAULT_MODEL, DETAILED_PROMPT, FEWEST_TO_CALIBRATE, MOST_TO_CALIBRATE
from mmdecode.errors import require
from mmdecode.records.folders import is_image_file, walk
from mmdecode.utils.images import open_image
from mmdecode.utils.terminal import printable

_WEAK = 0.7  # AUROC


def command(
    inputs: Annotated[list[str], Argument(metavar="PHOTOS...", help="Photos of varied scenes, or folders of them.")],
    limit: Annotated[
        int, Option(min=FEWEST_TO_CALIBRATE, max=MOST_TO_CALIBRATE, metavar="N", help="Use the first N photos.")
    ] = 16,
    prompt: Annotated[str, Option("--prompt", "-p", metavar="TEXT", help="Asks for a caption.")] = DETAILED_PROMPT,
    model: flags.Model = DEFAULT_MODEL,
    method: Annotated[str, Option("--method", "-m", metavar="SPEC", help="verify, with your settings.")] = "verify",
    max_side: flags.MaxSide = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    as_json: flags.Json = False,
) -> None:
    """Find verify's threshold for a model, from photos that need no labels."""
    photos = [photo for path in inputs for photo in _photos(path)][:limit]
    require(len(photos) >= FEWEST_TO_CALIBRATE, f"Calibration needs {FEWEST_TO_CALIBRATE} photos or more; 16 is good.")
    for photo in photos:
        open_image(photo)  # a bad one is refused before the model is loaded
    with heavy_imports():
        from mmdecode.api import specs
        from mmdecode.api.calibration import only_verify

    verify = only_verify(method)
    vlm = load_model(model, makes="text", device=device, dtype=dtype, fast=fast)
    found = vlm.calibrate(photos, prompt, method=verify, max_side=max_side)
    spec = f"verify:threshold={found.threshold}" if method == "verify" else specs.spec(found.method)
    if as_json:
        print(json.dumps({"method": spec, "threshold": found.threshold, "auroc": found.auroc, "denied": found.denied}))
    else:
        print(printable(spec))
        print(
            f"[{len(photos)} photos. It denies {found.denied:.0%} of the {len(found.named)} things that their captions "
            f"name, and tells those from other photos' things with an AUROC of {found.auroc:.2f}.]",
            file=sys.stderr,
        )
    if found.auroc < _WEAK:
        print("Warning: this model hardly tells them apart, so verify will remove true things too.", file=sys.stderr)


def _photos(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    return [str(file) for file in walk(Path(path)) if is_image_file(file)]
