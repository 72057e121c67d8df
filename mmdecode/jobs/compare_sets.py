"""The sets of a comparison: those that were asked for, and the controls that they call for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, NamedTuple

from mmdecode.api import specs
from mmdecode.api.inputs import CUT_OFFS
from mmdecode.core.base import MethodBase, own_hook
from mmdecode.core.controls import Ablation, Control, CutOff, Sharpening
from mmdecode.core.method import Guide, Method
from mmdecode.core.notation import NO_KEY, outline
from mmdecode.errors import require
from mmdecode.jobs.keys import stored_key
from mmdecode.jobs.set_specs import Sets, parse_sets
from mmdecode.jobs.tasks import fingerprint
from mmdecode.speculative import NGram
from mmdecode.utils.video.sampling import overlaid

BASELINE = "baseline"
OPTIONS: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty", "length_penalty", "fps"), float),
    **dict.fromkeys(
        ("top_k", "num_beams", "max_side", "frames", "max_new_tokens", "min_new_tokens", "no_repeat_ngram_size"), int
    ),
    **dict.fromkeys(("system", "runtime"), str),
    "whole_sentences": bool,
}
_NEUTRAL = (("num_beams", 1), ("whole_sentences", False))
_SEARCH = ("temperature", "num_beams", *CUT_OFFS)


@dataclass
class Contender:
    name: str
    methods: list[Method]
    keys: list[str]  # the methods'
    options: dict[str, Any]  # all of them, the common ones included
    role: str = "method"
    controls: list[str] = field(default_factory=list)
    serial: int = 0  # tells apart the sets that look alike only because a method has no key

    def __post_init__(self) -> None:
        """One spelling for equal options, so that equal sets are run once."""
        options = {key: float(value) if OPTIONS.get(key) is float else value for key, value in self.options.items()}
        self.options = {key: value for key, value in sorted(options.items()) if (key, value) not in _NEUTRAL}

    @property
    def specs(self) -> list[str]:
        return [specs.spec(method) for method in self.methods]

    @property
    def identities(self) -> list[object]:
        """Its methods' keys. A method without one equals only itself."""
        pairs = zip(self.methods, self.keys, strict=True)
        return [id(method) if key.endswith(NO_KEY) else key for method, key in pairs]

    @property
    def samples(self) -> bool:
        temperature = self.options.get("temperature", self.options.get("do_sample"))
        return bool(temperature and self.options.get("do_sample", True))

    def equals(self, other: Contender) -> bool:
        return (self.identities, self.options) == (other.identities, other.options)

    def file_name(self, common: Contender) -> str:
        """The same for the same set, whatever it is called and whichever others it is compared with."""
        own = {key: self.options.get(key) for key in sorted({*self.options, *common.options})}
        own = {key: value for key, value in own.items() if value != common.options.get(key)}
        words = [method.name.lower() for method in self.methods] + [
            f"{key}-{value}" for key, value in own.items() if value is not None
        ]
        if not own and self.keys == common.keys:
            return f"{BASELINE}.jsonl"
        slug = re.sub(r"[^a-z0-9_.]+", "-", "-".join(words).lower())[:60]
        serial = f"-{self.serial + 1}" if self.serial else ""
        return f"{slug}-{fingerprint(self.keys, own)[:8]}{serial}.jsonl"

    def outlined(self) -> Contender:
        """As version 0.1 knew it, for finding the files that it wrote."""
        return replace(self, keys=[*map(outline, self.methods)], serial=0)


class _Wanted(NamedTuple):
    """A control, before the common methods and options are added."""

    name: str
    changes: dict[str, Any]
    ablations: Sequence[Ablation] = ()


def contenders(
    sets: Sets, common: Sequence[Method], options: Mapping[str, Any], controls: bool, imported: bool = False
) -> list[Contender]:
    """The baseline, the given sets, and then their controls. Equal sets that have different names share a file.

    With `imported` answers to compare it with, the baseline is enough.
    """
    lineup = _Lineup(common, options)
    asked = [(lineup.add_set(name, own, changes), own, changes) for name, own, changes in parse_sets(sets, OPTIONS)]
    differs = any(not contender.equals(lineup.baseline) for contender in lineup.found)
    require(differs or imported, "Give at least one set that differs from the baseline, as in --with vcd.")
    for contender, own, changes in asked if controls else ():
        for wanted in _controls(own, changes, contender.options):
            control = lineup.add_control(wanted)
            if not control.equals(contender) and control is not lineup.baseline:
                contender.controls = list(dict.fromkeys([*contender.controls, control.name]))
    return lineup.found


def greedy(chosen: Sequence[Contender]) -> Contender | None:
    """The baseline, if it decodes greedily; or else the set that differs from it only in doing so."""

    def rest(own: Contender) -> tuple[list[object], dict[str, Any]]:
        return own.identities, {key: value for key, value in own.options.items() if key not in _SEARCH}

    alike = (own for own in chosen if rest(own) == rest(chosen[0]))
    return next((own for own in alike if not own.samples and "num_beams" not in own.options), None)


