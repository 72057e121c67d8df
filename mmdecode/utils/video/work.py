"""A bound on decoding. A small file can hold hours of large frames, each of which depends on the one before."""

from dataclasses import dataclass

from mmdecode.errors import VideoError

MAX_DECODED_PIXELS = 10**12  # over four hours of 1080p at 30 frames a second

_SMALLEST_FRAME = 100_000  # pixels; a smaller one costs about as much


@dataclass
class Work:
    name: str
    left: float = MAX_DECODED_PIXELS

    def spend(self, frames: int, size: tuple[int, int]) -> None:
        """Called before those frames are decoded."""
        self.left -= frames * max(size[0] * size[1], _SMALLEST_FRAME)
        if self.left < 0:
            raise VideoError(
                f"{self.name} takes more decoding than is allowed here. Cut it shorter, scale it down, or save it "
                "with more keyframes."
            )
