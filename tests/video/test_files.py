"""Reading video files as people have them. Each frame shows its own number."""

import base64
import io
import socket
import struct
import sys
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import mmdecode as mm
from mmdecode.errors import VideoError
from mmdecode.utils.video import Sampling, VideoFile, find_video, work
from tests.support import tiny
from tests.support.videos import number_of, numbered, write

FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
INTRA_REFRESH = {"x264-params": "intra-refresh=1:keyint=250:scenecut=0", "tune": "zerolatency"}
KINDS = {
    "plain.mp4": {},
    "one_keyframe.mp4": {"g": 10_000, "sc_threshold": 0},
    "open_groups.mp4": {"x264-params": "open-gop=1:keyint=24:bframes=3:scenecut=0"},
    "fragmented.mp4": {"options": FRAGMENTED, "g": 30},
    "plain.mov": {"codec": "mpeg4"},
    "plain.mkv": {"g": 30},
    "plain.webm": {"codec": "libvpx", "deadline": "realtime"},
    "live.webm": {"codec": "libvpx", "deadline": "realtime", "options": {"live": "1"}},
    "plain.avi": {"codec": "mpeg4"},
    "broadcast.m2ts": {"form": "mpegts", "g": 50},
    "plain.flv": {"g": 30},
    "plain.wmv": {"codec": "wmv2"},
}


def numbers(video):
    return [number_of(frame) for frame in video.frames]


@pytest.mark.parametrize("name", KINDS)
def test_the_frame_on_show_is_taken_in_every_format(name, tmp_path):
    """The file is long enough for seeking, and dense sampling reads on instead."""
    path = write(tmp_path / name, 1250, **KINDS[name])
    assert isinstance(find_video(path.read_bytes()), VideoFile)
    for count in (1, 3, 48):
        video = mm.read_video(path, frames=count)
        expected = [int((part + 0.5) * 1250 / count) for part in range(count)]
        assert numbers(video) == expected
        assert video.times == pytest.approx([number / 10 for number in expected], abs=2e-3)
        assert video.duration == pytest.approx(125, abs=2e-3)


@pytest.mark.parametrize(("name", "codec"), [("reordered.avi", "h264"), ("disc.mpg", "mpeg2video")])
def test_formats_that_do_not_date_every_frame_are_a_few_frames_out(name, codec, tmp_path):
    video = mm.read_video(write(tmp_path / name, 1250, codec=codec, g=30), frames=5)
    assert numbers(video) == pytest.approx([125, 375, 625, 875, 1125], abs=3)
    assert numbers(video) == pytest.approx([10 * time for time in video.times], abs=3)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(
    gaps=st.lists(st.sampled_from([40, 40, 100, 700, 5000, 9000, 30_000]), min_size=1, max_size=40),
    suffix=st.sampled_from(["mp4", "mkv", "flv"]),
    group=st.sampled_from([1, 5, 250]),
    count=st.integers(1, 30),
)
def test_a_variable_rate_gives_what_decoding_every_frame_gives(gaps, suffix, group, count, tmp_path):
    times = np.cumsum([0, *gaps]) / 1000
    video = mm.read_video(write(tmp_path / f"uneven.{suffix}", len(times), times, g=group), frames=count)
    targets = [(part + 0.5) * video.duration / count + 1e-6 for part in range(count)]
    expected = sorted({int(np.flatnonzero(times <= target)[-1]) for target in targets})
    assert numbers(video) == expected
    assert video.times == pytest.approx(times[expected])
    assert video.duration > times[-1]


@pytest.mark.parametrize(("name", "settings"), [("a.mkv", {}), ("a.mp4", {}), ("a.m2ts", {"form": "mpegts"})])
def test_a_late_start_is_taken_off(name, settings, tmp_path):
    video = mm.read_video(write(tmp_path / name, 40, [5 + number / 10 for number in range(40)], **settings), fps=1)
    assert numbers(video) == [5, 15, 25, 35]
    assert video.times == pytest.approx([0.5, 1.5, 2.5, 3.5])


def test_frames_that_an_edit_list_hides_are_not_shown(tmp_path):
    """As in a clip that was cut between two keyframes, without encoding it anew."""
    path = write(tmp_path / "cut.mp4", 100, [number / 10 - 6 for number in range(100)], g=250, sc_threshold=0)
    video = mm.read_video(path, fps=1)
    assert numbers(video) == [65, 75, 85, 95] and video.duration == pytest.approx(4)


