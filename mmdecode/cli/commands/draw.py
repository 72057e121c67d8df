import json
import os
import sys
from collections.abc import Iterator
from itertools import count as naturals
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.defaults import DEFAULT_PAINTER
from mmdecode.errors import require
from mmdecode.records.encoding import open_text
from mmdecode.utils.pictures import check_target, contact_sheet, save_png, tile
from mmdecode.utils.templates import fill
from mmdecode.utils.terminal import printable

MAX_PICTURES = 50_000
_MAX_FILE_BYTES = 2**26


def _read_prompts(path: Path) -> list[str]:
    require(path.is_file(), f"The file of prompts {str(path)!r} does not exist.")
    require(path.stat().st_size <= _MAX_FILE_BYTES, f"{str(path)!r} is past the limit of {_MAX_FILE_BYTES >> 20} MB.")
    with open_text(path) as lines:
        prompts = [line.strip() for line in lines if line.strip()]
    require(prompts, f"{str(path)!r} holds no prompts. Write one on each line.")
    return prompts


def _files(output: Path, total: int) -> list[Path]:
    """One per picture. If there are several, `output` itself is their contact sheet."""
    numbers = (str(number).zfill(len(str(total))) for number in range(1, total + 1))
    return [output] if total == 1 else [output.with_stem(f"{output.stem}-{number}") for number in numbers]


def _names(first: Path) -> Iterator[Path]:
    return (first.with_stem(f"{first.stem}_{number}") if number > 1 else first for number in naturals(1))


def command(
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="A text, or a class number or name; none if unconditional.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.png", help="With several pictures: their sheet, beside FILE-1.png, ..."),
    ] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="A text file with one prompt on each line.")] = None,
    count: Annotated[int, Option("--count", "-n", min=1, metavar="N", help="Pictures of each prompt.")] = 1,
    model: flags.Model = DEFAULT_PAINTER,
    method: flags.Method = None,
    draft: Annotated[
        bool | None,
        Option(
            "--draft/--no-draft", help="Draft with jacobi. Default: in float32 only, where the picture is the same."
        ),
    ] = None,
    guidance: Annotated[float | None, Option(metavar="X", help="1 is none. Default: the model's own.")] = None,
    negative_prompt: Annotated[str | None, Option(metavar="TEXT", help="What guidance moves away from.")] = None,
    size: Annotated[str | None, Option(metavar="WxH", help="In pixels, if the model has a choice.")] = None,
    temperature: flags.Temperature = 1.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    iterations: Annotated[int | None, Option(metavar="N", help="MAR: passes of the backbone. Default: 64.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="MAR: denoising steps. Default: 100.")] = None,
    seed: flags.Seed = None,
    prompt_template: flags.PromptTemplate = None,
    limit: flags.Limit = None,
    batch_size: flags.BatchSize = 4,
    vae: Annotated[str | None, Option(metavar="FILE", help="LlamaGen, MAR: the autoencoder, if elsewhere.")] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    compile: flags.Compile = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that exist.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Generate pictures from a prompt, a class or a file of prompts."""
    require(prompt is None or prompts is None, "Give a prompt or --prompts, not both.")
    require(prompt or prompts or model != DEFAULT_PAINTER, "Give a prompt, or a file of them with --prompts.")
    given = [prompt] if prompts is None else [*_read_prompts(prompts)[:limit]]
    wanted = [text and fill(prompt_template, text) for text in given]
    total = len(wanted) * count
    require(total <= MAX_PICTURES, f"That is {total:,} pictures, and the limit for one command is {MAX_PICTURES:,}.")
    if output is None:
        names = _names(Path("picture.png"))
        output = next(name for name in names if not any(map(os.path.lexists, [name, *_files(name, total)])))
    check_target(output := output.expanduser(), overwrite)
    for file in (files := _files(output, total)):
        check_target(file, overwrite)

    def vacant(file: Path) -> Path:
        """Another program may have taken the name while this picture was drawn."""
        return file if overwrite else next(name for name in _names(file) if not os.path.lexists(name))

    from tqdm import tqdm

    with heavy_imports():
        from mmdecode.api import load, specs

    methods = specs.resolve(method)
    painter = load(model, makes="image", device=device, dtype=dtype, **({"vae": vae} if vae else {}))
    pictures = painter.draw_each(
        wanted,
        count=count,
        seed=seed,
        progress=True,
        methods=methods,
        draft="auto" if draft is None else draft,
        guidance=guidance,
        negative_prompt=negative_prompt,
        size=size,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        iterations=iterations,
        steps=steps,
        batch_size=batch_size,
        compile=compile,
    )
    tiles, tokens, passes = {}, 0, 0
    for index, picture in pictures:
        picture.save(file := vacant(files[index]), overwrite)
        tiles[index], stats = tile(picture.image, total), picture.stats
        tokens, passes = tokens + stats.new_tokens, passes + stats.passes
        record = {"file": str(file), "prompt": picture.prompt, "seed": picture.seed, **picture.settings}
        details = {"tokens": picture.tokens, "stats": dict(stats)}
        tqdm.write(json.dumps(record | details) if as_json else printable(str(file)))
    if total > 1:
        captions = [f"{index + 1}: {wanted[index // count] or ''}".rstrip(": ") for index in range(total)]
        sheet = contact_sheet([tiles[index] for index in range(total)], captions)
        save_png(sheet, file := vacant(output), picture.settings, overwrite)
        print(printable(str(file)), file=sys.stderr if as_json else sys.stdout)
    notes = [
        stats.runtime,
        *[f"seed {picture.seed}"] * (total == 1),
        *["approximate"] * picture.settings["approximate"],
    ]
    print(f"[{tokens} tokens in {passes} passes; {'; '.join(notes)}]", file=sys.stderr)
