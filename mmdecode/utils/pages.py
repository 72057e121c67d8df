"""What the HTML pages share."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from mmdecode.errors import ImageError
from mmdecode.utils.images import open_image
from mmdecode.utils.video import Sampling, find_video

_THUMBNAIL = (400, 400)


def template(package: str, name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(package, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def thumbnail(image: Any) -> str | None:
    """A small JPEG in base64, without the photo's metadata. `None` if the image cannot be read.

    A video is shown by its middle frame.
    """
    if image is None:
        return None
    try:
        video = find_video(image)
        picture = open_image(image) if video is None else video.sample(Sampling(frames=1)).frames[0].copy()
    except ImageError:
        return None
    picture.thumbnail(_THUMBNAIL)
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=78)
    return base64.b64encode(buffer.getvalue()).decode()
