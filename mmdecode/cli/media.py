"""The images and videos that a command is given, checked before its model is loaded."""

from collections.abc import Iterable

from PIL.Image import Image

from mmdecode.defaults import DEFAULT_MODEL, DEFAULT_VIDEO_MODEL
from mmdecode.utils.images import open_image
from mmdecode.utils.video import Sampling, VideoFile, find_video

Opened = Image | VideoFile


def open_one(name: str) -> Opened:
    """Which frames of a video are shown depends on the model. One is read now, so that a bad file fails at once."""
    video = find_video(name)
    if not isinstance(video, VideoFile):
        return open_image(name)
    if not video.is_picture:
        video.sample(Sampling(frames=1))
    return video


def open_all(names: Iterable[str], frames: int | None, fps: float | None) -> list[Opened]:
    Sampling(frames, fps)  # which checks them
    return [*map(open_one, names)]


def has_video(opened: Iterable[Opened]) -> bool:
    """An animation does not count, since any model takes it: some as a video, and the others as its first frame."""
    return any(isinstance(own, VideoFile) and not own.is_picture for own in opened)


def default_model(opened: Iterable[Opened]) -> str:
    return DEFAULT_VIDEO_MODEL if has_video(opened) else DEFAULT_MODEL