def with_own_table(methods: Sequence[Method]) -> list[Method]:
    """A shared n-gram table would let a set profit from another's answers to the same question, or another seed's."""
    return [replace(method) if isinstance(method, NGram) else method for method in methods]


class _Lineup:
    def __init__(self, common: Sequence[Method], options: Mapping[str, Any]) -> None:
        self.common, self.options = common, options
        self._common_keys = [*map(stored_key, common)]
        self._by_effect: list[tuple[object, Contender]] = []
        self.baseline = self._make(BASELINE, [], {}, "baseline")
        self.found = [self.baseline]

    def add_set(self, name: str, own: Sequence[Method], changes: Mapping[str, Any]) -> Contender:
        """Every name gets a row."""
        new = self._make(name or BASELINE, own, changes, "method")
        return next((old for old in self.found if old.name == new.name and old.equals(new)), None) or self._append(new)

    def add_control(self, wanted: _Wanted) -> Contender:
        """A row that does the same already serves as the control."""
        new = self._make(wanted.name, [each.method for each in wanted.ablations], wanted.changes, "control")
        pairs = zip(wanted.ablations, new.identities[len(self.common) :], strict=True)
        effect = [identity if each.cut_off is None else CutOff(each.cut_off) for each, identity in pairs], new.options
        equal = (old for old in self.found if old.equals(new))
        alike = (old for other, old in self._by_effect if other == effect)
        control = next(chain(equal, alike), None) or self._append(new)
        self._by_effect.append((effect, control))
        return control

    def _make(self, name: str, own: Sequence[Method], changes: Mapping[str, Any], role: str) -> Contender:
        merged = overlaid(self.options, changes)
        if changes.get("temperature") == 0:
            merged = {key: value for key, value in merged.items() if key not in CUT_OFFS or key in changes}
        methods = with_own_table([*self.common, *own])
        return Contender(name, methods, [*self._common_keys, *map(stored_key, own)], merged, role)

    def _append(self, new: Contender) -> Contender:
        taken = {old.name for old in self.found}
        new.name = next(name for name in _spellings(new.name) if name not in taken)
        alike = [old for old in self.found if (old.keys, old.options) == (new.keys, new.options)]
        new.serial = next((old.serial for old in alike if old.equals(new)), len(alike))
        self.found.append(new)
        return new


def _spellings(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} #{number}" for number in count(2))


def _controls(methods: Sequence[Method], changes: Mapping[str, Any], options: Mapping[str, Any]) -> Iterator[_Wanted]:
    """What else could explain a set's gain (Yin et al., arXiv 2504.10020)."""
    rest = {key: value for key, value in changes.items() if key not in _SEARCH}
    suffix = "".join(f", {key}={value}" for key, value in rest.items())
    yield _Wanted(f"greedy{suffix}", {**rest, "temperature": 0.0, "num_beams": 1})
    width = next((method.beam_width for method in methods if method.beam_width), options.get("num_beams", 1))
    if width > 1:
        yield _Wanted(f"{width} beams{suffix}", {**changes, "num_beams": width})
    asked = [control for method in methods for control in _asked_by(method)]
    if asked or options.get("temperature") or any(isinstance(method, Guide) for method in methods):
        # A cut-off or a temperature changes nothing under greedy decoding, so these controls always sample.
        sampling = {**changes, "temperature": options.get("temperature") or 1.0, "num_beams": 1}
        yield from _sampled(asked, sampling, suffix)


def _asked_by(method: Method) -> list[Control]:
    hook = own_hook(method, "controls")
    asked = list(hook() if hook else MethodBase.controls(method))
    require(
        all(isinstance(control, Control) for control in asked),
        f"{method.name}.controls() must return Ablation, CutOff and Sharpening objects of mmdecode.core.controls.",
    )
    return asked


def _sampled(asked: Sequence[Control], sampling: dict[str, Any], suffix: str) -> Iterator[_Wanted]:
    temperature = sampling["temperature"]
    ending = f"T={temperature:g}{suffix}"
    yield _Wanted(f"sampling, {ending}", sampling)
    if ablations := [control for control in asked if isinstance(control, Ablation)]:
        label = " and ".join(dict.fromkeys(each.label for each in ablations))
        yield _Wanted(f"{label}, {'+'.join(each.name for each in ablations)}, {ending}", sampling, ablations)
    elif beta := max((control.beta for control in asked if isinstance(control, CutOff)), default=0):
        # No weight to set to 0, so the same tokens are cut off by min_p, which acts after the temperature.
        yield _Wanted(f"cut-off only, beta={beta:g}, {ending}", {**sampling, "min_p": beta ** (1 / temperature)})
    for sharper in (temperature / control.factor for control in asked if isinstance(control, Sharpening)):
        yield _Wanted(f"sampling, T={sharper:g}{suffix}", {**sampling, "temperature": sharper})
