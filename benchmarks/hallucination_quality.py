"""CHAIR and POPE for the anti-hallucination methods, through `mm.compare`. The same command resumes.

    python -m benchmarks.hallucination_quality COCO_FOLDER STAGE -o DIR [--model NAME] [--calibrate]

The stages are `verify`, `sentences`, `chair` and `pope`.
The folder holds `images/`, COCO's annotations and POPE's files. Scores are on its reporting half. Whatever is fitted
or calibrated sees only the other. All sets of a stage share each photo's encoding.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import mmdecode as mm
from benchmarks.pope_questions import halves, questions
from mmdecode.defaults import DEFAULT_MODEL, DETAILED_PROMPT

SIDE = 512
ONE_WORD = "{prompt}\nAnswer the question using a single word or phrase."
SAMPLED = "temperature=0.8+top_p=0.9"
LEAD = "m3id+deco:alpha=0.2"  # the best of five guides' settings on the tuning half
GUIDES = ["vcd", "ritual", "deco", "dola", "icd", "revisit", "damro", "only", "pai", "vista"]
SETS = {
    "verify": ["verify", "verify:refill=0"],
    "sentences": ["whole_sentences=true"],
    "chair": [
        *("verify", f"verify+{LEAD}", LEAD, "m3id", *GUIDES, "pai:alpha=0.2", "code", "vdgd", "savcd"),
        *("opera", "num_beams=5", f"cntp+{SAMPLED}", SAMPLED),
    ],
    "pope": [*GUIDES, "iava", "mvp:length=48,path_length=4"],
}
_PER_PHOTO = 6  # questions in each of POPE's files
_EVERY = 7  # of the tuning photos, to calibrate on


def captioning(coco: Path, half: str, synonyms: Path | None) -> dict[str, Any]:
    photos = halves(coco)[half]
    options = {"labels": coco, "synonyms": synonyms, "prompt": DETAILED_PROMPT, "max_new_tokens": 160}
    return {"benchmark": "chair", "inputs": photos, **options}


def polling(coco: Path) -> dict[str, Any]:
    inputs = {"inputs": coco / "pope_adversarial.jsonl", "limit": _PER_PHOTO * len(halves(coco)["reporting"])}
    return {"benchmark": "pope", **inputs, "images": coco / "images", "prompt_template": ONE_WORD, "max_new_tokens": 4}


def fitted_probe(vlm: mm.VLM, coco: Path, folder: Path) -> mm.Probe:
    labelled, path = folder / "tuning-questions.jsonl", folder / "probe.json"
    if not path.exists():
        asked = questions(coco)
        records = (
            {"image": str(photo.resolve()), "question": question.text, "label": question.present}
            for photo in halves(coco)["tuning"]
            for question in asked[photo][:_PER_PHOTO]
        )
        labelled.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        mm.fit_probe(labelled, path, model=vlm, prompt_template=ONE_WORD, max_side=SIDE)
    return mm.Probe(str(path), opening="No.", otherwise="Yes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("stage", choices=SETS)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--half", choices=("reporting", "tuning"), default="reporting", help="for captions")
    parser.add_argument("--calibrate", action="store_true", help="add verify with a threshold from the tuning half")
    parser.add_argument("--only", action="append", help="a set to run in place of the stage's own")
    parser.add_argument("--synonyms", type=Path)
    given = parser.parse_args()

    vlm, folder = mm.load(given.model), given.output / given.stage
    folder.mkdir(parents=True, exist_ok=True)
    sets: dict[str, Any] = {spec: spec for spec in given.only or SETS[given.stage]}
    if given.calibrate:
        found = vlm.calibrate(halves(given.coco)["tuning"][::_EVERY], max_side=SIDE)
        sets[f"verify:threshold={found.threshold}"] = found.method
    if given.stage == "pope" and not given.only:
        sets["probe"] = fitted_probe(vlm, given.coco, folder)
    task = polling(given.coco) if given.stage == "pope" else captioning(given.coco, given.half, given.synonyms)
    common = {**task, "sets": sets, "output": folder, "model": vlm, "max_side": SIDE, "draft": False}

    # These sets are greedy, so the controls that sample are not run. Those that cost no run are added afterwards.
    mm.compare(**common, controls=False)
    print(mm.format_table(mm.compare(**common, saved_only=True), "markdown"))


if __name__ == "__main__":
    main()
