import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

from mmdecode.cli import flags
from mmdecode.cli.answers import print_footer, print_text
from mmdecode.cli.imports import heavy_imports
from mmdecode.cli.loading import load_model
from mmdecode.cli.media import default_model, has_video, open_all
from mmdecode.cli.options import read_options
from mmdecode.cli.pictures import check_picture_path, save_picture
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_PROMPT, DEFAULT_VIDEO_PROMPT
from mmdecode.errors import require
from mmdecode.utils.plain import jsonable
from mmdecode.utils.templates import fill
from mmdecode.utils.video import VideoFile


def command(
    images: Annotated[
        list[str] | None, Argument(metavar="FILE...", help="Images or videos. All go into one prompt.")
    ] = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help=f"Default: {DEFAULT_PROMPT}")] = None,
    model: flags.ModelForMedia = None,
    method: flags.Method = None,
    draft: flags.Draft = None,
    max_new_tokens: flags.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = None,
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
    system: flags.System = None,
    prompt_template: flags.PromptTemplate = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    encoder_precision: flags.EncoderPrecision = None,
    decoder_precision: flags.DecoderPrecision = None,
    compile: flags.Compile = False,
    explain: Annotated[
        bool, Option("--explain", help="Show each token's probability, and where a guide overrode the model.")
    ] = False,
    show_kept: Annotated[
        str | None,
        Option(metavar="FILE.png", help="Draw the frames and patches that survived dropping, stage by stage."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Caption images or videos, or answer a question about them."""
    require(images or prompt, "Give an image, a prompt (-p), or both.")
    opened = open_all(images or (), frames, fps)
    is_sampled = frames is not None or fps is not None
    require(not is_sampled or any(isinstance(own, VideoFile) for own in opened), "--frames and --fps need a video.")
    require(images or show_kept is None, "--show-kept needs an image.")
    target = None if show_kept is None else check_picture_path(show_kept, images)
    usual = DEFAULT_VIDEO_PROMPT if has_video(opened) else DEFAULT_PROMPT
    question = fill(prompt_template, usual if prompt is None else prompt)
    options = read_options(schema, choices, stop, logit_bias)
    require(top_logprobs is None or as_json, "--top-logprobs needs --json. To read them in a terminal, use --explain.")

    with heavy_imports():
        from mmdecode.api import specs

    methods = specs.resolve(method)
    precisions = {"encoder_precision": encoder_precision, "decoder_precision": decoder_precision}
    vlm = load_model(model or default_model(opened), makes="text", device=device, dtype=dtype, fast=fast, **precisions)
    stream = vlm.stream(
        opened,
        question,
        methods=methods,
        draft="auto" if draft is None else draft,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        max_side=max_side,
        frames=frames,
        fps=fps,
        num_beams=num_beams,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
        min_new_tokens=min_new_tokens,
        min_p=min_p,
        length_penalty=length_penalty,
        whole_sentences=whole_sentences,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
        regex=regex,
        top_logprobs=top_logprobs,
        system=system,
        compile=compile,
        explain=explain,
        show_kept=target is not None,
        **options,
    )
    answer = stream.result() if as_json else print_text(stream)
    if target and answer.kept:
        save_picture(answer.kept, target)
    if as_json:
        result = {"text": answer.text, "tokens": answer.tokens, "seed": answer.seed, "stats": dict(answer.stats)}
        if answer.explanation:
            result["explanation"] = [asdict(token) for token in answer.explanation]
        print(json.dumps(jsonable(result | answer.details())))
    else:
        print_footer(answer)
    if answer.truncated and (schema or regex):
        print("Error: the answer ran out of tokens before it was whole. Raise --max-new-tokens.", file=sys.stderr)
        raise Exit(1)
