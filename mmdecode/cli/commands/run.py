from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.cli.options import read_options
from mmdecode.cli.previews import preview_and_report
from mmdecode.cli.running import run_and_report
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, DEFAULT_PROMPT
from mmdecode.errors import require
from mmdecode.jobs.previews import FIRST
from mmdecode.jobs.settings import Settings

_MOST_SHOWN = 20  # by --dry-run with --limit


def command(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Folders of images or videos; JSON, CSV, TSV, Excel or Parquet files."),
    ],
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="JSON lines, one per record.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the inputs, and show the first prompts. No weights are loaded.")
    ] = False,
    images: flags.Images = None,
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", metavar="TEXT", help=f"Asked of all. Default: a record's own, or: {DEFAULT_PROMPT}"),
    ] = None,
    prompt_template: flags.PromptTemplate = None,
    system: flags.System = None,
    id_field: flags.Field = None,
    image_field: flags.Field = None,
    prompt_field: flags.Field = None,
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
    frames: flags.Frames = None,
    fps: flags.Fps = None,
    num_beams: flags.NumBeams = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    no_repeat_ngram_size: flags.NoRepeatNgramSize = None,
    min_new_tokens: flags.MinNewTokens = None,
    min_p: flags.MinP = None,
    length_penalty: flags.LengthPenalty = None,
    whole_sentences: flags.WholeSentences = False,
    frequency_penalty: flags.FrequencyPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    logit_bias: flags.LogitBias = None,
    stop: flags.Stop = None,
    schema: flags.Schema = None,
    regex: flags.Regex = None,
    choices: flags.Choices = None,
    top_logprobs: flags.TopLogprobs = None,
    batch_size: flags.BatchSize = Settings.batch_size,
    cache_mb: flags.CacheMb = Settings.cache_mb,
    draft: flags.Draft = None,
    draft_table: Annotated[
        str | None, Option(metavar="FILE", help="Load the ngram table from here, and save it here.")
    ] = None,
    learn: Annotated[
        bool, Option("--learn", help="Have the msd drafter go on learning from the answers, in 5% of the time.")
    ] = False,
    save_drafter: Annotated[str | None, Option(metavar="DIR", help="Save here what it has learnt.")] = None,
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
    """Answer a folder of images or videos, or files of questions. The same command resumes."""
    given = dict(locals())
    settings = {name: given[name] for name in given.keys() - {"inputs", "output", "dry_run", "method", "as_json"}}
    settings |= read_options(schema, choices, stop, logit_bias)
    if dry_run:
        preview_and_report(
            inputs, as_json, first=min(limit, _MOST_SHOWN) if limit else FIRST, methods=method, **settings
        )
    else:
        require(output, "Name a file for the answers with --output, or give --dry-run.")
        run_and_report(inputs, str(output), as_json, methods=method, **settings)
