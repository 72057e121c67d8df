import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.cli.claims import ClaimPrinter, print_doubts
from mmdecode.cli.imports import heavy_imports
from mmdecode.cli.pictures import check_picture_path, save_picture
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, DEFAULT_PROMPT
from mmdecode.errors import require
from mmdecode.utils.images import open_image
from mmdecode.utils.templates import fill


def command(
    images: Annotated[list[str] | None, Argument(metavar="IMAGE...", help="All go into one prompt.")] = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help=f"Default: {DEFAULT_PROMPT}")] = None,
    model: flags.Model = DEFAULT_MODEL,
    method: flags.Method = None,
    draft: flags.Draft = None,
    max_new_tokens: flags.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = None,
    max_side: flags.MaxSide = None,
    num_beams: flags.NumBeams = None,
    repetition_penalty: flags.RepetitionPenalty = None,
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
        str | None, Option(metavar="FILE.png", help="Draw the patches that survived dropping, stage by stage.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Caption images or answer a question about them."""
    require(images or prompt, "Give an image, a prompt (-p), or both.")
    opened = [open_image(image) for image in images or ()]
    require(images or show_kept is None, "--show-kept needs an image.")
    target = None if show_kept is None else check_picture_path(show_kept, images)
    question = fill(prompt_template, DEFAULT_PROMPT if prompt is None else prompt)

    with heavy_imports():
        from mmdecode.api import load, specs

    methods = specs.resolve(method)
    precisions = {"encoder_precision": encoder_precision, "decoder_precision": decoder_precision}
    vlm = load(model, makes="text", device=device, dtype=dtype, fast=fast, **precisions)
    if vlm.fast_options:
        print(f"Running as: {vlm.approximation}.", file=sys.stderr)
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
        num_beams=num_beams,
        repetition_penalty=repetition_penalty,
        system=system,
        compile=compile,
        explain=explain,
        show_kept=target is not None,
    )
    printer = ClaimPrinter()
    for piece in stream:
        if not as_json:
            printer.add(piece, stream.claims)
    answer = stream.answer
    assert answer is not None
    if target and answer.kept:
        save_picture(answer.kept, target)
    if as_json:
        result = {"text": answer.text, "tokens": answer.tokens, "seed": answer.seed, "stats": dict(answer.stats)}
        if answer.explanation:
            result["explanation"] = [asdict(token) for token in answer.explanation]
        if answer.claims is not None:
            result["claims"] = [asdict(claim) for claim in answer.claims]
        print(json.dumps(result))
        return
    stats = answer.stats
    print(flush=True)
    print_doubts(answer.claims or ())
    if answer.explanation:
        from mmdecode.cli.explanation import show_explanation

        show_explanation(answer.explanation)
    cut = "; cut off by --max-new-tokens" if stats.finish_reason == "length" else ""
    print(
        f"[{stats.new_tokens} tokens in {stats.passes} passes, {stats.seconds:.1f} s, "
        f"first after {stats.first_token_seconds:.1f} s; {stats.runtime}{cut}]",
        file=sys.stderr,
    )
