import os
import re
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from mmdecode.cli import flags, scoring_flags
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, DEFAULT_PROMPT
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.compare import GALLERY, compare
from mmdecode.jobs.compare_files import default_names
from mmdecode.jobs.settings import Settings
from mmdecode.utils.terminal import printable


def command(
    benchmark: scoring_flags.Benchmark,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT...]", help="Photos, folders of them, or files of questions. Optional without --with."),
    ] = None,
    sets: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="SPEC[+SPEC]",
            help="A set of methods and options, as vcd+temperature=1, or a sweep, as 'vcd:alpha={0.5,1}'. Repeatable.",
        ),
    ] = None,
    answers: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]FILE", help="Answers made elsewhere, as a set. Without --with, no model runs. Repeatable."
        ),
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="NAME", help="The set that differences are taken from. Default: the baseline.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N|A,B,...", help="Repeat the sets with N seeds from --seed on, or with these.")
    ] = None,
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
    by_order: Annotated[bool, Option("--by-order", help="Pair --answers with the questions line by line.")] = False,
    images: flags.Images = None,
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
    answer_field: scoring_flags.FieldName = None,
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
    stop: flags.Stop = None,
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
    table_format: scoring_flags.Format = "text",
    as_json: flags.Json = False,
) -> None:
    """Compare methods on a benchmark, in a table and an HTML report. The same command resumes.

    For an image generator, use `compare-pictures`.
    """
    arguments = {name: value for name, value in locals().items() if name not in ("as_json", "table_format")}
    scoring_flags.check_printing(table_format, as_json)
    require(sets or answers, "Give something to compare, as in --with vcd or --answers theirs.jsonl.")
    _refuse_expanded_sweeps(inputs or [])
    arguments |= {"inputs": inputs or None, "answers": _named(answers or []), "seeds": _seeds(seeds)}
    arguments["stop"] = stop or None
    result = compare(**arguments)
    if not result:  # under `accelerate launch`, the first process speaks for all
        return
    scoring_flags.print_result(result, table_format, as_json)
    print(printable(f"Report: {result['report']}"), file=sys.stderr)
    if result["failed"]:
        print(f"Error: {result['failed']:,} records failed; the same command tries them again.", file=sys.stderr)
        raise Exit(1)


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _refuse_expanded_sweeps(inputs: list[str]) -> None:
    """A shell turns a sweep without quotes into several words, and all but the first become inputs."""
    for word in inputs:
        require(
            _exists(word) or not re.search(r"(?:^|[:+])[\w-]+=", word),
            f"{word} does not exist. If it comes from a sweep, put that in quotes: --with 'vcd:alpha={{0.5,1}}'.",
        )


def _named(answers: list[str]) -> dict[str, list[str]]:
    """The files of each name, in the order given."""
    pairs = [*map(_name_and_file, answers)]
    unnamed = iter(default_names([file for name, file in pairs if not name]))
    named: dict[str, list[str]] = {}
    for given, file in pairs:
        name = given or next(unnamed)
        is_meant = name not in named or all(own for own, other in pairs if other in (file, *named[name]))
        require(is_meant, f"Two sets of answers are called {name!r}. Name them, as in --answers theirs={file}.")
        named.setdefault(name, []).append(file)
    return named


def _name_and_file(text: str) -> tuple[str, str]:
    """Both may hold a `=`, so the disk decides where the name ends."""
    readings = [("", text), *((text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text))]
    return next((reading for reading in readings if _exists(reading[1])), readings[-1])


def _seeds(text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    try:
        return [int(seed) for seed in text.removesuffix(",").split(",")] if "," in text else int(text)
    except ValueError:
        raise MMDecodeError(f"--seeds takes a count or a list such as 0,1,2, not {text!r}.") from None
