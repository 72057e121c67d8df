"""The flags that `draw` and `compare-pictures` share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mmdecode.defaults import DEFAULT_PAINTER
from mmdecode.errors import require

Prompts = Annotated[
    str | None, Option(metavar="FILE", help="A prompt on each line; or JSON or a table, with a record for each.")
]
Count = Annotated[int, Option("--count", "-n", min=1, metavar="N", help="Pictures of each prompt.")]
Guidance = Annotated[float | None, Option(metavar="X", help="1 is none. Default: the model's own.")]
NegativePrompt = Annotated[str | None, Option(metavar="TEXT", help="What guidance moves away from.")]
Size = Annotated[str | None, Option(metavar="WxH", help="In pixels, if the model has a choice.")]
Iterations = Annotated[int | None, Option(metavar="N", help="MAR: passes of the backbone. Default: 64.")]
Steps = Annotated[int | None, Option(metavar="N", help="MAR: denoising steps (100). A distilled student: 1 or 2 (2).")]
Vae = Annotated[str | None, Option(metavar="FILE", help="A checkpoint's autoencoder, if it is elsewhere.")]


def check_prompts(prompt: object, prompts: str | None, prompt_field: str | None, model: str) -> None:
    require(prompt is None or prompts is None, "Give a prompt or --prompts, not both.")
    require(prompt or prompts or model != DEFAULT_PAINTER, "Give a prompt, or a file of them with --prompts.")
    require(prompts or prompt_field is None, "--prompt-field names a column of --prompts.")
    require(not prompts or Path(prompts).expanduser().exists(), f"The file of prompts {prompts!r} does not exist.")
