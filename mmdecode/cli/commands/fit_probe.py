import json
from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.jobs.probing import fit_probe
from mmdecode.utils.terminal import printable


def command(
    labelled: Annotated[
        str, Argument(metavar="INPUT", help="Questions with yes/no labels, or the output of `run` on such a file.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The probe, as JSON.")],
    images: Annotated[
        str | None, Option(metavar="DIR", help="Where the images are. Default: the run's, or beside the input.")
    ] = None,
    held_out: Annotated[float, Option(metavar="SHARE", help="Of the photos, on which it is scored.")] = 0.25,
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="Asked of all.")] = None,
    prompt_template: flags.PromptTemplate = None,
    system: flags.System = None,
    label_field: flags.Field = None,
    image_field: flags.Field = None,
    prompt_field: flags.Field = None,
    limit: flags.Limit = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help=f"Hub name or local folder. Default: the run's, or {DEFAULT_MODEL}.")
    ] = None,
    method: flags.Method = None,
    max_side: flags.MaxSide = None,
    batch_size: flags.BatchSize = 16,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    fast: flags.Fast = False,
    encoder_precision: flags.EncoderPrecision = None,
    decoder_precision: flags.DecoderPrecision = None,
    as_json: flags.Json = False,
) -> None:
    """Fit a first-token probe for a model, from labelled questions."""
    given = dict(locals())
    about = fit_probe(methods=method, **{name: given[name] for name in given.keys() - {"method", "as_json"}})
    if as_json:
        print(json.dumps({"path": output, **about}))
        return
    print(f"Fitted on {about['records']:,} records about {about['photos']:,} photos.")
    if scores := about["held_out"]:
        print(
            f"On {scores['records']:,} records about {scores['photos']:,} held-out photos: "
            f"accuracy {scores['accuracy']:.1%}, AUROC {scores['auroc']:.1%}."
        )
    elif held_out:
        print("There are too few photos to score it: both sides of the split need both classes.")
    print(printable(f"Use it with: -m probe:path={output}"))
