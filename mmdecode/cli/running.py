"""A batch run, and what the terminal is told of it."""

import json
import sys
from typing import Any

from typer import Exit

from mmdecode.jobs.running import run
from mmdecode.utils.terminal import counted, printable


def run_and_report(inputs: list[str], output: str, as_json: bool, **settings: Any) -> None:
    done = "checked" if settings.get("audit") else "answered"
    try:
        summary = run(inputs, output, **settings)
    except KeyboardInterrupt:
        print("Stopped. The answers so far are kept; the same command resumes.", file=sys.stderr)
        raise
    if summary.spare:
        return
    fresh = summary.records - summary.resumed - summary.failed
    if as_json:
        counts = {"records": summary.records, "answered": fresh, "resumed": summary.resumed, "failed": summary.failed}
        counts |= {"cut_off": summary.cut_off, "trimmed": summary.trimmed}
        print(json.dumps({"output": output, **counts, "seconds": round(summary.seconds, 3), "notes": summary.notes}))
    else:
        earlier = f", {summary.resumed:,} earlier" if summary.resumed else ""
        ends = {"cut off": summary.cut_off, "shortened to a whole sentence": summary.trimmed}
        ended = "".join(f"; {count:,} {how}" for how, count in ends.items() if count)
        print(
            printable(f"{output}: {fresh:,} of {summary.records:,} {done} in {summary.seconds:.1f} s{earlier}{ended}.")
        )
    if summary.cut_off:
        print(_about_cut_off(summary.cut_off, settings), file=sys.stderr)
    if summary.failed:
        first = next(line for line in summary if "error" in line)
        message = (
            f"Error: {summary.failed:,} of {summary.records:,} records failed; the same command tries them again. "
            f"The first is {first['source']}, line {first['line']}: {first['error']}"
        )
        print(printable(message), file=sys.stderr)
        raise Exit(1)


def _about_cut_off(count: int, settings: dict[str, Any]) -> str:
    is_free_text = not any(settings.get(name) for name in ("schema", "regex", "choices", "whole_sentences"))
    remedy = "with --whole-sentences, or with a" if is_free_text else "with a"
    return (
        f"{counted(count, 'answer')} ran out of tokens, and the output marks each as `truncated`. "
        f"Run again into a new output, {remedy} higher --max-new-tokens."
    )
