"""Distorted copies of a request's images. All randomness comes from the request's image key."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from random import Random

import torch
from PIL.Image import Image
from torchvision.transforms import functional as F

from mmdecode.core import noise
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.state import RequestState


def distorted(row: RequestState, method: str, kind: Hashable, distort: Callable[[Visual, int], Visual]) -> Prompt:
    """The row's prompt with `distort(image, key)` for each image. Requests with the same image key share the work."""

    def one(number: int, visual: Visual) -> Visual:
        key = row.image_key(method, number)
        return row.recall(lambda: ("distorted", kind, key, *_identity(visual)), lambda: distort(visual, key))

    return replace(row.prompt, images=tuple(one(*item) for item in enumerate(row.prompt.images)))


def _identity(visual: Visual) -> tuple[Hashable, ...]:
    """Equal pixels are not enough, since a copy keeps its frame's place in time."""
    # Two photos can differ only in a margin that the processor crops, and a rotation brings it into view.
    source = None if visual.source is None else hash(visual.source.tobytes())
    return visual.key, visual.frame, source


def signal_share(step: int) -> float:
    """The variance that is left of the image after diffusion steps 0 to `step`."""
    betas = 1e-5 + (0.005 - 1e-5) * torch.linspace(-6, 6, 1000, dtype=torch.float64, device="cpu").sigmoid()
    return float((1 - betas[: step + 1]).prod())


def noised(visual: Visual, step: int, key: int) -> Visual:
    pixels, share = visual.pixels, signal_share(step)
    mixed = share**0.5 * pixels + (1 - share) ** 0.5 * noise.normal([key], pixels.shape, pixels.device)[0]
    return replace(visual, pixels=mixed.to(pixels.dtype), source=None)


def _jitter(image: Image, random: Random) -> Image:
    changes = [
        (change, random.uniform(0, 2)) for change in (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation)
    ]
    changes.append((F.adjust_hue, random.uniform(-0.5, 0.5)))
    for change, amount in random.sample(changes, len(changes)):
        image = change(image, amount)
    return image


def _blur(image: Image, random: Random) -> Image:
    kernel = min(13, 2 * min(image.size) - 1)  # the edges are reflected, which needs half a kernel of image
    blurred: Image = F.gaussian_blur(image, kernel, random.uniform(1.5, 2))
    return blurred


def _crop(image: Image, random: Random) -> Image:
    """torchvision's `RandomResizedCrop`, which draws from the global generator."""
    for _ in range(10):
        area = image.width * image.height * random.uniform(0.08, 1)
        aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= image.width and 0 < height <= image.height:
            break
    else:
        width = height = min(image.size)
    top, left = random.randint(0, image.height - height), random.randint(0, image.width - width)
    cropped: Image = F.resized_crop(image, top, left, height, width, [image.height, image.width])
    return cropped


# RITUAL's transforms of the raw image. Each keeps its size.
TRANSFORMS: dict[str, Callable[[Image, Random], Image]] = {
    "hflip": lambda image, _: F.hflip(image),
    "vflip": lambda image, _: F.vflip(image),
    "rotate": lambda image, random: F.rotate(image, random.uniform(-180, 180)),
    "jitter": _jitter,
    "blur": _blur,
    "crop": _crop,
}
