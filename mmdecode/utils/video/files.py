"""Telling a video file from an image, and opening it."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from PIL import Image

from mmdecode.defaults import VIDEO_SUFFIXES
from mmdecode.errors import VideoError
from mmdecode.utils.images import DAMAGED, is_data_url, is_readable, read_data_url
from mmdecode.utils.video import animations
from mmdecode.utils.video.frames import Video
from mmdecode.utils.video.sampling import Sampling
from mmdecode.utils.video.work import MAX_DECODED_PIXELS, Work

Source = str | os.PathLike[str] | bytes | IO[bytes]

_HEAD = 400  # bytes
_CONTAINER = re.compile(
    rb"(?s)....ftyp(?!hei[cxms]|hev[cxms]|m[is]f1|avi[fs]|crx )"  # MP4 and MOV, but not the pictures of that family
    rb"|....(?:moov|mdat|wide)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|OggS|0&\xb2u\x8ef\xcf\x11|\0\0\x01\xba"
    rb"|G@.{186}G.{187}G|....G@.{190}G.{191}G"  # MPEG-TS, and a camcorder's
)
_SOUND = re.compile(rb"(?s)ID3|RIFF....WAVE|fLaC|\xff[\xf1\xf3\xf9\xfb]")
_PICTURE = re.compile(rb"(?s)GIF8|\x89PNG|RIFF....WEBP")  # that may be animated


@dataclass(frozen=True)
class VideoFile:
    """A video of which nothing has been decoded yet."""

    source: Path | bytes | IO[bytes]
    name: str = "The video"
    most_decoded: float = MAX_DECODED_PIXELS

    @classmethod
    def of(cls, given: Any) -> VideoFile:
        if isinstance(given, VideoFile):
            return given
        if is_data_url(given) and not os.path.exists(given):
            return cls(read_data_url(given))
        if isinstance(given, str | os.PathLike):
            return cls(Path(os.path.expanduser(given)), repr(os.fspath(given)))
        if isinstance(given, bytes) or _is_seekable(given):
            return cls(given)
        raise VideoError(
            "A video must be a path, a data URL, bytes, a file that is open for bytes and can seek, or an mm.Video; "
            f"not {type(given).__name__}."
        )

    @property
    def is_picture(self) -> bool:
        """Whether it is a GIF, WebP or PNG, of which a model that takes no video is shown the first frame."""
        return bool(_PICTURE.match(self.head()))

    @property
    def is_container(self) -> bool:
        """Whether it begins as MP4, Matroska and the like do."""
        return bool(_CONTAINER.match(self.head()))

    def head(self) -> bytes:
        with self._opened() as file:
            return file.read(_HEAD)

    def is_animated(self) -> bool:
        with self._opened() as file, suppress(*DAMAGED, Image.DecompressionBombError):
            return bool(getattr(Image.open(file, formats=animations.FORMATS), "is_animated", False))
        return False

    def check(self) -> None:
        """Refuse what can be told from its first bytes."""
        head = self.head()
        if not head:
            raise VideoError(f"{self.name} is empty.")
        if _SOUND.match(head):
            raise VideoError(f"{self.name} has only sound, and no video in it.")
        if not _PICTURE.match(head) and find_spec("av") is None:
            raise VideoError(f"{self.name} is a video. To read it, run: pip install 'mmdecode[video]'")

    def sample(self, sampling: Sampling, shows_progress: bool = True) -> Video:
        self.check()
        work, is_picture = Work(self.name, self.most_decoded), self.is_picture
        with self._opened() as file:
            if is_picture:
                return animations.read_animation(file, self.name, sampling, work)
            from mmdecode.utils.video.containers import read_container

            return read_container(file, self.name, sampling, work, shows_progress)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        """At its start. A caller's own file is left where it was."""
        if isinstance(self.source, Path):
            with self._open(self.source) as opened:
                yield opened
            return
        file = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source
        before = file.tell()
        file.seek(0)
        try:
            yield file
        finally:
            file.seek(before)

    def _open(self, path: Path) -> IO[bytes]:
        try:
            if os.path.exists(path) and not os.path.isfile(path):
                raise VideoError(f"{self.name} is {'a folder' if path.is_dir() else 'not a regular file'}.")
            return path.open("rb")
        except FileNotFoundError:
            hint = " URLs are not fetched; download the file first." if "://" in self.name else ""
            raise VideoError(f"The video {self.name} does not exist.{hint}") from None
        except OSError as error:
            raise VideoError(f"Cannot read {self.name}: {error.strerror}.") from None


def find_video(given: Any) -> Video | VideoFile | None:
    """`given` as a video, if it is one. Its first bytes decide, and its name only if they are nothing known."""
    if isinstance(given, Video | VideoFile):
        return given
    if not isinstance(given, str | os.PathLike | bytes) and not _is_seekable(given):
        return None
    file = VideoFile.of(given)
    path = file.source if isinstance(file.source, Path) else None
    is_named_so = path is not None and path.suffix.lower() in VIDEO_SUFFIXES
    if path is not None and not (os.path.isfile(path) and os.access(path, os.R_OK)):  # a pipe is read only once
        return file if is_named_so else None
    head = file.head()
    if _PICTURE.match(head):
        return file if file.is_animated() else None
    if _CONTAINER.match(head) or _SOUND.match(head) or (isinstance(given, str) and given[:11].lower() == "data:video/"):
        return file
    return file if is_named_so and path is not None and not is_readable(path) else None


def read_video(file: Source, *, frames: int | None = None, fps: float | None = None) -> Video:
    """The frames of a file that `ask` would show with these options on a CPU, with their times."""
    return VideoFile.of(file).sample(Sampling(frames, fps))


def _is_seekable(given: Any) -> bool:
    if isinstance(given, io.TextIOBase) or getattr(given, "closed", False) or not hasattr(given, "read"):
        return False
    return hasattr(given, "seekable") and bool(given.seekable())
