import json
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from mmdecode.cli import flags
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, DEFAULT_PROMPT
from mmdecode.jobs.running import run
from mmdecode.jobs.settings import Settings
from mmdecode.utils.terminal import printable

Field = Annotated[str | None, Option(metavar="NAME", help="Default: found by its usual names.")]


def command(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Folders of images; JSON, JSON lines, CSV, TSV or Parquet files.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="JSON lines, one per record.")],
    images: Annotated[
        str | None, Option(metavar="DIR", help="Where the images are. Default: beside each input.")
    ] = None,
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", metavar="TEXT", help=f"Asked of all. Default: a record's own, or: {DEFAULT_PROMPT}"),
    ] = None,
    prompt_template: flags.PromptTemplate = None,
    system: flags.System = None,
    id_field: Field = None,
    image_field: Field = None,
    prompt_field: Field = None,
    limit: flags.Limit = None,
    model: flags.Model = DEFAULT_MODEL,
    revision: Annotated[str | None, Option(metavar="NAME", help="The model's branch, tag or commit.")] = None,
    method: flags.Method = None,
    max_new_tokens: flags.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = 0,
    max_side: flags.MaxSide = None,
    num_beams: flags.NumBeams = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    batch_size: flags.BatchSize = Settings.batch_size,
    cache_mb: Annotated[
        int, Option(min=1, metavar="N", help="Memory for encoded images and cached prompts.")
    ] = Settings.cache_mb,
    draft: flags.Draft = None,
    draft_table: Annotated[
        str | None, Option(metavar="FILE", help="Load the ngram table from here, and save it here.")
    ] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    encoder_precision: flags.EncoderPrecision = None,
    decoder_precision: flags.DecoderPrecision = None,
    compile: flags.Compile = False,
    backend: Annotated[
        str, Option(metavar="NAME", help="local, accelerate or ray. auto notices `accelerate launch`.")
    ] = Settings.backend,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Ray's workers. Default: one per GPU.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Answer a folder of images or files of questions. The same command resumes."""
    given = dict(locals())
    settings = {name: given[name] for name in given.keys() - {"inputs", "output", "method", "as_json"}}
    try:
        summary = run(inputs, output, methods=method, **settings)
    except KeyboardInterrupt:
        print("Stopped. The answers so far are kept; the same command resumes.", file=sys.stderr)
        raise
    if summary.spare:
        return
    fresh = summary.records - summary.resumed - summary.failed
    if as_json:
        counts = {"records": summary.records, "answered": fresh, "resumed": summary.resumed, "failed": summary.failed}
        print(json.dumps({"output": output, **counts, "seconds": round(summary.seconds, 3)}))
    else:
        earlier = f", {summary.resumed:,} earlier" if summary.resumed else ""
        print(printable(f"{output}: {fresh:,} of {summary.records:,} answered in {summary.seconds:.1f} s{earlier}."))
    if summary.failed:
        first = next(line for line in summary if "error" in line)
        message = (
            f"Error: {summary.failed:,} of {summary.records:,} records failed; the same command tries them again. "
            f"The first is {first['source']}, line {first['line']}: {first['error']}"
        )
        print(printable(message), file=sys.stderr)
        raise Exit(1)
