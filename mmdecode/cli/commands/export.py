import json
from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags
from mmdecode.cli.notes import print_notes
from mmdecode.utils.terminal import counted, printable


def command(
    run: Annotated[str, Argument(metavar="RUN", help="The output of `mmdecode run`.")],
    to: Annotated[
        str | None, Option(metavar="FORMAT", help="sidecars, metadata, csv, parquet, coco or review. Default: by -o.")
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file; or a folder, for a training set with its own images."),
    ] = None,
    prefix: Annotated[str, Option(metavar="TEXT", help="Begins each caption of a training set.")] = "",
    images: Annotated[str | None, Option(metavar="DIR", help="Where the images are, if they have moved.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Answers on the review page. Default: 500.")] = None,
    partial: Annotated[bool, Option("--partial", help="Export what is there when answers are missing.")] = False,
    overwrite: flags.Overwrite = False,
    keep_existing: Annotated[bool, Option("--keep-existing", help="Leave the sidecars that exist.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Write a run's answers as a training set, a table, COCO results or a page to review."""
    from mmdecode.exporting import export

    rules = {"partial": partial, "overwrite": overwrite, "keep_existing": keep_existing}
    done = export(run, output, to=to, prefix=prefix, images=images, limit=limit, **rules)
    if as_json:
        print(json.dumps({"output": str(done.output), "records": done.records, "notes": done.notes}))
    else:
        print(printable(f"{done.output}: {counted(done.records, 'record')} exported."))
    print_notes(done.notes)
