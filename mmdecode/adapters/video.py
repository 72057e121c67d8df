"""Video in a prompt. Each frame is one of the prompt's images, so whatever works on several images works on it."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torchvision.transforms.functional import pil_to_tensor
from transformers.video_utils import VideoMetadata

from mmdecode.adapters.inspection import Inspectable
from mmdecode.core.prompt import Frame, Prompt, Visual
from mmdecode.defaults import DEFAULT_VIDEO_MODEL
from mmdecode.errors import UnsupportedError, require
from mmdecode.utils.progress import progress
from mmdecode.utils.video import Video

Medium = Image | Video

_MARKUP = re.compile(r"<[^<>]*>")
_LABEL_TOKENS = 200  # before a frame, among which its label is looked for


class HasVideo(Inspectable):
    """The video side of a `VisionAdapter`."""

    reads_video: ClassVar[bool] = False  # whether it can take apart what its processor makes of a video
    stacks_videos: ClassVar[bool] = False  # whether the processor needs equally many frames in all videos
    # Where frames are prepared just as images are: the words before a video's first frame, and between two of them.
    frame_labels: ClassVar[tuple[re.Pattern[str], re.Pattern[str]] | None] = None

    processor: Any
    video_token: int | None = None  # the placeholder of frames, where they have their own
    frames_at_once = 1  # that the encoder makes one grid of tokens of
    shows_progress = True

    @abstractmethod
    def places(self, prompt: Prompt) -> list[slice]:
        """Where each image stands in `prompt.ids`, from its first placeholder to its last."""

    @abstractmethod
    def text(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def tiling(self, visual: Visual) -> tuple[int, int]: ...

    # What a family may change.

    @property
    def takes_video(self) -> bool:
        return self.reads_video and getattr(self.processor, "video_processor", None) is not None

    @property
    def frame_tokens(self) -> int:
        """The fewest tokens that a frame fills, if that is known before it is prepared; otherwise 0."""
        return 0

    def frames(self, inputs: Mapping[str, Any]) -> Iterator[Visual]:
        """The frames of a processor's batch, in order, where they are not among its images."""
        return iter(())

    def frame_slots(self, row: Sequence[int]) -> list[bool]:
        """For each token, whether it would be the placeholder of one of `frames`."""
        return [token == self.video_token for token in row]

    def video_side(self, video: Video) -> int | None:
        """The longest side at which its frames are shown unless `max_side` is given."""
        return None

    def timed(self, frames: Sequence[Visual], video: Video) -> list[Visual]:
        """The frames that the processor made of `video`, each knowing when it is."""
        starts = video.times[:: self.frames_at_once]
        return [
            replace(visual, frame=replace(visual.frame or Frame(number), seconds=starts[number]))
            for number, visual in enumerate(frames)
        ]

    def stills(self, visual: Visual) -> list[Visual]:
        """Each of the pictures that the encoder takes at once, as if it were all of them."""
        return [visual]

    def of_stills(self, stills: Sequence[Visual]) -> Visual:
        """The inverse."""
        return stills[0]

    def frame_span(self, prompt: Prompt, places: Sequence[slice], image: int) -> slice:
        """The tokens that leave with a frame: its placeholders, and the time and markers since the frame before."""
        return slice(places[image - 1].stop, places[image].stop)

    def shortened(self, prompt: Prompt, video: range, dropped: Sequence[int]) -> Prompt:
        """`without_frames` for one video."""
        ids, places = list(prompt.ids), self.places(prompt)
        for image in reversed(dropped):
            del ids[self.frame_span(prompt, places, image)]
        images = tuple(visual for image, visual in enumerate(prompt.images) if image not in dropped)
        return replace(prompt, ids=tuple(ids), images=images)

    # For methods.

    def check_frames(self, method: str) -> None:
        """Refuse a method that takes a video's frames one by one, if this model has none that could be taken."""
        # A processor that is not at hand is not loaded for this.
        if not self.reads_video or ("processor" in vars(self) and not self.takes_video):
            raise UnsupportedError(f"{method} is for video, and this model takes none. {DEFAULT_VIDEO_MODEL} does.")

    def videos(self, prompt: Prompt) -> list[range]:
        """For each video, which of `prompt.images` are its frames."""
        if prompt.has_video or self.frame_labels is None or not prompt.images:
            numbers = [None if visual.frame is None else visual.frame.number for visual in prompt.images]
        else:
            numbers = list(self._numbers_by_labels(prompt, *self.frame_labels))
        videos: list[range] = []
        for image, number in enumerate(numbers):
            if number is not None:
                videos.append(range(videos.pop().start if number else image, image + 1))
        return videos

    def without_frames(self, prompt: Prompt, dropped: Collection[int]) -> Prompt:
        """A prompt that lacks these of its images, and whose other frames keep their times. A first frame must stay."""
        videos = self.videos(prompt)
        later = {image for video in videos for image in video[1:]}
        require(later.issuperset(dropped), "Only frames can be left out, and never the first of a video.")
        for video in reversed(videos):
            if own := [image for image in video if image in dropped]:
                prompt = self.shortened(prompt, video, own)
        return prompt

    def each_still(self, visual: Visual, change: Callable[[Visual], Visual]) -> Visual:
        """With a change that is written for one picture."""
        return self.of_stills([change(still) for still in self.stills(visual)])

    def with_progress(self, prompt: Prompt) -> Iterable[Visual]:
        """A prompt's images, to be encoded. A video gets a progress bar."""
        return progress(prompt.images, "Encoding frames", self.shows_progress and prompt.has_video)

    def _numbers_by_labels(
        self, prompt: Prompt, opening: re.Pattern[str], between: re.Pattern[str]
    ) -> Iterator[int | None]:
        """In inputs that the caller has prepared, only the words tell a frame from an image."""
        number, end = None, 0
        for visual, place in zip(prompt.images, self.places(prompt), strict=True):
            words = _MARKUP.sub("", self.text(prompt.ids[max(end, place.start - _LABEL_TOKENS) : place.start]))
            if any(self.tiling(visual)):
                number = None
            elif opening.search(words):
                number = 0
            else:
                number = number + 1 if number is not None and between.fullmatch(words) else None
            end = place.stop
            yield number

    # From videos to prompts.

    def filled_up(self, videos: Sequence[Video]) -> list[Video]:
        """With the last frame repeated where the processor needs more. `described` takes those out again."""
        least = max((len(video.frames) for video in videos), default=0) if self.stacks_videos else self.frames_at_once
        counts = (len(video.frames) for video in videos)
        numbers = ([min(at, count - 1) for at in range(max(count, least))] for count in counts)
        return [video.select(own) for video, own in zip(videos, numbers, strict=True)]

    def in_order(self, text: str, media: Sequence[Medium]) -> list[Medium]:
        """As they stand in `text`. A template may put all images before all videos."""
        videos = [own for own in media if isinstance(own, Video)]
        images = [own for own in media if not isinstance(own, Video)]
        image, video = str(self.processor.image_token), str(self.processor.video_token)
        kinds = [marker == video for marker in re.findall(f"{re.escape(video)}|{re.escape(image)}", text)]
        if sum(kinds) != len(videos):
            raise UnsupportedError(
                "This processor's chat template has no place for a video. Set `processor.chat_template`, or prepare "
                "the inputs yourself and call mm.generate."
            )
        return [videos.pop(0) if is_video else images.pop(0) for is_video in kinds]

    def described(self, prompt: Prompt, media: Sequence[Medium], options: Mapping[str, Any]) -> Prompt:
        """The processor's prompt for `media`, in which each image knows its source and each frame its time."""
        filled = iter(self.filled_up([own for own in media if isinstance(own, Video)]))
        images: list[Visual] = []
        repeats: list[int] = []
        for medium in media:
            first = len(images)
            if isinstance(medium, Video):
                video = next(filled)
                images += self.timed(prompt.images[first : first + self._steps(video)], video)
                repeats += range(first + self._steps(medium), len(images))
            else:
                images += [replace(own, source=medium, options=options) for own in prompt.images[first : first + 1]]
        require(len(images) == len(prompt.images) >= len(media), "The processor did not keep the images as given.")
        prompt = replace(prompt, images=tuple(images))
        return self.without_frames(prompt, repeats) if repeats else prompt

    def _steps(self, video: Video) -> int:
        return -(-len(video.frames) // self.frames_at_once)


def video_arguments(videos: Sequence[Video]) -> dict[str, Any]:
    """One prompt's videos, as a processor takes them."""
    if not videos:
        return {}
    return {
        "videos": [[torch.stack([pil_to_tensor(frame) for frame in video.frames]) for video in videos]],
        "video_metadata": [*map(_metadata, videos)],
        "do_sample_frames": False,
    }


def _metadata(video: Video) -> VideoMetadata:
    """A processor takes frame numbers and one rate. At 1000 frames a second, the numbers are the true times."""
    return VideoMetadata(
        total_num_frames=max(1, round(1000 * video.duration)),
        fps=1000,
        duration=video.duration,
        frames_indices=[round(1000 * time) for time in video.times],
    )