@pytest.mark.parametrize("name", ["slides.mp4", "slides.ts"])
def test_slides_with_reordered_frames(name, tmp_path):
    video = mm.read_video(write(tmp_path / name, 20, [5 * number for number in range(20)], rate=30), frames=4)
    assert video.duration > 95
    assert numbers(video) == [int((part + 0.5) * video.duration / 20) for part in range(4)]


@pytest.mark.parametrize("suffix", ["mp4", "flv"])
def test_a_last_frame_that_is_held_is_no_truncation(suffix, tmp_path):
    with av.open(str(path := tmp_path / f"a.{suffix}"), "w") as container:
        stream = container.add_stream("h264", 30, width=64, height=48)
        frames = [av.VideoFrame.from_ndarray(numbered(number), "rgb24") for number in range(58)]
        for packet in [packet for frame in [*frames, None] for packet in stream.encode(frame)]:
            packet.duration = 60 if packet.pts == 57 else 1
            container.mux(packet)
    assert numbers(mm.read_video(path, frames=200)) == list(range(58))


def test_a_stream_without_whole_keyframes(tmp_path):
    path = write(tmp_path / "a.mp4", [numbered(number, (192, 48)) for number in range(900)], **INTRA_REFRESH)
    assert numbers(mm.read_video(path, frames=7)) == [int((part + 0.5) * 900 / 7) for part in range(7)]


