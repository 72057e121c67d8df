"""The sets of a comparison: those that were asked for, and the controls that they call for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from itertools import count
from typing import Any

from mmdecode.api import specs
from mmdecode.core.method import Guide, Method
from mmdecode.errors import MMDecodeError, require, unknown
from mmdecode.jobs.tasks import fingerprint
from mmdecode.speculative import NGram

Part = str | Method | Mapping[str, Any]
Set = Part | Sequence[Part]
Sets = Set | Iterable[Set] | Mapping[str, Set]

BASELINE = "baseline"
OPTIONS: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty", "length_penalty"), float),
    **dict.fromkeys(
        ("top_k", "num_beams", "max_side", "max_new_tokens", "min_new_tokens", "no_repeat_ngram_size"), int
    ),
    **dict.fromkeys(("system", "runtime"), str),
}
_SAMPLING = ("top_k", "top_p", "min_p")
_OPTION = re.compile(r"\s*[\w-]+\s*=")


@dataclass
class Contender:
    name: str
    methods: list[Method]
    options: dict[str, Any]  # all of them, the common ones included
    role: str = "method"
    controls: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """One spelling for equal options, so that equal sets are run once."""
        options = {key: float(value) if OPTIONS.get(key) is float else value for key, value in self.options.items()}
        self.options = {key: value for key, value in sorted(options.items()) if (key, value) != ("num_beams", 1)}

    @property
    def specs(self) -> list[str]:
        return [specs.spec(method) for method in self.methods]

    def file_name(self, common: Contender) -> str:
        """The same for the same set, whatever it is called and whichever others it is compared with."""
        own = {key: self.options.get(key) for key in sorted({*self.options, *common.options})}
        own = {key: value for key, value in own.items() if value != common.options.get(key)}
        words = [method.name.lower() for method in self.methods] + [
            f"{key}-{value}" for key, value in own.items() if value is not None
        ]
        if not own and self.specs == common.specs:
            return f"{BASELINE}.jsonl"
        slug = re.sub(r"[^a-z0-9_.]+", "-", "-".join(words).lower())[:60]
        return f"{slug}-{fingerprint(self.specs, own)[:8]}.jsonl"


def contenders(sets: Sets, common: Sequence[Method], options: Mapping[str, Any], controls: bool) -> list[Contender]:
    """The baseline, the given sets, and then their controls."""

    def make(name: str, own: Sequence[Method], changes: Mapping[str, Any], role: str) -> Contender:
        merged = {**options, **changes}
        if changes.get("temperature") == 0:
            merged = {key: value for key, value in merged.items() if key not in _SAMPLING or key in changes}
        # Each set gets an n-gram table of its own, or it would profit from the others' answers to the same question.
        methods = [replace(method) if isinstance(method, NGram) else method for method in (*common, *own)]
        return Contender(name, methods, merged, role)

    found = [make(BASELINE, [], {}, "baseline")]

    def add(new: Contender) -> Contender:
        same = next((old for old in found if _identity(old) == _identity(new)), None)
        if same is None:
            taken = {old.name for old in found}
            new.name = next(name for name in _spellings(new.name) if name not in taken)
            found.append(new)
        return same or new

    asked = [(add(make(name, own, changes, "method")), own, changes) for name, own, changes in _parse(sets)]
    require(len(found) > 1, "Give at least one set that differs from the baseline, as in --with vcd.")
    for contender, own, changes in asked if controls else ():
        for name, kept, altered in _controls(own, changes, contender.options):
            control = add(make(name, kept, altered, "control"))
            if control is not contender and control is not found[0] and control.name not in contender.controls:
                contender.controls.append(control.name)
    return found


def _spellings(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} #{number}" for number in count(2))


def _identity(contender: Contender) -> object:
    """With alpha at 0, all that is left of a contrast is its cut-off."""

    def name(method: Any) -> object:
        if isinstance(method, Guide) and hasattr(method, "beta") and getattr(method, "alpha", None) == 0:
            return "cut-off", method.beta
        return specs.spec(method)

    return list(map(name, contender.methods)), contender.options


def _controls(
    methods: Sequence[Method], changes: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[tuple[str, list[Method], dict[str, Any]]]:
    """What else could explain a set's gain (Yin et al., arXiv 2504.10020), as names, methods and options."""
    search = ("temperature", "num_beams", *_SAMPLING)
    rest = {key: value for key, value in changes.items() if key not in search}
    suffix = "".join(f", {key}={value}" for key, value in rest.items())
    yield f"greedy{suffix}", [], {**rest, "temperature": 0.0, "num_beams": 1}
    width = next((method.beam_width for method in methods if method.beam_width), options.get("num_beams", 1))
    if width > 1:
        yield f"{width} beams{suffix}", [], {**changes, "num_beams": width}
    guides = [method for method in methods if isinstance(method, Guide)]
    if not guides and not options.get("temperature"):
        return
    # A cut-off or a temperature changes nothing under greedy decoding, so these controls always sample.
    temperature = options.get("temperature") or 1.0
    sampling = {**changes, "temperature": temperature, "num_beams": 1}
    yield f"sampling, T={temperature:g}{suffix}", [], sampling
    weighted: list[Any] = [guide for guide in guides if is_dataclass(guide) and getattr(guide, "alpha", None)]
    if weighted:
        name = "+".join(f"{guide.name.lower()}:alpha=0" for guide in weighted)
        yield (
            f"cut-off only, {name}, T={temperature:g}{suffix}",
            [replace(guide, alpha=0.0) for guide in weighted],
            sampling,
        )
    elif beta := max((getattr(guide, "beta", 0) for guide in guides if not hasattr(guide, "alpha")), default=0):
        # No weight to set to 0, so the same tokens are cut off by min_p, which acts after the temperature.
        yield (
            f"cut-off only, beta={beta:g}, T={temperature:g}{suffix}",
            [],
            {**sampling, "min_p": beta ** (1 / temperature)},
        )
    for guide in weighted:
        if guide.name == "RITUAL":  # if the transform changed nothing, it would only sharpen the scores
            sharper = temperature / (1 + guide.alpha)
            yield f"sampling, T={sharper:g}{suffix}", [], {**sampling, "temperature": sharper}


