"""The file beside an output that says how its answers were made."""

from __future__ import annotations

import json
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdecode.core.notation import NO_KEY
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import common_prompt
from mmdecode.records.run_lines import manifest_path
from mmdecode.utils.files import atomic_write
from mmdecode.utils.plain import jsonable
from mmdecode.version import __version__

if TYPE_CHECKING:
    from mmdecode.jobs.keys import Recorded

FORMAT, VERSION = "mmdecode-run", 1
DECISIVE = ("weights", "dtype", "approximation")  # of the model
FRAME_BUDGET = "frame_budget"  # decisive too, in a run that has recorded one
RESUMABLE = "The answers so far are kept; the same command resumes."  # ends an error in writing

_PACKAGES = ("torch", "torchvision", "transformers", "tokenizers", "pillow", "numpy")
_ONLY_SPEED = ("runtime", "compile")
_HASH_ADVICE = (
    " What follows # stands for a method's code and all that it holds. If only a counter or a cache has changed,"
    " define key() on its class."
)


def describe(settings: Settings, methods: Sequence[str]) -> dict[str, Any]:
    """Everything besides the model that decides the answers. Batch size, device and workers do not."""
    described: dict[str, Any] = jsonable(
        {
            "methods": methods,
            "seed": settings.seed,
            "prompt": settings.prompt,
            "default_prompt": common_prompt(Settings()),
            "prompt_template": settings.prompt_template,
            **{name: getattr(settings, name) for name in ("id_field", "image_field", "prompt_field")},
            **settings.fast_options,
            **({"audit": True, "answer_field": settings.answer_field} if settings.audit else {}),
            **{name: value for name, value in sorted(settings.options.items()) if name not in _ONLY_SPEED},
        }
    )
    return described


def _only_hashes_differ(before: Any, now: Any) -> bool:
    outlines = [[str(key).rsplit("#", 1)[0] for key in keys or ()] for keys in (before, now)]
    return before != now and outlines[0] == outlines[1]


class Manifest:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = manifest_path(output)
        self.stored = self._read() if self.path.exists() else {}

    def _read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.path.read_bytes())
        except (OSError, ValueError):
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise MMDecodeError(f"{self.path} is damaged, or is not a run's manifest. Choose another output.")
        require(
            stored.get("version") == VERSION,
            f"{self.path} has version {stored.get('version')!r}, and this mmdecode reads version {VERSION}.",
        )
        kinds = {"settings": dict, "model": dict, "starts": list}
        require(all(isinstance(stored.get(name), kind) for name, kind in kinds.items()), f"{self.path} is damaged.")
        return stored

    def check_resumable(self, keys: Sequence[str]) -> None:
        for key in keys if self.stored else ():
            require(
                not key.endswith(NO_KEY),
                f"{self.output} cannot be resumed: {key.removesuffix(NO_KEY)} holds something that cannot be "
                "identified, such as a lock or an open file, so the saved answers may be another method's. "
                "Define key() on its class, or choose another output.",
            )

    def adopt(self, recorded: Recorded) -> None:
        """If version 0.1 stored only the outlines of these methods, take their keys on trust, and remember that."""
        settings = self.stored.get("settings", {})
        if settings.get("methods") == recorded.outlines != recorded.keys:
            self.stored = {**self.stored, "settings": {**settings, "methods": recorded.keys}, "unverified": True}

    @property
    def doubt(self) -> str | None:
        """Why the saved answers may not be those of the methods that the manifest names."""
        if self.stored.get("unverified"):
            cause = "it was begun by mmdecode 0.1, which recorded only their names and plain settings"
        elif any(str(key).endswith(NO_KEY) for key in self.stored.get("settings", {}).get("methods", ())):
            cause = "one of them has no key"
        else:
            return None
        return f"Cannot verify that these methods wrote {self.output}: {cause}. If they differ, choose another output."

    def check(self, section: str, now: Mapping[str, Any], decisive: Sequence[str] = ()) -> None:
        """Refuse any difference, or only one in the `decisive` fields if those are named."""
        before = self.stored.get(section, now)
        if all(before.get(name) == now.get(name) for name in decisive or {**before, **now}):
            return
        changes = [
            f"{name} was {json.dumps(before.get(name))} and is now {json.dumps(now.get(name))}"
            for name in {**before, **now}
            if before.get(name) != now.get(name)
        ]
        advice = _HASH_ADVICE if _only_hashes_differ(before.get("methods"), now.get("methods")) else ""
        raise MMDecodeError(
            f"{self.output} was made with {'another model' if section == 'model' else 'other settings'}: "
            f"{'; '.join(changes)}. Repeat the first command to resume, or choose another output.{advice}"
        )

    def write(
        self, described: Mapping[str, Any], model: Mapping[str, Any], start: Mapping[str, Any], parts: Path
    ) -> None:
        packages = {"mmdecode": __version__, "python": platform.python_version(), **{n: version(n) for n in _PACKAGES}}
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), **start, "packages": packages}
        self.stored = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.stored.get("model", model),
            "settings": described,
            "starts": [*self.stored.get("starts", ()), entry],
            **({"unverified": True} if self.stored.get("unverified") else {}),
        }
        with atomic_write(self.path, folder=parts, advice=RESUMABLE) as scratch:
            scratch.write_text(json.dumps(self.stored, indent=2) + "\n", encoding="utf-8")
