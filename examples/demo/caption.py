"""Captions a photo with VCD, sentence by sentence: python examples/demo/caption.py [PHOTO]

cat.jpg is by Stefan van der Walt, under CC0. It is "Chelsea" of scikit-image's samples.
"""

import re
import sys
from pathlib import Path

import mmdecode as mm

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = Path(__file__).with_name("cat.jpg")
PROMPT = "Describe this image in detail."
MAX_NEW_TOKENS = 160

# After a letter, so that the number of a list's item ends no sentence.
UP_TO_A_SENTENCE_END = re.compile(r".*[^\W\d][\"')*]*[.!?][\"')*]*(?=\s)", re.DOTALL)


def whole_sentences(pieces):
    """The text of `pieces`, each time that a sentence is complete. An unfinished last one is left out."""
    pending = ""
    for piece in pieces:
        pending += piece
        if complete := UP_TO_A_SENTENCE_END.match(pending):
            yield complete[0]
            pending = pending[complete.end() :]
    if complete := UP_TO_A_SENTENCE_END.match(pending + " "):
        yield complete[0]


def main(photo=PHOTO):
    print(f"Loading {MODEL}. The first run downloads 0.5 GB.", file=sys.stderr)
    vlm = mm.load(MODEL)
    print(f"Captioning {photo}\n", file=sys.stderr)
    stream = vlm.stream(photo, PROMPT, methods="vcd", seed=0, max_side=512, max_new_tokens=MAX_NEW_TOKENS)
    for sentence in whole_sentences(stream):
        print(sentence, end="", flush=True)
    print(flush=True)
    stats, command = stream.answer.stats, Path(sys.executable).with_name("mmdecode")
    print(f"\n[{stats.new_tokens} tokens in {stats.seconds:.1f} s; {stats.runtime}]", file=sys.stderr)
    print(f"For a photo of your own: {command} ask PHOTO -m vcd --max-side 512", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:2])
