"""The models that the cases run on, and how a result is compared with the recorded one."""

import json
import math
from pathlib import Path

import torch

import mmdecode as mm
from tests.support import generators, tiny

RELEASED = Path(__file__).parent / "released"
TOLERANCE = 2e-3  # for floats, relative or absolute
MAR_TOLERANCE = 2e-2  # denoising amplifies rounding, and other noise would move a value by about 1


class Models:
    """Builds each model once. The recorder varies `runtime` and `jitter` to find the cases that hang on rounding."""

    def __init__(self, folder, runtime="auto", jitter=0.0):
        self.folder, self.runtime, self.jitter = Path(folder), runtime, jitter
        self._built = {}

    def shaken(self, model):
        if self.jitter:
            generator = torch.Generator().manual_seed(1)
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(1 + self.jitter * torch.randn(weight.shape, generator=generator))
        return model

    def _once(self, key, build):
        if key not in self._built:
            self._built[key] = build()
            self.shaken(self._built[key].model)
        return self._built[key]

    def vlm(self, family):
        return self._once(family, lambda: mm.wrap(*tiny.build(family)))

    def small(self, family):
        """Another model with the same tokenizer, which often disagrees."""

        def build():
            model, processor = tiny.build(family)
            with torch.no_grad():
                model.model.get_decoder().layers[-1].mlp.down_proj.weight.neg_()
            return mm.wrap(model, processor)

        return self._once(("small", family), build)

    def drafter(self, family):
        folder = self.folder / f"drafter-{family}"
        if not folder.exists():
            folder.mkdir()
            tiny.drafter(family, folder)
        return str(folder)

    def painter(self, family):
        # The builders' own caches are bypassed, since the weights may be shaken.
        builders = {
            "janus": lambda: mm.wrap(*generators.janus.__wrapped__()),
            "emu3": lambda: mm.wrap(*generators.emu3.__wrapped__()),
            "imagegpt": lambda: mm.wrap(*generators.imagegpt.__wrapped__()),
            "llamagen": lambda: generators.llamagen(grid=5),
            "mar": generators.mar,
            "small-mar": lambda: generators.mar(seed=1, depth=1),
        }
        return self._once(("painter", family), builders[family])


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def plain(value):
    """`value` as JSON holds it."""
    if isinstance(value, torch.Tensor):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def tolerance_for(case):
    return MAR_TOLERANCE if "mar" in case.split("/") else TOLERANCE


def differences(now, then, tolerance, where="result"):
    """Where `now` departs from `then`. A dictionary may have gained keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        found = [f"{where}[{name!r}] is missing" for name in then if name not in now]
        for name in filter(now.__contains__, then):
            found += differences(now[name], then[name], tolerance, f"{where}[{name!r}]")
        return found
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        if all(isinstance(item, int) for item in then):
            return [] if now == then else [f"{where} is {now}, and was {then}"]
        found = (differences(now[at], item, tolerance, f"{where}[{at}]") for at, item in enumerate(then))
        return [line for lines in found for line in lines]
    if isinstance(then, float) and isinstance(now, int | float):
        same = math.isclose(now, then, rel_tol=tolerance, abs_tol=tolerance)
    else:
        same = now == then
    return [] if same else [f"{where} is {now!r}, and was {then!r}"]


def assert_as_released(now, then, tolerance=TOLERANCE):
    found = differences(plain(now), then, tolerance)
    assert not found, "\n".join(found)
