"""Captions a photo, and withholds the things that the model then denies: python examples/demo/caption.py [PHOTO]

cat.jpg is by Stefan van der Walt, under CC0. It is "Chelsea" of scikit-image's samples.
"""

import sys
from pathlib import Path

import mmdecode as mm

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = Path(__file__).with_name("cat.jpg")
PROMPT = "Describe this image in detail."
MAX_NEW_TOKENS = 160


def main(photo=PHOTO):
    print(f"Loading {MODEL}. The first run downloads 0.5 GB.", file=sys.stderr)
    vlm = mm.load(MODEL)
    print(f"Captioning {photo}\n", file=sys.stderr)
    stream = vlm.stream(photo, PROMPT, methods="verify", max_side=512, max_new_tokens=MAX_NEW_TOKENS)
    for sentence in stream:
        print(sentence, end="", flush=True)
    print(flush=True)

    stats, claims = stream.answer.stats, stream.answer.claims
    confirmed = ", ".join(dict.fromkeys(claim.thing for claim in claims if not claim.withheld))
    withheld = ", ".join(dict.fromkeys(claim.thing for claim in claims if claim.withheld))
    print(f"\nConfirmed: {confirmed or 'nothing'}. Withheld: {withheld or 'nothing'}.", file=sys.stderr)
    print(f"[{stats.new_tokens} tokens in {stats.seconds:.1f} s; {stats.runtime}]", file=sys.stderr)
    command = Path(sys.executable).with_name("mmdecode")
    print(f"For a photo of your own: {command} ask PHOTO -m verify --max-side 512", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:2])