def test_a_capture_starts_at_its_first_keyframe(tmp_path):
    content = write(tmp_path / "a.ts", 100, g=60, sc_threshold=0).read_bytes()
    video = mm.read_video(content[len(content) // 188 // 8 * 188 :], frames=2)
    assert numbers(video) == [70, 90] and video.times == pytest.approx([1, 3])


@pytest.mark.parametrize("codec", ["h264", "libvpx-vp9"])
@pytest.mark.parametrize(
    ("matrix", "levels", "stored", "colour"),
    [(1, 1, (63, 102, 240), (255, 0, 0)), (6, 1, (81, 90, 240), (255, 0, 0)), (6, 2, (30, 128, 128), (30, 30, 30))],
    ids=["BT.709", "BT.601", "full range"],
)
def test_colours_follow_the_files_matrix_and_range(codec, matrix, levels, stored, colour, tmp_path):
    planes = np.repeat(np.array(stored, np.uint8), [64 * 48, 32 * 24, 32 * 24]).reshape(-1, 64)
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream(codec, 10, width=64, height=48)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        for own in (stream.codec_context, frame):
            own.colorspace, own.color_range = matrix, levels
        container.mux([*stream.encode(frame), *stream.encode()])
    assert mm.read_video(path).frames[0].getpixel((9, 9)) == pytest.approx(colour, abs=3)


def test_sampling_options(tmp_path):
    path = write(tmp_path / "a.mp4", 300)
    assert len(mm.read_video(path).frames) == 16
    assert numbers(mm.read_video(path, fps=0.1)) == [50, 150, 250]
    assert numbers(mm.read_video(path, frames=500)) == list(range(300))
    assert len(mm.read_video(write(tmp_path / "short.mp4", 12)).frames) == 4
    assert numbers(mm.read_video(write(tmp_path / "one.mp4", 1))) == [0]
    with pytest.raises(VideoError, match="900 frames, and the limit here is 768"):
        mm.read_video(path, fps=30)
    for wrong in (
        {"frames": 0},
        {"frames": 2.5},
        {"frames": 769},
        {"fps": 0},
        {"fps": np.nan},
        {"frames": 2, "fps": 1},
    ):
        with pytest.raises(mm.MMDecodeError, match=min(wrong)):
            mm.read_video(path, **wrong)


def test_a_long_file_is_neither_read_nor_decoded_whole(tmp_path, monkeypatch):
    class Counting(io.BytesIO):
        taken = 0

        def read(self, size=-1):
            self.taken += len(chunk := super().read(size))
            return chunk

    noise = np.random.default_rng(0).integers(0, 256, (8, 48, 64, 3), dtype=np.uint8)
    path = write(tmp_path / "hour.mp4", [noise[at % 8] for at in range(3600)], rate=1, codec="mpeg4", g=10, b=10**6)
    decoded = []
    monkeypatch.setattr(work.Work, "spend", lambda _, frames, size: decoded.append(frames))
    video = mm.read_video(file := Counting(path.read_bytes()), frames=16)
    assert video.times == pytest.approx([225 * (part + 0.5) for part in range(16)], abs=225 / 20)
    assert sum(decoded) <= 16 * 2 and file.taken < path.stat().st_size / 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_frames_that_are_minutes_apart_move_to_a_keyframe_if_one_is_near(name, tmp_path):
    for group, expected in [(20, [200, 600]), (190, [190, 615])]:
        video = mm.read_video(write(tmp_path / name, 820, rate=1, g=group, sc_threshold=0), frames=2)
        assert numbers(video) == expected == pytest.approx(video.times)


# What FFmpeg's own player does with each matrix (a, b, c, d).
TURNS = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
}


@pytest.mark.parametrize("matrix", TURNS)
def test_a_turned_or_mirrored_video_is_shown_upright(matrix, tmp_path):
    content = bytearray(write(tmp_path / "a.mp4", [np.asarray(tiny.picture(0, (64, 48)))] * 3).read_bytes())
    (stored,) = mm.read_video(bytes(content), frames=1).frames
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
    (shown,) = mm.read_video(bytes(content), frames=1).frames
    assert shown == stored.transpose(TURNS[matrix])
    if matrix == (0, 1, -1, 0):  # a phone held upright
        with av.open(io.BytesIO(content)) as container:
            assert next(container.decode(video=0)).rotation == -90


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_pixels_that_are_not_square_are_stretched(suffix, tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    video = mm.read_video(write(tmp_path / f"a.{suffix}", 10, adjust=widen), frames=2)
    assert video.size == (96, 48) and numbers(video) == [2, 7]


def test_large_frames_are_held_smaller(tmp_path):
    video = mm.read_video(write(tmp_path / "a.mp4", [numbered(5, (3840, 64))] * 2), frames=1)
    assert video.size == (1920, 32) and numbers(video) == [5]


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_keeps_its_uneven_delays(suffix, tmp_path):
    first, *rest = (Image.fromarray(numbered(number)) for number in range(4))
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=[500, 2000, 0, 400])
    video = mm.read_video(path, frames=100)
    assert numbers(video) == [0, 1, 2, 3] and video.times == (0, 0.5, 2.5, 2.6) and video.duration == 3
    assert numbers(mm.read_video(path, frames=3)) == [1, 2]
    assert find_video(path) is not None


def test_a_video_is_told_from_an_image_by_its_content(tmp_path):
    clip = write(tmp_path / "a.mp4", 10).read_bytes()
    (tmp_path / "clip.jpg").write_bytes(clip)
    for form in ("JPEG", "PNG", "GIF", "WEBP"):
        tiny.picture(0).save(tmp_path / "photo.mp4", form)
        assert find_video(tmp_path / "photo.mp4") is None
    url = f"data:video/mp4;base64,{base64.b64encode(clip).decode()}"
    for source in (tmp_path / "clip.jpg", str(tmp_path / "a.mp4"), clip, url, file := io.BytesIO(clip)):
        assert numbers(find_video(source).sample(Sampling(frames=2))) == [2, 7]
    assert not file.closed and file.tell() == 0


def with_sound(path, seconds_of_video, seconds_of_sound):
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("aac", 8000, layout="mono")]
        if seconds_of_video:
            streams.append(video := container.add_stream("h264", 10))
            video.width, video.height = 64, 48
            for number in range(10 * seconds_of_video):
                container.mux(video.encode(av.VideoFrame.from_ndarray(numbered(number), "rgb24")))
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds_of_sound), np.float32), "fltp", "mono")
        sound.sample_rate, sound.pts = 8000, 0
        container.mux(streams[0].encode(sound))
        for stream in streams:
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_may_go_on_after_the_pictures(suffix, tmp_path):
    assert numbers(mm.read_video(with_sound(tmp_path / f"a.{suffix}", 4, 40), fps=1)) == [5, 15, 25, 35]


def test_a_file_of_only_sound_says_so(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(800))
    for path in (tmp_path / "a.wav", with_sound(tmp_path / "a.mp4", 0, 2), with_sound(tmp_path / "a.m4a", 0, 2)):
        with pytest.raises(VideoError, match="only sound"):
            tiny.vlm("smolvlm").ask(path)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.8])
@pytest.mark.parametrize("frames", [60, 600])
@pytest.mark.parametrize(
    "name", ["index_last.mp4", "index_first.mp4", "fragments.mp4", "a.mkv", "a.avi", "a.flv", "a.gif"]
)
def test_a_truncated_file_is_refused(name, frames, share, tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (frames, 48, 64, 3), dtype=np.uint8)
    path = tmp_path / name
    if name == "a.gif":
        first, *rest = (Image.fromarray(own[..., 0]) for own in pictures[:40])
        first.save(path, save_all=True, append_images=rest)
    else:
        options = {"index_first.mp4": {"movflags": "faststart"}, "fragments.mp4": FRAGMENTED}.get(name)
        write(path, pictures, options=options, codec="flv" if name == "a.flv" else "mpeg4")
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(VideoError, match="truncated"):
        mm.read_video(path, frames=2)


