"""A video wherever an image is taken: questions, chats, runs, comparisons, commands and the server."""

import base64
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mmdecode as mm
from mmdecode.cli.media import default_model, open_all
from mmdecode.defaults import DEFAULT_MODEL, DEFAULT_VIDEO_MODEL
from mmdecode.errors import UnsupportedError
from mmdecode.utils import progress
from mmdecode.utils.video import sampling
from tests.conftest import REPOSITORY
from tests.support import tiny
from tests.support.serving import CHAT, serving
from tests.support.shown import command
from tests.support.videos import FAMILIES, film, scenes
from tests.test_docs import blocks

SHORT = {"max_new_tokens": 4}
QUIET = {**SHORT, "progress": False}


@pytest.fixture(autouse=True)
def clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return film(tmp_path / "clip.mp4", 1, 1, 1, 2, 2, 3)


@pytest.fixture(scope="module")
def vlm():
    return tiny.vlm("qwen2_5_vl")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save("smolvlm", tmp_path_factory.mktemp("smolvlm"))


def url(path):
    return f"data:video/mp4;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def table(name, *records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def test_every_way_to_give_a_video(vlm, clip):
    def content(*arguments):
        prompt = vlm.prompt(*arguments, frames=4)
        return prompt.ids, [(visual.key, visual.frame) for visual in prompt.images]

    expected = content(mm.read_video(clip, frames=4), "What?")
    assert len(expected[1]) == 2
    for given in (clip, str(clip), clip.read_bytes(), io.BytesIO(clip.read_bytes()), url(clip), [clip]):
        assert content(given, "What?") == expected
    for part in ({"type": "video", "path": clip}, {"type": "video_url", "video_url": {"url": url(clip)}}):
        assert content(None, user(part)) == expected
    assert content(clip, user({"type": "video"})) == content(clip, user({"type": "image"})) == expected
    assert content(clip) == content(clip, "Describe this video.")


def test_the_sampling_and_its_default(clip, monkeypatch):
    smol = tiny.vlm("smolvlm")

    def frames(video, **options):
        return smol.ask(video, **options, **SHORT).stats.counts["frames"]

    long = film(Path("long.mp4"), *range(20))
    assert [frames(clip), frames(long), frames(long, fps=1), frames(clip, frames=9)] == [6, 16, 20, 9]
    assert [frames(scenes(*range(20))), frames(scenes(*range(20)), frames=5)] == [20, 5]
    assert [sampling.frame_budget(device) for device in ("cpu", "mps", "cuda:1")] == [16, 32, 64]


def test_qwen_is_shown_large_frames_smaller_unless_max_side_is_given():
    model, processor = tiny.build("qwen2_vl")
    processor.video_processor.size = {"shortest_edge": 256, "longest_edge": 2**22}
    vlm, video = mm.wrap(model, processor), scenes(1, 2, size=(512, 384))
    assert [vlm.prompt(video, max_side=side).images[0].tokens for side in (None, 64, 512)] == [768, 48, 3072]


def test_what_cannot_work_is_refused(vlm, clip):
    wrong = {
        "needs times": lambda: vlm.ask(np.zeros((4, 24, 32, 3), np.uint8)),
        "need times": lambda: vlm.ask(None, user({"type": "video", "video": [tiny.picture(0)]})),
        "cannot set fps": lambda: vlm.ask(None, user({"type": "video", "video": clip, "fps": 2})),
        "Give one of them": lambda: vlm.ask(clip, frames=2, fps=1),
        "option of vlm.ask": lambda: mm.generate(vlm, **tiny.inputs(vlm.processor), frames=2),
        "takes no video": lambda: tiny.vlm("llava").ask(clip),
        "frames and fps are for video": lambda: tiny.vlm("idefics3").ask(tiny.picture(0), frames=2),
    }
    for message, call in wrong.items():
        with pytest.raises(mm.MMDecodeError, match=message):
            call()
    model, processor = tiny.build("qwen2_vl")
    processor.chat_template = tiny.template("<|image_pad|>")
    with pytest.raises(UnsupportedError, match="no place for a video"):
        mm.wrap(model, processor).ask(clip)


