"""Time to the first token on SmolVLM-256M, from a photo's file, for the contenders of `dropping_quality`.

Those that change the encoder's work are timed from start to end, as is stock `generate`. The other droppers are
timed on encoded tiles, and the encoder's time from the same round is added. Rounds are appended to FOLDER.

    python -m benchmarks.dropping_time DATA FOLDER
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

import mmdecode as mm
from benchmarks.dropping_quality import CONTENDERS, DROPPERS, ONE_WORD, PLAIN, pope
from benchmarks.timing import interleave, machine
from mmdecode.api.vlm import VLM
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.utils.images import open_image

STOCK = "Stock generate"

_QUESTION = "Is there a person in the image?" + ONE_WORD
_READ_ENCODER = ("VisionZip", "MustDrop")
_TOKENS = 24


def stock(vlm: VLM, photo: Path, **options: Any) -> None:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
    text = vlm.processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = vlm.processor(text=text, images=[open_image(photo)], return_tensors="pt", **options)
    vlm.model.generate(**inputs.to(vlm.model.device), max_new_tokens=1, do_sample=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="each on another photo of 13 tiles")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    vlm, memory, path = mm.load(), EncoderCache(), given.folder / "times.jsonl"
    path.touch()
    photos = [photo for photo in pope(given.data / "coco") if Image.open(photo).size == (640, 480)]

    whole = {
        name: partial(vlm.ask, prompt=_QUESTION, max_new_tokens=1, **options)
        for name, options in CONTENDERS.items()
        if name not in DROPPERS and not name.startswith("Random")
    }
    fill = partial(vlm.ask, prompt=_QUESTION, max_new_tokens=1, memory=memory, **CONTENDERS[_READ_ENCODER[0]])
    length = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    encoded = {
        name: partial(vlm.ask, prompt=_QUESTION, memory=memory, **length, **CONTENDERS[name])
        for name in (PLAIN, *DROPPERS)
    }
    stock(vlm, photos[-1], size={"longest_edge": 512})
    vlm.ask(photos[-1], max_side=512, max_new_tokens=4)
    for photo in photos[len(path.read_text().splitlines()) : given.rounds]:
        runs = interleave({STOCK: partial(stock, vlm), **whole, _READ_ENCODER[0]: fill}, [photo])
        first = {name: seconds for name, ((seconds, _),) in runs.items()}
        stats = {name: own.stats for name, ((_, own),) in interleave(encoded, [photo]).items()}
        encoder = {name: first[name] - stats[name].first_token_seconds for name in (PLAIN, _READ_ENCODER[0])}
        for name in DROPPERS:
            first[name] = (
                stats[name].first_token_seconds + encoder[_READ_ENCODER[0] if name in _READ_ENCODER else PLAIN]
            )
        first["Random tiles 0.35"] = first["TileDrop 0.35"]
        later = {name: (own.seconds - own.first_token_seconds) / (_TOKENS - 1) for name, own in stats.items()}
        with path.open("a") as file:
            print(json.dumps({"machine": machine(), "first": first, "later": later}), file=file)


if __name__ == "__main__":
    main()
