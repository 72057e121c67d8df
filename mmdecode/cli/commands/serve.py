import sys
from typing import Annotated

from typer import Option

from mmdecode.cli import flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.cli.loading import load_model
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.errors import require
from mmdecode.server import ServerConfig, check_installed
from mmdecode.utils.terminal import printable


def command(
    model: flags.Model = DEFAULT_MODEL,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but this machine's own needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="MMDECODE_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="What clients call the model. Default: --model.")] = None,
    method: flags.Method = None,
    preset: Annotated[
        list[str] | None, Option(metavar="NAME=SPEC", help="Methods that clients ask for as a model. Repeatable.")
    ] = None,
    allow: Annotated[
        str | None, Option(metavar="A,B", help="The only methods that clients may name, or none. Presets stay open.")
    ] = None,
    draft: flags.Draft = None,
    max_new_tokens: flags.MaxNewTokens = ServerConfig.max_new_tokens,
    temperature: Annotated[
        float | None, Option(min=0, metavar="T", help="For requests that give none. Default: 1, as OpenAI's.")
    ] = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = None,
    max_side: flags.MaxSide = None,
    frames: flags.Frames = None,
    fps: flags.Fps = None,
    num_beams: flags.NumBeams = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    system: flags.System = None,
    batch_size: flags.BatchSize = ServerConfig.batch_size,
    cache_mb: flags.CacheMb = ServerConfig.cache_mb,
    max_queue: Annotated[int, Option(min=0, metavar="N", help="Requests that may wait.")] = ServerConfig.max_queue,
    max_body_mb: Annotated[int, Option(min=1, metavar="N", help="Largest request.")] = ServerConfig.max_body_mb,
    max_images: Annotated[int, Option(min=1, metavar="N", help="Per request.")] = ServerConfig.max_images,
    max_frames: Annotated[int, Option(min=1, metavar="N", help="Of a request's videos.")] = ServerConfig.max_frames,
    max_pixels: Annotated[int, Option(min=1, metavar="N", help="Of a request's images.")] = ServerConfig.max_pixels,
    drain_seconds: Annotated[
        float, Option(min=0, metavar="S", help="How long running requests may take after SIGTERM.")
    ] = ServerConfig.drain_seconds,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    encoder_precision: flags.EncoderPrecision = None,
    decoder_precision: flags.DecoderPrecision = None,
    compile: flags.Compile = False,
) -> None:
    """Serve a model behind OpenAI's API, with methods per request."""
    check_installed()
    from mmdecode.server.listening import Server, address, bind

    defaults = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "num_beams": num_beams}
    defaults |= {"repetition_penalty": repetition_penalty, "frames": frames, "fps": fps}
    config = ServerConfig(
        name=name or model,
        api_key=api_key,
        methods=method,
        presets=_presets(preset or []),
        allowed_methods=None if allow is None else _names(allow),
        options={**defaults, "system": system},
        draft="auto" if draft is None else draft,
        compile=compile,
        batch_size=batch_size,
        cache_mb=cache_mb,
        max_new_tokens=max_new_tokens,
        max_side=max_side,
        max_queue=max_queue,
        max_body_mb=max_body_mb,
        max_images=max_images,
        max_frames=max_frames,
        max_pixels=max_pixels,
        drain_seconds=drain_seconds,
    )
    with bind(host, port, config) as listener:
        with heavy_imports():
            from mmdecode.server.policy import MethodPolicy
            from mmdecode.server.service import Service

        MethodPolicy(name or model, config)  # a misspelt method is refused before the model is loaded
        precisions = {"encoder_precision": encoder_precision, "decoder_precision": decoder_precision}
        loaded = load_model(model, device=device, dtype=dtype, fast=fast, **precisions)
        server = Server(Service(loaded, config))
        listener.listen()
        print(printable(f"Serving {config.name} at {address(listener)}"), file=sys.stderr, flush=True)
        server.run([listener])


def _presets(given: list[str]) -> dict[str, str]:
    presets = {}
    for text in given:
        name, _, spec = (part.strip() for part in text.partition("="))
        require(name and spec, f"--preset takes a name and methods, as in guarded=vcd+verify; not {text!r}.")
        require(name not in presets, f"The preset {name!r} is given twice.")
        presets[name] = spec
    return presets


def _names(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip().lower()) not in ("", "none")]