def test_an_animation_is_a_video_only_to_a_model_that_takes_video():
    first, *rest = scenes(1, 2, 3, 4).frames
    first.save("a.gif", save_all=True, append_images=rest, duration=500)
    assert tiny.vlm("smolvlm").ask("a.gif", **SHORT).stats.counts["frames"] == 4
    with pytest.warns(mm.InputWarning, match="only the first"):
        assert len(tiny.vlm("idefics3").prompt("a.gif").images) == 1
    assert [default_model(open_all([name], None, None)) for name in ("a.gif", "clip.mp4")] == [
        DEFAULT_MODEL,
        DEFAULT_VIDEO_MODEL,
    ]


def test_a_terminal_gets_a_progress_bar(vlm, clip, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 0)
    vlm.ask(clip, **SHORT)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    vlm.ask(clip, **SHORT)
    shown = capsys.readouterr().err
    assert "Reading frames" in shown and "Encoding frames" in shown and "/3" in shown
    mm.run(clip, "out.jsonl", model=vlm, **QUIET)
    vlm.ask(tiny.picture(0), **SHORT)
    assert "frames" not in capsys.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_prepares_a_video_once(family, clip, monkeypatch):
    vlm, processed, process = tiny.vlm(family), [], mm.VisionAdapter.chat
    monkeypatch.setattr(mm.VisionAdapter, "chat", lambda *a, **k: processed.append(1) or process(*a, **k))
    chat = vlm.chat(frames=4, seed=0, **SHORT)
    first, second = chat.ask(clip), chat.ask(None, "And then?")
    assert len(processed) == 1 and second.stats.cached_tokens >= first.stats.prompt_tokens - 2
    third = chat.ask([tiny.picture(5), clip], "And these?", fps=0.5)
    assert second.tokens == vlm.ask(None, chat.messages[:3], **SHORT).tokens
    assert third.tokens == vlm.ask(None, chat.messages[:5], fps=0.5, **SHORT).tokens


def test_a_run_of_a_folder(vlm, clip):
    Path("folder").mkdir()
    tiny.picture(0).save("folder/z.png")
    film(Path("folder/a.mkv"), 4, 5, 6)
    Path("folder/cut.mp4").write_bytes(clip.read_bytes()[:900])
    summary = mm.run("folder", "out.jsonl", model=vlm, frames=4, **QUIET)
    photo, video, cut = lines("out.jsonl")
    assert (photo["image"], photo["prompt"]) == ("z.png", "Describe this image.")
    assert (video["video"], video["prompt"]) == ("a.mkv", "Describe this video.")
    assert video["answer"] == vlm.ask("folder/a.mkv", frames=4, **SHORT).text
    assert "truncated" in cut["error"] and summary.failed == 1
    with pytest.raises(mm.MMDecodeError, match="frames was 4 and is now 2"):
        mm.run("folder", "out.jsonl", model=vlm, frames=2, **QUIET)

    with pytest.warns(mm.InputWarning, match="left out 2 videos"):
        assert not mm.run("folder", "images.jsonl", model=tiny.vlm("llava"), **QUIET).failed
    assert [line["line"] for line in lines("images.jsonl")] == [photo["line"]]


def test_a_folder_from_a_phone_or_a_programmer(vlm):
    Path("folder").mkdir()
    tiny.picture(0).save("folder/live.jpg")
    for name in ("live.mov", "capture.ts"):
        film(Path("folder", name), 4, 5)
    Path("folder/script.ts").write_text("export {}")
    with pytest.warns(mm.InputWarning) as notes:
        mm.run("folder", "out.jsonl", model=vlm, **QUIET)
    assert [line.get("image") or line["video"] for line in lines("out.jsonl")] == ["live.jpg", "capture.ts"]
    assert all(any(name in str(note.message) for note in notes) for name in ("live.mov", "script.ts"))
    mm.export("out.jsonl", to="sidecars")
    mm.export("out.jsonl", output="coco.json", to="coco")
    assert Path("folder/capture.txt").exists() and len(json.loads(Path("coco.json").read_text())) == 2


