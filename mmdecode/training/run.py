"""`train_drafter`: collect the target's answers, then fit the drafter to them, within a budget of time."""

from __future__ import annotations

import math
import os
import random
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch
from accelerate import Accelerator
from PIL import Image
from tqdm import tqdm

from mmdecode import compat
from mmdecode.api import VLM, load, specs
from mmdecode.api.call import Call
from mmdecode.core import noise
from mmdecode.core.base import key_of
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.method import Drafter, Guide, Method
from mmdecode.core.prompt import digest
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.errors import ImageError, UnsupportedError, require
from mmdecode.speculative.checkpoint import Checkpoint, signature
from mmdecode.speculative.heads import HeadsKind
from mmdecode.speculative.msd import MSD
from mmdecode.speculative.network import MAX_LEVELS, Network, Shape, VisualMode
from mmdecode.training.objective import Objective, frequent_tokens, token_counts
from mmdecode.training.progress import Progress
from mmdecode.training.prompts import ABOUT_IMAGES, TEXT_ONLY
from mmdecode.training.samples import Recorder, Sample, load_shard, save_shard
from mmdecode.training.standardising import Standardiser
from mmdecode.utils.images import open_image
from mmdecode.utils.terminal import printable

_COLLECTING = 0.45  # most of the time that collecting may take
_IMAGES_PER_SHARD = 4
_HELD_OUT = 4  # images
_TEXT_UNTIL, _RAMP_UNTIL = 0.02, 0.15  # shares of the training: text alone, then a ramp to images alone
_UNROLL_FROM = 0.6  # the same, for learning from its own output too
_BATCH = 8
_CHECKPOINTS = 8