def _parse(sets: Sets) -> Iterator[tuple[str, list[Method], dict[str, Any]]]:
    listed: Any = [sets] if isinstance(sets, str | Method) else sets or ()
    for given, parts in listed.items() if isinstance(listed, Mapping) else ((None, parts) for parts in listed):
        names, methods, options = [], [], {}
        for part in parts if isinstance(parts, list | tuple) else [parts]:
            for piece in re.split(r"\+(?=\s*[A-Za-z])", part) if isinstance(part, str) else [part]:
                if isinstance(piece, Mapping) or (isinstance(piece, str) and _OPTION.match(piece)):
                    own = dict(_options(piece))
                    options.update(own)
                    names += [
                        f"{key}={value:g}" if type(value) is float else f"{key}={value}" for key, value in own.items()
                    ]
                elif piece not in (None, "", BASELINE, "none", "plain"):
                    (method,) = specs.resolve([piece])
                    methods.append(method)
                    names.append(piece.strip() if isinstance(piece, str) else _short(method))
        yield str(given or "+".join(names)), methods, options


def _options(piece: str | Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    pairs = (
        (part.partition("=")[::2] for part in re.split(r",(?=\s*[\w-]+\s*=)", piece))
        if isinstance(piece, str)
        else piece.items()
    )
    for name, value in pairs:
        key = name.strip().replace("-", "_")
        if key not in OPTIONS:
            raise unknown("option of a set", key, OPTIONS)
        try:
            yield key, OPTIONS[key](str(value).strip())
        except ValueError:
            raise MMDecodeError(f"{key} must be of type {OPTIONS[key].__name__}, not {value!r}.") from None


def _short(method: Method) -> str:
    """A method's spec, without the settings that are at their defaults."""
    values = {item.name: getattr(method, item.name) for item in specs.settings(type(method))}
    changed = [item.name for item in specs.settings(type(method)) if values[item.name] != item.default]
    return method.name.lower() + ":" * bool(changed) + ",".join(f"{key}={specs.show(values[key])}" for key in changed)
