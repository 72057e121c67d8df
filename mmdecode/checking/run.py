"""`check`: agreement, speed and memory of one model on one device."""

import os
import platform
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw
from tqdm import tqdm

from mmdecode.adapters.generators.base import TokenGenerator
from mmdecode.api import VLM, Painter, load, specs
from mmdecode.checking.answering import Answering, every_method, video_methods
from mmdecode.checking.device import arithmetic
from mmdecode.checking.drawing import Drawing
from mmdecode.checking.measure import Contender, race
from mmdecode.checking.report import Report
from mmdecode.core.approximation import EXACT
from mmdecode.core.method import Method
from mmdecode.core.results import Stats
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.errors import require
from mmdecode.hallucination import VCD
from mmdecode.runner.stack import home
from mmdecode.speculative import NGram
from mmdecode.utils.images import ImageLike, open_image
from mmdecode.version import __version__

Step = tuple[str, Callable[[], str], bool]  # the arguments of `Report.attempt`


def check(
    model: str | os.PathLike[str] | VLM | Painter = DEFAULT_MODEL,
    image: ImageLike | None = None,
    *,
    methods: specs.Methods = None,
    all_methods: bool = False,
    speed: bool = True,
    max_new_tokens: int = 32,
    max_side: int | None = 512,
    device: str | None = None,
    dtype: str | None = None,
    compile: bool = False,
) -> Report:
    """Compare mmdecode with a model's own `generate`, and with itself under drafting; time both.

    `model` is a name, or what `load` or `wrap` returned. `methods` are checked and timed as one more set, and
    `all_methods` tries each built-in one. The result prints as Markdown, and `ok` says whether nothing failed.
    """
    require(isinstance(max_new_tokens, int) and max_new_tokens > 1, "max_new_tokens must be 2 or more.")
    loaded = isinstance(model, VLM | Painter)
    require(not loaded or (device is None and dtype is None), "A loaded model has its device and dtype already.")
    picture, chosen = _shapes() if image is None else open_image(image), specs.resolve(methods)
    subject: Any = model if isinstance(model, VLM | Painter) else load(model, device=device, dtype=dtype)
    is_exact = not isinstance(subject, VLM) or subject.approximation == EXACT
    require(is_exact, "check compares a model with stock generate, so wrap it without fast and the precisions.")
    require(isinstance(subject, VLM) or not (chosen or all_methods or image), "That option needs a model that answers.")
    report, steps = Report(), list[Step]()
    if isinstance(subject, VLM):
        answering = Answering(subject, picture, max_side, max_new_tokens, compile=compile)
        for method in chosen:
            method.check(answering.adapter)
        steps += _answering(report, answering, chosen, all_methods, speed)
    if isinstance(subject, Painter):
        steps += _drawing(report, Drawing(subject, compile=compile), speed)
    module = subject.model if isinstance(subject, VLM) else subject.generator.model
    steps.append(("The device's integer arithmetic", partial(arithmetic, home(module)), False))
    for step in tqdm(steps, "Checking", unit="check", leave=False, disable=None):
        report.attempt(*step)
    report.setting = _setting(module) | report.setting
    return report


def _answering(report: Report, own: Answering, chosen: list[Method], all_methods: bool, speed: bool) -> list[Step]:
    def runs() -> str:
        stats: Stats = own.ours(own.single).stats[0]
        report.setting["runtime"] = stats.runtime
        return f"{stats.prompt_tokens} prompt tokens, {stats.new_tokens} new ones"

    has_adapter = own.adapter.embeds_prompts
    contenders: dict[str, Callable[[], list[Method]] | None] = {
        "stock generate": None,
        "no method": list,
        "ngram, cold": lambda: [NGram()],
        "vcd": lambda: [VCD()],
    }
    steps: list[Step] = [
        ("It runs", runs, False),
        ("Equals stock generate", own.alone, False),
        ("The same in a left-padded batch", own.in_a_batch, not has_adapter),
        ("Drafting changes nothing", partial(own.drafting, []), True),
        ("The same under VCD", partial(own.drafting, [VCD()]), True),
        ("Pixels and boxes", own.picture, not has_adapter),
    ]
    if own.adapter.takes_video:
        steps.append(("A video equals stock generate", own.of_a_video, not has_adapter))
    if chosen:
        name = "+".join(method.name for method in chosen)
        if not any(method.for_video for method in chosen):  # the times are those of an image
            contenders[name] = lambda: chosen
        steps.append((name, partial(own.together, chosen), False))
    if all_methods:
        methods = every_method() | (video_methods() if own.adapter.takes_video else {})
        steps += [(name, partial(own.together, [method]), True) for name, method in methods.items()]
    timed = {name: own.contender(methods) for name, methods in contenders.items()}
    # First, so that stock's memory is read before any weight is packed.
    return [("Timing", partial(_time, report, timed, own.adapter.device, 3), False)] * speed + steps


def _drawing(report: Report, own: Drawing, speed: bool) -> list[Step]:
    generator = own.painter.generator
    sets: dict[str, list[str]] = {"drawing": []}
    if isinstance(generator, TokenGenerator) and not generator.draws_in_waves:
        sets["drawing with jacobi"] = ["jacobi"]
    contenders = {name: own.contender(methods) for name, methods in sets.items()}

    def draws() -> str:
        if speed:
            return _time(report, contenders, generator.device, 1)
        return f"{len([run() for run in contenders.values()])} pictures"

    return [("It draws", draws, False), *[("Jacobi changes nothing", own.agreement, False)] * (len(sets) > 1)]


def _time(report: Report, contenders: Mapping[str, Contender], device: torch.device, rounds: int) -> str:
    report.timings.append(race(contenders, device, rounds))
    return f"below: the median of {rounds} after a warm-up, in turns"


def _setting(model: Any) -> dict[str, str]:
    weights = list(model.parameters())
    devices = sorted({weight.device for weight in weights}, key=str)
    names = [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type for device in devices]
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    versions = {"mmdecode": __version__, "torch": torch.__version__, "transformers": transformers.__version__}
    return {
        "model": f"{getattr(model, 'name_or_path', '') or 'unnamed'} ({type(model).__name__})",
        "device": f"{', '.join(names)}; {str(weights[0].dtype).removeprefix('torch.')}",
        "system": f"{platform.system()}, {processor}, Python {platform.python_version()}",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }


def _shapes() -> Image.Image:
    """A picture with something to say about it: a house under the sun."""
    image = Image.new("RGB", (640, 480), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 340, 640, 480), "forestgreen")
    draw.ellipse((480, 40, 580, 140), "gold")
    draw.rectangle((140, 220, 340, 380), "ivory")
    draw.polygon([(120, 220), (240, 120), (360, 220)], "firebrick")
    draw.rectangle((215, 290, 265, 380), "saddlebrown")
    return image