def train_drafter(
    images: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    model: str | VLM = DEFAULT_MODEL,
    methods: specs.Methods = None,
    minutes: float = 60,
    epochs: float = 20,
    prompts: Sequence[str] = ABOUT_IMAGES,
    visual: VisualMode = "raw",
    decoupled: bool = True,
    vocabulary: int = 8192,
    max_new_tokens: int = 128,
    max_side: int | None = None,
    batch_size: int = 24,
    limit: int | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    heads: HeadsKind = "none",
    levels: int = 4,
    sampled: float = 0.5,
) -> float:
    """Train an MSD drafter on a folder of unlabelled images, and return its validation tokens per pass.

    It ends after `minutes`, collecting included, or after `epochs`. Calling it again resumes. `heads` may be
    "medusa", "flash" or "hydra", which draft `levels` in one call. `sampled` is the share of the answers to learn from
    that are drawn at temperature 1.
    """
    require(minutes > 0 and epochs > 0 and vocabulary > 0, "minutes, epochs and vocabulary must be above 0.")
    require(visual in get_args(VisualMode), "visual must be raw, pooled or absent.")
    require(heads in get_args(HeadsKind), "heads must be none, medusa, flash or hydra.")
    require(levels in range(2, MAX_LEVELS + 1), f"levels must be from 2 to {MAX_LEVELS}.")
    require(0 <= sampled <= 1, "sampled is a share, from 0 to 1.")
    require(prompts and not isinstance(prompts, str), "prompts must be a list of at least one prompt.")
    require(Path(images).is_dir(), f"{os.fspath(images)!r} is not a folder of images.")
    kinds = Image.registered_extensions()
    paths = sorted(path for path in Path(images).rglob("[!.]*") if kinds.get(path.suffix.lower()) in Image.OPEN)
    random.Random(seed).shuffle(paths)
    paths = paths[:limit]
    require(len(paths) >= 2, f"Training needs at least 2 images, and {os.fspath(images)!r} has {len(paths)}.")
    listed = specs.resolve(methods)
    require(
        not any(isinstance(item, Drafter) for item in listed), "Train with guides and droppers, not with a drafter."
    )

    settings = {
        "model": model if isinstance(model, str) else model.model.name_or_path,
        "methods": [specs.spec(item) for item in listed],
        "method_keys": [key_of(item) for item in listed],
        "images": digest([path.name for path in paths]).hex(),
        "prompts": list(prompts),
        "visual": visual,
        "decoupled": decoupled,
        "vocabulary": vocabulary,
        "max_new_tokens": max_new_tokens,
        "max_side": max_side,
        "seed": seed,
        "heads": heads,
        "levels": levels,
        "sampled": sampled,
    }
    accelerator = Accelerator(cpu=device == "cpu")
    progress = Progress(Path(output), settings, accelerator.is_main_process)
    place = device or str(accelerator.device)
    # Answers about a roughly encoded image are as good to learn from, and there is time for more of them.
    vlm = (
        load(model, device=place, dtype=dtype, makes="text", encoder_precision="auto")
        if isinstance(model, str)
        else model
    )
    if not vlm.adapter.embeds_prompts:
        raise UnsupportedError("A drafter reads the images' embeddings, so its model needs an adapter. Use NGram.")
    accelerator.wait_for_everyone()
    progress.save()
    accelerator.wait_for_everyone()
    options = {"max_new_tokens": max_new_tokens, "max_side": max_side, "batch_size": batch_size}
    run = _Run(vlm, listed, options, Path(output), progress, accelerator, 60 * minutes)
    held_out = min(_HELD_OUT, len(paths) // 2)
    return run.fit(run.collect(paths[held_out:]), paths[:held_out], epochs)


@dataclass
class _Run:
    vlm: VLM
    methods: list[Method]
    options: dict[str, Any]
    output: Path
    progress: Progress
    accelerator: Accelerator
    budget: float  # seconds

    @property
    def settings(self) -> dict[str, Any]:
        return self.progress.state["settings"]

    @property
    def _is_first_version(self) -> bool:
        """A run that was begun by release 0.1 has weights and moments that suit only its way of training."""
        return bool(self.progress.state["version"] == 1)

    def _bar(self, title: str, **options: Any) -> Any:
        return tqdm(desc=title, disable=not self.accelerator.is_main_process, mininterval=1, **options)

    def _answer(
        self, asking: Call, questions: Sequence[tuple[Path | None, Sequence[str]]], sampled: float = 0.0
    ) -> list[Any]:
        sampling, requests = asking.varied({"temperature": 1.0} if sampled else {}), []
        for path, prompts in questions:
            try:
                image = path and open_image(path)
            except ImageError as error:
                tqdm.write(f"Skipped: {printable(str(error))}", sys.stderr)
                continue
            seed = noise.derive(self.settings["seed"], path.name if path else "")
            draws = random.Random(seed)
            for number, prompt in enumerate(prompts):
                inputs = sampling if draws.random() < sampled else asking
                requests.append(inputs.ask(image, prompt, noise.derive(seed, number), image_seed=seed))
        return list(asking.run(requests))

    def collect(self, paths: Sequence[Path]) -> list[Sample]:
        """Shard 0 is text alone. In the others each image is asked every prompt, and is encoded once."""
        groups = [paths[at : at + _IMAGES_PER_SHARD] for at in range(0, len(paths), _IMAGES_PER_SHARD)]
        work: list[Any] = [[(None, TEXT_ONLY[: 2 * len(paths)])]]
        work += [[(path, self.settings["prompts"]) for path in group] for group in groups]
        if "collected" not in self.progress.state:
            recorder, memory = Recorder(), EncoderCache()
            asking = Call(self.vlm.adapter, methods=[*self.methods, recorder], memory=memory, **self.options)
            own = range(self.accelerator.process_index, len(work), self.accelerator.num_processes)
            for number in self._bar("Collecting answers", iterable=own, unit="shard"):
                if number > 1 and self.progress.seconds > _COLLECTING * self.budget:
                    break
                if not (path := self.progress.folder / f"answers-{number:06}.safetensors").exists():
                    self._answer(asking, work[number], self.settings["sampled"])
                    save_shard(recorder.samples, path)
                    recorder.samples.clear()
                    asking.engine.clear_caches()
                    self.progress.save()
            self.accelerator.wait_for_everyone()
            self.progress.save(collected=self.progress.seconds)
        return [
            sample for path in sorted(self.progress.folder.glob("answers-*.safetensors")) for sample in load_shard(path)
        ]

    def _network(self) -> Network:
        config = self.vlm.adapter.decoder.config
        heads = config.num_attention_heads
        sizes = (config.hidden_size, config.intermediate_size, heads, config.num_key_value_heads)
        theta = config.rope_parameters.get("rope_theta", 1e4)
        modes = {name: self.settings[name] for name in ("visual", "decoupled", "levels")}
        modes["draft_heads"] = self.settings["heads"]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings["seed"])
            return Network(Shape(*sizes, config.hidden_size // heads, config.rms_norm_eps, theta, **modes))

    def _softness(self) -> float:
        if any(isinstance(method, Guide) for method in self.methods):
            return 0.0  # a guide's choice is not the head's distribution
        return 0.5 if self._is_first_version else 1.0

    def fit(self, samples: Sequence[Sample], held_out: Sequence[Path], epochs: float) -> float:
        text, seeing = ([sample for sample in samples if bool(len(sample.images)) is kind] for kind in (False, True))
        require(seeing, "No image could be read, or the model's answers were all too short to learn from.")
        accelerator, progress, target, network = self.accelerator, self.progress, self.vlm.adapter, self._network()
        counts = token_counts(samples, target.vocabulary)
        about = {"model": self.settings["model"], "methods": self.settings["methods"], "tokens": int(counts.sum())}
        checkpoint = Checkpoint(network, signature(target), frequent_tokens(counts, self.settings["vocabulary"]), about)
        standardiser = None if self._is_first_version else Standardiser(network, target, samples)
        objective = Objective(checkpoint, target, self._softness()).to(accelerator.device)
        objective.counts = counts
        peak = 1.5 / network.shape.hidden_size
        optimizer = torch.optim.AdamW(network.parameters(), peak, (0.9, 0.95), weight_decay=0.1, fused=True)
        progress.restore(network, optimizer)
        objective, stepper = accelerator.prepare(objective, optimizer)
        memory = EncoderCache()

        steps = math.ceil(epochs * len(seeing) / (_BATCH * accelerator.num_processes))
        step, began, saved = progress.state.get("step", 0), progress.state["collected"], progress.state.get("done", 0.0)
        bar = self._bar(
            f"Training on {about['tokens']:,} tokens", total=1.0, bar_format="{l_bar}{bar}| {elapsed}{postfix}"
        )
        while saved < 1:
            timed = (progress.seconds - began) / max(0.95 * self.budget - began, 1e-3)
            # Every process must agree on the rate, and on when to stop.
            shares = accelerator.gather(torch.tensor([max(timed, (step + 1) / steps)], device=accelerator.device))
            done = min(1.0, float(shares.max()))
            key = noise.derive(self.settings["seed"], step, accelerator.process_index)
            draws = random.Random(key)
            ramp = (done - _TEXT_UNTIL) / (_RAMP_UNTIL - _TEXT_UNTIL)
            batch = [draws.choice(text if text and draws.random() >= ramp else seeing) for _ in range(_BATCH)]
            optimizer.param_groups[0]["lr"] = peak * min((step + 1) / 40, 1, 1.6 * (1 - done) + 0.01)
            with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=_fast_bfloat16(accelerator.device)):
                loss = objective(batch, key, unroll=done > _UNROLL_FROM and not self._is_first_version)
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(network.parameters(), 0.5)
            stepper.step()
            stepper.zero_grad()
            step += 1
            bar.update(done - bar.n)
            if int(done * _CHECKPOINTS) > int(saved * _CHECKPOINTS):
                progress.store(network, optimizer)
                ready = replace(checkpoint, network=standardiser.folded()) if standardiser else checkpoint
                rate = self._validate(ready, held_out, memory) if accelerator.is_main_process else math.nan
                progress.save(step=step, done=(saved := done), tokens_per_pass=rate)
                bar.set_postfix_str(f"loss {float(loss.detach()):.2f}, validation {rate:.2f} tokens per pass")
        bar.close()
        return float(progress.state["tokens_per_pass"])

    def _validate(self, checkpoint: Checkpoint, paths: Sequence[Path], memory: EncoderCache) -> float:
        """Save the drafter, and really decode the held-out images with it."""
        checkpoint.save(self.output)
        asking = Call(
            self.vlm.adapter, methods=[*self.methods, MSD(str(self.output), nodes=16)], memory=memory, **self.options
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*hardly ever right")  # the progress bar shows how often it is
            rows = self._answer(asking, [(path, self.settings["prompts"][:1]) for path in paths])
        return sum(row.stats.new_tokens - 1 for row in rows) / max(1, sum(row.stats.passes - 1 for row in rows))


def _fast_bfloat16(device: torch.device) -> bool:
    """Without hardware for it, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and compat.cpu_has_bfloat16()