def test_a_run_is_not_resumed_under_another_devices_budget(vlm, clip, monkeypatch):
    mm.run(clip, "out.jsonl", model=vlm, **QUIET)
    mm.run(clip, "fixed.jsonl", model=vlm, fps=1, **QUIET)
    monkeypatch.setitem(sampling.FRAME_BUDGETS, "cpu", 4)
    more = [clip, film(Path("other.mp4"), 4, 5)]
    with pytest.raises(mm.MMDecodeError, match="frame_budget was 16 and is now 4"):
        mm.run(more, "out.jsonl", model=vlm, **QUIET)
    assert not mm.run(more, "fixed.jsonl", model=vlm, fps=1, **QUIET).failed


def test_records_name_videos_as_datasets_do(vlm, clip):
    records = [
        {"video": "clip.mp4", "question": "What?"},
        {"video_name": "clip", "question": "What?"},
        {"video": "A title", "video_path": "clip.mp4", "question": "What?"},
        {"image": None, "video": "clip.mp4", "conversations": [{"from": "human", "value": "<video>\nWhat?"}]},
        {"messages": user({"type": "video", "video": "clip.mp4"})},
        {"messages": user({"type": "video_url", "video_url": {"url": url(clip)}})},
        {"image": "clip.mp4", "question": "What?"},
    ]
    Path("a.csv").write_text("video,question\nclip.mp4,What?\n")
    mm.run([table("a.jsonl", *records), "a.csv"], "out.jsonl", model=vlm, **QUIET)
    expected = vlm.ask(clip, "What?", **SHORT)
    found = [(line["answer"], line["stats"]["prompt_tokens"]) for line in lines("out.jsonl")]
    assert found == [(expected.text, expected.stats.prompt_tokens)] * 8
    assert url(clip)[30:90] not in Path("out.jsonl").read_text()


def test_beside_an_image_a_video_is_left_out_with_a_note(vlm):
    tiny.picture(0).save("frame.png")
    source = table("a.jsonl", {"image": "frame.png", "video": "clip.mp4", "question": "What?"})
    with pytest.warns(mm.InputWarning, match='--image-field "image,video"'):
        mm.run(source, "one.jsonl", model=vlm, **QUIET)
    mm.run(source, "both.jsonl", model=vlm, image_field="image,video", **QUIET)
    assert [lines(name)[0]["stats"]["counts"].get("frames") for name in ("one.jsonl", "both.jsonl")] == [None, 3]


def test_a_run_encodes_a_long_video_once_and_whatever_the_batch(monkeypatch):
    smol, passes, encoding = tiny.vlm("smolvlm"), [], mm.VisionAdapter.encoding
    monkeypatch.setattr(mm.VisionAdapter, "encoding", lambda *a: passes.append(1) or encoding(*a))
    film(Path("long.mp4"), *range(40))
    source = table("a.jsonl", *({"video": "long.mp4", "question": f"Is it {word}?"} for word in ("red", "big", "odd")))
    for size in (1, 3):
        passes.clear()
        mm.run(source, f"{size}.jsonl", model=smol, fps=1, methods="vcd", temperature=1, batch_size=size, **QUIET)
        assert len(passes) == 2 * 40
    assert [line["answer"] for line in lines("1.jsonl")] == [line["answer"] for line in lines("3.jsonl")]


