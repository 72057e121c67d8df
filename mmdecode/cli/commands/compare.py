import json
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from mmdecode.cli import flags, scoring_flags
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, DEFAULT_PROMPT
from mmdecode.jobs.compare import GALLERY, compare
from mmdecode.jobs.settings import Settings
from mmdecode.scoring.tables import comparison_table
from mmdecode.utils.terminal import printable


def command(
    benchmark: scoring_flags.Benchmark,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Photos, folders of them, or files of questions.")],
    sets: Annotated[
        list[str],
        Option("--with", metavar="SPEC[+SPEC]", help="A set of methods and options, as vcd+temperature=1. Repeatable."),
    ],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="DIR", help="For the answers and report.html; or the report's own name."),
    ] = None,
    controls: Annotated[bool, Option("--controls/--no-controls", help="Add each method's controls.")] = True,
    saved_only: Annotated[bool, Option("--saved-only", help="Run nothing; compare the answers saved so far.")] = False,
    gallery: Annotated[int, Option(min=0, metavar="N", help="Photos to show in the report.")] = GALLERY,
    labels: scoring_flags.Labels = None,
    synonyms: scoring_flags.Synonyms = None,
    parser: scoring_flags.Parser = None,
    clip_model: scoring_flags.ClipModel = None,
    partial: Annotated[bool, Option("--partial", help="Allow inputs and labels that overlap only in part.")] = False,
    images: Annotated[
        str | None, Option(metavar="DIR", help="Where the images are. Default: beside each input.")
    ] = None,
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", metavar="TEXT", help=f"Asked of all. Default: a record's own, or: {DEFAULT_PROMPT}"),
    ] = None,
    prompt_template: flags.PromptTemplate = None,
    system: flags.System = None,
    id_field: scoring_flags.FieldName = None,
    image_field: scoring_flags.FieldName = None,
    prompt_field: scoring_flags.FieldName = None,
    label_field: scoring_flags.FieldName = None,
    limit: flags.Limit = None,
    model: flags.Model = DEFAULT_MODEL,
    revision: Annotated[str | None, Option(metavar="NAME", help="The model's branch, tag or commit.")] = None,
    methods: Annotated[
        list[str] | None, Option("--method", "-m", metavar="SPEC", help="A method for every set, the baseline too.")
    ] = None,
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
        int, Option(min=1, metavar="N", help="Memory for encoded images. Each set has half as much for cached prompts.")
    ] = Settings.cache_mb,
    draft: Annotated[
        bool | None,
        Option("--draft/--no-draft", help="Draft with ngram. Default: in float32, unless a set names a drafter."),
    ] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    encoder_precision: flags.EncoderPrecision = None,
    decoder_precision: flags.DecoderPrecision = None,
    as_json: flags.Json = False,
) -> None:
    """Compare methods on a benchmark, in a table and an HTML report. The same command resumes."""
    result = compare(**{name: value for name, value in locals().items() if name != "as_json"})
    if not result:  # under `accelerate launch`, the first process speaks for all
        return
    print(json.dumps(result, indent=2) if as_json else comparison_table(result))
    for line in (*(f"Note: {note}" for note in result["notes"]), f"Report: {result['report']}"):
        print(printable(line), file=sys.stderr)
    if result["failed"]:
        print(f"Error: {result['failed']:,} records failed; the same command tries them again.", file=sys.stderr)
        raise Exit(1)
