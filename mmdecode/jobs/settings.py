"""What a run is told."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdecode.core.approximation import FastOptions
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL
from mmdecode.errors import require, unknown
from mmdecode.records import Fields
from mmdecode.utils.video.sampling import Sampling

if TYPE_CHECKING:
    from mmdecode.adapters.vision import VisionAdapter
    from mmdecode.api.vlm import VLM

PathLike = str | os.PathLike[str]

BACKENDS = ("auto", "local", "accelerate", "ray")


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    """A schema or a regex as the manifest records it, and as other processes are sent it."""
    from mmdecode.search.grammar import regex_text
    from mmdecode.search.schemas import schema_text

    return {
        name: write(options[name])
        for name, write in (("schema", schema_text), ("regex", regex_text))
        if name in options
    }


@dataclass(frozen=True)
class Settings:
    model: PathLike | VLM = DEFAULT_MODEL
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None

    images: PathLike | None = None  # the folder that image names start from; by default each input's own
    prompt: str | None = None  # asked in place of the records' own
    prompt_template: str | None = None
    id_field: str | None = None
    image_field: str | None = None
    prompt_field: str | None = None
    limit: int | None = None
    seed: int | None = 0

    batch_size: int = 16
    cache_mb: int = 1024  # for encoded images and their keys and values
    draft: bool | None = None  # by default in float32 only, where timings cannot change a token
    draft_table: PathLike | None = None
    backend: str = "auto"
    workers: int | None = None  # Ray's
    progress: bool = True

    options: dict[str, Any] = field(default_factory=dict)  # those of `VLM.ask`

    fast: bool = False
    encoder_precision: str | None = None
    decoder_precision: str | None = None

    audit: bool = False  # have the guards check the records' own answers, and write none
    answer_field: str | None = None

    learn: bool = False  # have the trained drafter go on learning from the answers
    save_drafter: PathLike | None = None

    def __post_init__(self) -> None:
        for name in ("limit", "batch_size", "cache_mb", "workers"):
            value = getattr(self, name)
            is_count = isinstance(value, int) and not isinstance(value, bool) and value > 0
            require(value is None or is_count, f"{name} must be a whole number above 0.")
        require(self.seed is None or isinstance(self.seed, int), f"seed must be a whole number, not {self.seed!r}.")
        Sampling(self.options.get("frames"), self.options.get("fps"))  # which checks them
        if self.backend not in BACKENDS:
            raise unknown("backend", self.backend, BACKENDS)
        require(
            self.workers is None or self.backend == "ray",
            "--workers counts Ray's workers, so it needs --backend ray. For accelerate, use its --num_processes.",
        )
        require(self.prompt is None or self.prompt_field is None, "Give --prompt or --prompt-field, not both.")
        require(self.audit or self.answer_field is None, "answer_field names captions to check. Add audit=True.")
        require(self.draft is not False or not self.draft_table, "--draft-table needs drafting. Leave out --no-draft.")
        if self.save_drafter is not None:
            require(self.learn, "--save-drafter saves what a drafter has learnt. Add --learn.")
            require(self.backend != "ray", "Ray's workers each learn by themselves, so no drafter can be saved.")
        if not self.named:
            require(
                hasattr(self.model, "ask"), "model must be a name, a folder, or what mm.load or mm.wrap has returned."
            )
            require(
                (self.revision, self.device, self.dtype) == (None, None, None),
                "revision, device and dtype are for loading a model, and this one is loaded already.",
            )
            require(
                self._asked == FastOptions(),
                "fast and the precisions are for loading a model, and this one is loaded. Give them to mm.wrap.",
            )
            require(self.backend != "ray", "Ray's workers load the model themselves. Give its name or folder.")

    @classmethod
    def of(cls, **given: Any) -> Settings:
        """From keywords. Those that are not named above are options of `VLM.ask`."""
        own = {item.name: given.pop(item.name) for item in fields(cls) if item.name in given and item.name != "options"}
        options = {name: value for name, value in given.items() if value is not None}
        if options.get("whole_sentences") is False:  # so that a run from before the option resumes
            del options["whole_sentences"]
        if options.keys() & {"schema", "regex"}:
            options |= _as_text(options)
        if "max_length" not in options:
            options.setdefault("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
        if "do_sample" not in options:
            options.setdefault("temperature", 0.0)
        return cls(**own, options=options)

    @property
    def named(self) -> bool:
        """Whether the model has yet to be loaded."""
        return isinstance(self.model, str | os.PathLike)

    @property
    def drafter_folder(self) -> Path | None:
        return None if self.save_drafter is None else Path(self.save_drafter).expanduser()

    @property
    def fields(self) -> Fields:
        return Fields(self.id_field, self.image_field, self.prompt_field, answer=self.answer_field, answers=self.audit)

    @property
    def _asked(self) -> FastOptions:
        return FastOptions(self.fast, self.encoder_precision, self.decoder_precision)

    @property
    def fast_options(self) -> dict[str, Any]:
        """Those that were given, here or when the model was loaded."""
        options = getattr(self.model, "fast_options", self._asked)
        return {name: value for name, value in asdict(options).items() if value}

    def prompter(self) -> VisionAdapter:
        """An adapter that can make the model's prompts. No weights are loaded for it."""
        from mmdecode.api.loading import without_weights

        if isinstance(self.model, str | os.PathLike):
            return without_weights(self.model, self.revision)
        return self.model.adapter

    def load(self, device: Any = None) -> VLM:
        from mmdecode.api import VLM, load

        if isinstance(self.model, VLM):
            return self.model
        hub: dict[str, Any] = {} if self.revision is None else {"revision": self.revision}
        return load(
            self.model, makes="text", device=self.device or device, dtype=self.dtype, **self.fast_options, **hub
        )
