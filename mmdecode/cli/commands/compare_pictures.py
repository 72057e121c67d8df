import json
import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import drawing_flags, flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.cli.notes import print_notes
from mmdecode.defaults import DEFAULT_PAINTER
from mmdecode.errors import require
from mmdecode.jobs.picture_comparison import GALLERY, compare_pictures
from mmdecode.utils.terminal import printable


def command(
    prompt: Annotated[
        list[str] | None, Argument(metavar="[PROMPT...]", help="Texts or classes; none if unconditional.")
    ] = None,
    sets: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="SPEC[+SPEC]",
            help="A set of methods and options, as zipar or fast=true, or a sweep: 'zipar:window={8,16}'. Repeatable.",
        ),
    ] = None,
    output: Annotated[str, Option("--output", "-o", metavar="FILE.html", help="The sheet.")] = "pictures.html",
    prompts: drawing_flags.Prompts = None,
    prompt_field: flags.Field = None,
    count: drawing_flags.Count = 1,
    model: flags.Model = DEFAULT_PAINTER,
    guidance: drawing_flags.Guidance = None,
    negative_prompt: drawing_flags.NegativePrompt = None,
    size: drawing_flags.Size = None,
    temperature: flags.Temperature = 1.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    iterations: drawing_flags.Iterations = None,
    steps: drawing_flags.Steps = None,
    seed: flags.Seed = 0,
    prompt_template: flags.PromptTemplate = None,
    limit: flags.Limit = None,
    gallery: Annotated[int, Option(min=0, metavar="N", help="Pictures of each set to show.")] = GALLERY,
    vae: drawing_flags.Vae = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    as_json: flags.Json = False,
) -> None:
    """Draw the same prompts and seeds under several methods, as one HTML sheet. Also: compare pictures."""
    settings = {name: value for name, value in locals().items() if name not in ("prompt", "prompts", "as_json")}
    drawing_flags.check_prompts(prompt, prompts, prompt_field, model)
    for text in prompt or ():
        is_set = re.fullmatch(r"[\w+-]+(:\S*)?=\S+", text)  # an unquoted sweep comes apart in the shell
        require(not is_set, f"{text} is a set, not a prompt. Write --with before it, and put a sweep in quotes.")
        is_file = len(text) < 200 and "." in text and Path(text).is_file()
        require(not is_file, f"{text} is a file. To draw the prompts in it, write --prompts {text}.")
    with heavy_imports():
        from mmdecode.scoring.picture_sheet import table

    result = compare_pictures(prompts or prompt or [None], **settings)
    print(json.dumps(result, indent=2) if as_json else printable(table(result)))
    print_notes(result["notes"])
    print(printable(f"Sheet: {result['report']}"), file=sys.stderr)
