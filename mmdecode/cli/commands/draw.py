import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from tqdm import tqdm
from typer import Argument, Option

from mmdecode.cli import drawing_flags, flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.defaults import DEFAULT_PAINTER
from mmdecode.jobs.picture_batch import draw_batch
from mmdecode.utils.pictures import check_target
from mmdecode.utils.terminal import printable


def command(
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="A text, or a class number or name; none if unconditional.")
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", metavar="DIR|FILE.png", help="A folder with an index; or the picture, or their sheet."
        ),
    ] = None,
    prompts: drawing_flags.Prompts = None,
    prompt_field: flags.Field = None,
    count: drawing_flags.Count = 1,
    model: flags.Model = DEFAULT_PAINTER,
    method: flags.Method = None,
    draft: Annotated[
        bool | None,
        Option(
            "--draft/--no-draft", help="Draft with jacobi. Default: in float32 only, where the picture is the same."
        ),
    ] = None,
    guidance: drawing_flags.Guidance = None,
    negative_prompt: drawing_flags.NegativePrompt = None,
    size: drawing_flags.Size = None,
    image: Annotated[str | None, Option(metavar="FILE", help="A picture to continue, or to fill in.")] = None,
    keep: Annotated[float | None, Option(metavar="X", help="The share of its top that stays. Default: 0.5.")] = None,
    mask: Annotated[str | None, Option(metavar="FILE", help="Or else: white where it is drawn anew.")] = None,
    temperature: flags.Temperature = 1.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    iterations: drawing_flags.Iterations = None,
    steps: drawing_flags.Steps = None,
    seed: flags.Seed = None,
    prompt_template: flags.PromptTemplate = None,
    limit: flags.Limit = None,
    batch_size: flags.BatchSize = 4,
    vae: drawing_flags.Vae = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: Annotated[bool, Option("--fast", help="VAR, NAR, LlamaGen: round the weights. Approximate.")] = False,
    compile: flags.Compile = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Generate pictures from a prompt, a class or a file of prompts. The same command resumes."""
    given = dict(locals())
    settings = {name: given[name] for name in given.keys() - {"prompt", "prompts", "method", "draft", "as_json"}}
    drawing_flags.check_prompts(prompt, prompts, prompt_field, model)
    is_one_picture = prompts is None and count == 1
    if is_one_picture and output is not None and not os.fspath(output).endswith(("/", os.sep)):
        check_target(Path(output).expanduser(), overwrite)
    with heavy_imports():
        import mmdecode.api  # noqa: F401

    report = _Report(as_json)
    try:
        drawn = draw_batch(
            prompts or [prompt],
            methods=method,
            draft="auto" if draft is None else draft,
            on_picture=report.add,
            **settings,
        )
    except KeyboardInterrupt:
        print("Stopped. The pictures so far are kept; the same command resumes.", file=sys.stderr)
        raise
    if drawn.output not in drawn.files:
        print(printable(str(drawn.output)), file=sys.stderr if as_json else sys.stdout)
    print(f"[{report.summary(len(drawn.files), drawn.resumed)}]", file=sys.stderr)


class _Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.tokens = self.passes = 0
        self.last: Any = None

    def add(self, file: Path, picture: Any) -> None:
        self.tokens += picture.stats.new_tokens
        self.passes += picture.stats.passes
        self.last = picture
        record = {"file": str(file), **picture.record(), "tokens": picture.tokens, "stats": dict(picture.stats)}
        tqdm.write(json.dumps(record) if self.as_json else printable(str(file)))

    def summary(self, total: int, resumed: int) -> str:
        parts = [f"{resumed:,} of {total:,} pictures were there already"] if resumed else []
        if self.last is not None:
            parts += [f"{self.tokens} tokens in {self.passes} passes", self.last.stats.runtime]
            parts += [f"seed {self.last.seed}"] if total == 1 else []
            parts += ["approximate"] if self.last.settings["approximate"] else []
        return "; ".join(parts)