def test_a_comparison_and_its_report(vlm):
    film(Path("other.mp4"), 4, 4, 4, 4)
    asked = [{"video": name, "question": "Is there a cat?", "label": "no"} for name in ("clip.mp4", "other.mp4")]
    sets = ["framedrop", "framedrop:even=true", "frames=2"]
    mm.compare("pope", table("a.jsonl", *asked), sets, output="report", model=vlm, fps=1, **QUIET)
    counts = [[line["stats"]["counts"]["frames"] for line in lines(path)] for path in Path("report").rglob("*.jsonl")]
    assert sorted(counts) == [[1, 1], [3, 1], [3, 1], [3, 2]]
    assert Path("report/report.html").exists()


def test_the_commands(saved, capsys, monkeypatch):
    model = ("--model", saved, "--max-new-tokens", 3)
    said = command(capsys, "ask", "clip.mp4", *model, "--fps", 1, "-m", "framedrop", "--show-kept", "a.png", "--json")
    assert json.loads(said.out)["stats"]["counts"] == {"frames_dropped": 3, "frames": 3}
    assert Image.open("a.png").width == 10 + 6 * 170

    monkeypatch.setattr(sys, "stdin", io.StringIO("What?\n/video clip.mp4\nAnd this?\n"))
    assert command(capsys, "chat", "clip.mp4", *model, "--frames", 2).err.count("tokens in") == 2

    shown = command(capsys, "run", "clip.mp4", *model, "--frames", 3, "--dry-run").out
    assert "64x48, 3 frames from 1.0 to 5.0 s, 12 tokens" in shown and "Describe this video." in shown
    command(capsys, "run", "clip.mp4", *model, "--frames", 3, "-o", "out.jsonl")
    command(capsys, "export", "out.jsonl", "-o", "review.html")
    assert "data:image/jpeg" in Path("review.html").read_text()

    Path("cut.mp4").write_bytes(Path("clip.mp4").read_bytes()[:900])
    assert "truncated" in command(capsys, "ask", "cut.mp4", "--model", "never/loaded", status=2).err


def test_check_compares_a_video_with_stock(vlm):
    report = mm.check(vlm, methods="framedrop+tcd", speed=False)
    assert report.ok and "A video equals stock" in str(report)


def test_the_server(vlm, clip):
    def post(*urls, **fields):
        parts = [{"type": "video_url", "video_url": {"url": own}} for own in urls]
        return served.http.post(CHAT, json={"messages": user(*parts), "max_tokens": 4, "temperature": 0, **fields})

    with serving(vlm, max_frames=8, options={"frames": 2}) as served:
        for fields in ({"frames": 4}, {"fps": 1, "methods": "framedrop+tcd:stride=2"}, {}):
            expected, reply = (
                vlm.ask(clip, "What?", **(fields or {"frames": 2}), **SHORT),
                post(url(clip), **fields).json(),
            )
            assert reply["choices"][0]["message"]["content"] == expected.text
            assert reply["usage"]["prompt_tokens"] == expected.stats.prompt_tokens

        refused = {
            "must be a data URL": post(str(clip)),
            "Links and paths": post(f"{served.url}/health"),
            "truncated": post(url(clip)[:1222]),
            "limit here is 8": post(url(clip), frames=9),
            "limit here is 4": post(url(clip), url(clip), frames=5),
            "Give one of them": post(url(clip), frames=2, fps=1),
            "9 images and videos": post(*[url(clip)] * 9),
            "CODE is for images": post(url(clip), methods="code"),
            "TCD needs a video": post(url(clip), methods="tcd"),
        }
        for message, response in refused.items():
            assert response.status_code == 400 and message in response.json()["error"]["message"]
        assert post(url(clip)).status_code == 200


def test_the_manual(monkeypatch):
    monkeypatch.setattr(mm, "load", lambda name: tiny.vlm("smolvlm"))
    names = {}
    for block in blocks(REPOSITORY / "docs/video.md", "python"):
        exec(block, names)
    assert names["answer"].stats.counts == {"frames_dropped": 5, "frames": 3}
