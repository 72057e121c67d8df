import json
import sys
from typing import Annotated

from typer import Argument, Option

from mmdecode.cli import flags, scoring_flags
from mmdecode.utils.terminal import printable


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
    as_json: flags.Json = False,
) -> None:
    """Score answers on a hallucination benchmark."""
    from mmdecode.scoring import score
    from mmdecode.scoring.tables import score_table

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
    )
    print(json.dumps(scores, indent=2) if as_json else score_table(scores))
    for note in scores["notes"]:
        print(f"Note: {printable(note)}", file=sys.stderr)
