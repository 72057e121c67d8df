"""A batch run, and what the terminal is told of it."""

import json
import sys
from typing import Any

from typer import Exit

from mmdecode.jobs.running import run
from mmdecode.utils.terminal import printable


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
        print(json.dumps({"output": output, **counts, "seconds": round(summary.seconds, 3)}))
    else:
        earlier = f", {summary.resumed:,} earlier" if summary.resumed else ""
        print(printable(f"{output}: {fresh:,} of {summary.records:,} {done} in {summary.seconds:.1f} s{earlier}."))
    is_constrained = settings.get("schema") or settings.get("regex")
    if is_constrained and (cut := sum(bool(line.get("truncated")) for line in summary)):
        print(
            f"{cut:,} answers ran out of tokens before they were whole; their lines say `truncated`.", file=sys.stderr
        )
    if summary.failed:
        first = next(line for line in summary if "error" in line)
        message = (
            f"Error: {summary.failed:,} of {summary.records:,} records failed; the same command tries them again. "
            f"The first is {first['source']}, line {first['line']}: {first['error']}"
        )
        print(printable(message), file=sys.stderr)
        raise Exit(1)
