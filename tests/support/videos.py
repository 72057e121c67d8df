"""Small videos, as frames and as files, and what a stock processor makes of them."""

from fractions import Fraction

import numpy as np
from transformers.video_utils import VideoMetadata

import mmdecode as mm
from tests.support import tiny

FAMILIES = ("smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava_onevision", "internvl")
RELATIVES = ("qwen3_vl_moe", "qwen3_5", "glm4v", "glm46v")
PAIRED = ("qwen", "glm")  # their encoders take two frames at once


def scenes(*seeds, fps=1, size=(32, 24)):
    """A frame for each seed. Equal seeds give equal frames."""
    return mm.Video([tiny.picture(seed, size) for seed in seeds], fps=fps)


def steps(family, *seeds, **options):
    """A video that has one of the family's grids of tokens for each seed."""
    return scenes(*(seed for seed in seeds for _ in range(1 + family.startswith(PAIRED))), **options)


def stock_inputs(processor, questions):
    """The processor's left-padded batch for (images and videos, text) pairs, with no help from mmdecode."""
    texts, images, videos = [], [], []
    for media, text in questions:
        parts = [{"type": "video" if isinstance(own, mm.Video) else "image"} for own in media]
        chat = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        texts.append(processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        images.append([own for own in media if not isinstance(own, mm.Video)])
        videos.append([own for own in media if isinstance(own, mm.Video)])
    metadata = [
        VideoMetadata(
            total_num_frames=round(1000 * video.duration),
            fps=1000,
            duration=video.duration,
            frames_indices=[round(1000 * time) for time in video.times],
        )
        for own in videos
        for video in own
    ]
    arrays = [[np.stack(video.frames) for video in own] for own in videos if own]
    return processor(
        text=texts,
        images=[own for own in images if own] or None,
        videos=arrays,
        video_metadata=metadata,
        do_sample_frames=False,
        padding=True,
        padding_side="left",
        return_tensors="pt",
    )


def numbered(number, size=(64, 48)):
    """A frame that tells its number, in twelve black or white stripes, however it is compressed."""
    bits = np.array([255 * (number >> bit & 1) for bit in range(12)], np.uint8)
    return np.repeat(bits[np.arange(size[0]) * 12 // size[0]][None, :, None], size[1], 0).repeat(3, 2)


def number_of(frame):
    row = np.asarray(frame)[frame.height // 2, :, 1]
    return sum((row[int((bit + 0.5) * frame.width / 12)] > 127) << bit for bit in range(12))


def write(path, frames, times=None, rate=10, codec="h264", form=None, options=None, adjust=None, **encoding):
    """`frames` are arrays, or a count of numbered ones. `times` are in seconds. `adjust` may change the stream."""
    import av

    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    clock = Fraction(1, rate if times is None else 1000)
    with av.open(str(path), "w", form, options or {}) as container:
        stream = container.add_stream(codec, rate, options={key: str(value) for key, value in encoding.items()})
        stream.height, stream.width = frames[0].shape[:2]
        stream.codec_context.time_base = clock
        if adjust:
            adjust(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = number if times is None else round(1000 * times[number]), clock
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def film(path, *seeds):
    """A file with a second of each seed's picture."""
    return write(path, [np.asarray(tiny.picture(seed, (64, 48))) for seed in seeds for _ in range(5)], rate=5)
