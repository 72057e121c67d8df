"""What a check found, in a form to paste into a bug report."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from mmdecode.errors import UnsupportedError
from mmdecode.utils.terminal import printable


class Mismatch(Exception):
    """A check's expectation does not hold."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


@dataclass(frozen=True)
class Finding:
    name: str
    result: Literal["ok", "refused", "FAILED"]
    detail: str


@dataclass(frozen=True)
class Timing:
    name: str
    first_token_seconds: float  # medians over the runs
    seconds_per_token: float
    spread: float  # of the latter: the greatest less the least, as a share of the median
    peak_bytes: int | None


@dataclass
class Report:
    setting: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    timings: list[list[Timing]] = field(default_factory=list)  # in groups, each led by its baseline

    @property
    def ok(self) -> bool:
        return all(finding.result != "FAILED" for finding in self.findings)

    def attempt(self, name: str, test: Callable[[], str], optional: bool = False) -> None:
        """Note what `test` says, or how it fails. An `optional` one may be refused."""
        try:
            finding = Finding(name, "ok", test())
        except Mismatch as error:
            finding = Finding(name, "FAILED", str(error))
        except Exception as error:  # whatever went wrong is what the report is for
            refused = optional and isinstance(error, UnsupportedError)
            finding = Finding(name, "refused", str(error)) if refused else Finding(name, "FAILED", repr(error))
        self.findings.append(finding)

    def __str__(self) -> str:
        lines = [
            *(f"- {name}: {value}" for name, value in self.setting.items()),
            "",
            *_head("Check", "Result", "Detail"),
        ]
        lines += [_row(finding.name, finding.result, finding.detail) for finding in self.findings]
        for group in self.timings:
            lines += ["", *_head("", "First token, s", "Later tokens, ms", "Speed-up", "Peak memory, MiB")]
            for own in group:
                later = f"{1e3 * own.seconds_per_token:.1f}" + (f" (spread {own.spread:.0%})" if own.spread else "")
                gain = f"{group[0].seconds_per_token / own.seconds_per_token:.2f}x"
                peak = "" if own.peak_bytes is None else f"{own.peak_bytes / 2**20:,.0f}"
                lines.append(_row(own.name, f"{own.first_token_seconds:.2f}", later, gain, peak))
        return printable("\n".join(lines))


def _head(*titles: str) -> list[str]:
    return [_row(*titles), "|---" * len(titles) + "|"]


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"
