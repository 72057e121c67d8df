"""An intervention: make the answer's tokens attend more to the image.

    python examples/look_at_the_image.py cat.jpg

This is the attention half of PAI (Liu et al., ECCV 2024, arXiv 2407.21771).
"""

import sys
from dataclasses import dataclass

import mmdecode as mm


@dataclass(frozen=True)
class LookAtTheImage(mm.Intervention):
    alpha: float = 0.2

    edits_prompt = False  # so the image's keys and values can still be shared

    def layers(self, depth):
        return range(2, depth)

    def edit_scores(self, scores, site):  # [heads, queries, keys]
        if site.branch:  # a guide's branches stay as they are
            return scores
        return scores + self.alpha * scores.abs() * site.visual


if __name__ == "__main__":
    vlm, options = mm.load(), {"max_side": 512, "max_new_tokens": 60}
    print("Plain:", vlm.ask(sys.argv[1], **options))
    print("Looking:", vlm.ask(sys.argv[1], methods=[LookAtTheImage(), "ngram"], **options))