def test_what_is_no_video_says_why(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "folder.mp4").mkdir()
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    write(tmp_path / "raw.h264", 10)
    causes = {"empty.mp4": "is empty", "folder.mp4": "a folder", "gone.mp4": "does not exist"}
    for name, cause in (causes | dict.fromkeys(("page.mp4", "raw.h264"), "not a video in MP4")).items():
        with pytest.raises(VideoError, match=f"{name}.*{cause}"):
            tiny.vlm("smolvlm").ask(tmp_path / name)


def test_the_limits(tmp_path):
    huge = write(tmp_path / "huge.avi", [np.zeros((4608, 8192, 3), np.uint8)], codec="h264", preset="ultrafast")
    with pytest.raises(VideoError, match="8192x4608, past the limit"):
        mm.read_video(huge)
    with pytest.raises(VideoError, match="hours long"):
        mm.read_video(write(tmp_path / "days.mkv", 2, [0, 25 * 3600]))
    costly = VideoFile(write(tmp_path / "a.mp4", 100, g=250, sc_threshold=0), most_decoded=3 * 10**6)
    with pytest.raises(VideoError, match="more decoding than is allowed"):
        costly.sample(Sampling(frames=1))


def test_a_file_cannot_make_the_decoder_open_another(tmp_path):
    other = write(tmp_path / "other.m2ts", 10, form="mpegts")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        lists = [f"ffconcat version 1.0\nfile {other.name}\n", playlist.format(other), playlist.format(url)]
        for text in lists:
            for name in ("list.mp4", "list.m3u8"):
                (tmp_path / name).write_text(text)
                with pytest.raises(VideoError, match="not a video"):
                    mm.read_video(tmp_path / name)
        with pytest.raises(VideoError, match="URLs are not fetched"):
            mm.read_video(url)
        with pytest.raises(BlockingIOError):
            listener.accept()
    (tmp_path / "list.mp4").write_text(lists[0])
    with av.open(str(tmp_path / "list.mp4")) as container:  # left to itself, FFmpeg does follow it
        assert next(container.decode(video=0))


def test_without_pyav_the_error_names_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path / "a.mp4", 10)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(VideoError, match=r"mmdecode\[video\]"):
        mm.read_video(path)


def test_frames_with_times():
    frames = np.stack([numbered(number) for number in range(4)])
    assert mm.Video(frames, fps=2).times == (0, 0.5, 1, 1.5) and mm.Video(frames, fps=2).duration == 2
    video = mm.Video(list(frames), np.array([0, 1, 2, 9]))
    assert video.duration == 12 and numbers(video.sample(Sampling(frames=2))) == [2, 3]
    excerpt = mm.Video(frames, range(100, 104))
    assert excerpt.sample(Sampling(frames=2)).times == excerpt.sample(Sampling(fps=0.5)).times == (101, 103)
    wrong = [{}, {"times": [0, 1]}, {"times": [0, 2, 1, 3]}, {"times": [0, 1, 2, np.inf]}, {"fps": -1}]
    for options in [*wrong, {"fps": 1, "duration": 2}, {"fps": 1, "times": range(4)}]:
        with pytest.raises(mm.MMDecodeError, match=r"time|fps|duration"):
            mm.Video(frames, **options)
    with pytest.raises(mm.MMDecodeError, match="one size"):
        mm.Video([numbered(0), numbered(1, (32, 32))], fps=1)
    with pytest.raises(mm.MMDecodeError, match="read_video"):
        mm.Video("clip.mp4", fps=1)


@pytest.mark.parametrize("name", ["bottles.mp4", "sign.mkv"])
def test_real_clips_give_the_pixels_of_a_plain_decoding(name, clips):
    video = mm.read_video(clips / name, frames=7)
    with av.open(str(clips / name)) as container:
        start, wanted = None, {round(time, 4) for time in video.times}
        plain = []
        for frame in container.decode(video=0):
            start = frame.time if start is None else start
            if round(frame.time - start, 4) in wanted:
                plain.append(frame.to_ndarray(format="rgb24"))
    assert np.array_equal(np.stack(video.frames), plain) and len(plain) == 7
