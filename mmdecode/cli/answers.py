"""An answer in the terminal. Its text goes to stdout, and all that is said about it to stderr."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING

from mmdecode.cli.claims import ClaimPrinter, print_doubts
from mmdecode.utils.terminal import printable, visible

if TYPE_CHECKING:
    from mmdecode.api.answer import Answer, Stream

_SHOWN_CHOICES = 10


def print_text(stream: Stream) -> Answer:
    printer = ClaimPrinter()
    for piece in stream:
        printer.add(piece, stream.claims)
    print(flush=True)
    return stream.result()


def print_footer(answer: Answer) -> None:
    print_doubts(answer.claims or ())
    if answer.explanation:
        from mmdecode.cli.explanation import show_explanation

        show_explanation(answer.explanation)
    if answer.probabilities:
        ranked = sorted(answer.probabilities.items(), key=lambda pair: -pair[1])[:_SHOWN_CHOICES]
        listed = ", ".join(f"{visible(choice)} {probability:.1%}" for choice, probability in ranked)
        print(printable(f"[{listed}]"), file=sys.stderr)
    elif confidence := answer.unforced_confidence or answer.confidence:
        typical, least = math.exp(confidence.mean_logprob), math.exp(confidence.min_logprob)
        print(f"[token probability: typically {typical:.0%}, at least {least:.0%}]", file=sys.stderr)
    stats = answer.stats
    cut = "; cut off by --max-new-tokens, see --whole-sentences" if answer.truncated else ""
    print(
        f"[{stats.new_tokens} tokens in {stats.passes} passes, {stats.seconds:.1f} s, "
        f"first after {stats.first_token_seconds:.1f} s; {stats.runtime}{cut}]",
        file=sys.stderr,
    )
