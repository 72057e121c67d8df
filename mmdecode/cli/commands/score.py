from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags, scoring_flags


def command(
    benchmark: scoring_flags.Benchmark,
    answers: Annotated[
        list[str], Argument(metavar="ANSWERS...", help="Output of `run`, or another project's answers.")
    ],
    labels: scoring_flags.Labels = None,
    synonyms: scoring_flags.Synonyms = None,
    parser: scoring_flags.Parser = None,
    images: Annotated[str | None, Option(metavar="DIR", help="CLIPScore: the folder of the images.")] = None,
    clip_model: scoring_flags.ClipModel = None,
    device: flags.Device = None,
    partial: Annotated[bool, Option("--partial", help="Score what is there when answers are missing.")] = False,
    by_order: Annotated[bool, Option("--by-order", help="Pair answers with labels line by line, not by id.")] = False,
    id_field: scoring_flags.FieldName = None,
    image_field: scoring_flags.FieldName = None,
    prompt_field: scoring_flags.FieldName = None,
    label_field: scoring_flags.FieldName = None,
    answer_field: scoring_flags.FieldName = None,
    intervals: Annotated[bool, Option("--intervals/--no-intervals", help="Resample the photos for intervals.")] = True,
    table_format: scoring_flags.Format = "text",
    as_json: flags.Json = False,
) -> None:
    """Score answers on a hallucination benchmark."""
    from mmdecode.scoring import score

    scoring_flags.check_printing(table_format, as_json)
    scores = score(
        benchmark,
        answers,
        labels,
        synonyms=synonyms,
        parser=parser,
        images=images,
        clip_model=clip_model,
        device=device,
        partial=partial,
        by_order=by_order,
        id_field=id_field,
        image_field=image_field,
        prompt_field=prompt_field,
        label_field=label_field,
        answer_field=answer_field,
        intervals=intervals,
    )
    scoring_flags.print_result(scores, table_format, as_json)
