from typing import Annotated

from typer import Argument

from mmdecode.cli import flags
from mmdecode.cli.conversation import Conversation
from mmdecode.cli.imports import heavy_imports
from mmdecode.cli.loading import load_model
from mmdecode.cli.media import default_model, open_all
from mmdecode.cli.options import read_options
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS


def command(
    images: Annotated[
        list[str] | None, Argument(metavar="FILE...", help="Images or videos for the first question.")
    ] = None,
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
    system: flags.System = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    encoder_precision: flags.EncoderPrecision = None,
    decoder_precision: flags.DecoderPrecision = None,
    compile: flags.Compile = False,
) -> None:
    """Talk about images and videos in the terminal. Each is encoded once."""
    opened = open_all(images or (), frames, fps)
    options = read_options(schema, choices, stop, logit_bias)

    with heavy_imports():
        from mmdecode.api import specs

    methods = specs.resolve(method)
    precisions = {"encoder_precision": encoder_precision, "decoder_precision": decoder_precision}
    vlm = load_model(model or default_model(opened), makes="text", device=device, dtype=dtype, fast=fast, **precisions)
    chat = vlm.chat(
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
        system=system,
        compile=compile,
        **options,
    )
    Conversation(chat, opened).run()
