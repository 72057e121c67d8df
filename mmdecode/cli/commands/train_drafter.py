import json
import math
from typing import Annotated, Literal

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.utils.terminal import printable


def command(
    images: Annotated[
        str, Argument(metavar="IMAGES", help="A folder of unlabelled images like those you will ask about.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The same command resumes into it.")],
    minutes: Annotated[float, Option(metavar="N", help="Time budget, collecting the answers included.")] = 60,
    epochs: Annotated[float, Option(metavar="N", help="Stop sooner, after this many passes over the answers.")] = 20,
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", metavar="TEXT", help="Repeatable. Default: twelve varied ones.")
    ] = None,
    visual: Annotated[Literal["raw", "pooled", "absent"], Option(help="How the drafter sees the image.")] = "raw",
    decoupled: Annotated[
        bool, Option("--decoupled/--eagle", help="MSD's inputs for visual tokens, or EAGLE's.")
    ] = True,
    vocabulary: Annotated[int, Option(min=1, metavar="N", help="Draft only the N most used tokens.")] = 8192,
    heads: Annotated[
        Literal["none", "medusa", "flash", "hydra"], Option(help="Draft several levels in one call, with such heads.")
    ] = "none",
    levels: Annotated[int, Option(min=2, max=8, metavar="N", help="How many levels the heads draft.")] = 4,
    sampled: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Of the answers to learn from, those at temperature 1.")
    ] = 0.5,
    model: flags.Model = DEFAULT_MODEL,
    method: flags.Method = None,
    max_new_tokens: flags.MaxNewTokens = 128,
    max_side: flags.MaxSide = None,
    batch_size: flags.BatchSize = 24,
    limit: flags.Limit = None,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    as_json: flags.Json = False,
) -> None:
    """Train an MSD drafter for a model, from its own answers about your images."""
    with heavy_imports():
        from mmdecode.training import train_drafter
        from mmdecode.training.prompts import ABOUT_IMAGES

    rate = train_drafter(
        images,
        output,
        model=model,
        methods=method,
        minutes=minutes,
        epochs=epochs,
        prompts=prompt or ABOUT_IMAGES,
        visual=visual,
        decoupled=decoupled,
        vocabulary=vocabulary,
        max_new_tokens=max_new_tokens,
        max_side=max_side,
        batch_size=batch_size,
        limit=limit,
        seed=seed or 0,
        heads=heads,
        levels=levels,
        sampled=sampled,
        device=device,
        dtype=dtype,
    )
    if not math.isnan(rate):  # only the main process validates
        summary = printable(f"{rate:.2f} tokens per pass on held-out images. Use it with: -m msd:path={output}")
        print(json.dumps({"path": output, "tokens_per_pass": rate}) if as_json else summary)
