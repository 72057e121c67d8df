"""SmolVLM2-256M with its real weights, on real clips."""

import av
import pytest

import mmdecode as mm
from mmdecode.defaults import DEFAULT_VIDEO_MODEL
from tests.conftest import unavailable
from tests.support.videos import stock_inputs

pytestmark = pytest.mark.real

# Stock's answer, from data/videos/README.md of the evaluation data.
REFERENCE = [378, 3341, 24807, 253, 2232, 2408, 2430, 1341, 327, 2733, 253, 913]


@pytest.fixture(scope="module")
def vlm():
    try:
        return mm.load(DEFAULT_VIDEO_MODEL, device="cpu", dtype="float32")
    except mm.MMDecodeError as error:
        unavailable(f"the model could not be downloaded: {error}")


def test_the_promises(vlm, clips):
    with av.open(str(clips / "bottles.mp4")) as container:
        frames = [own.to_image() for at, own in enumerate(container.decode(video=0)) if at in (89, 388, 701, 1090)]
    video = mm.Video(frames, [2.983, 13.006, 23.497, 36.536], duration=39.855)
    options = {"max_new_tokens": len(REFERENCE), "memory": mm.Engine(vlm.adapter).memory}

    inputs = stock_inputs(vlm.processor, [([video], "Describe this video.")])
    stock = vlm.model.generate(**inputs, max_new_tokens=len(REFERENCE))[0, 351:].tolist()
    assert vlm.ask(video, **options).tokens == stock == REFERENCE

    sampled = {**options, "temperature": 1.0}
    alone = vlm.ask(video, methods="tcd:stride=2+evs:keep=0.5", seed=3, **sampled)
    questions = ["How many bottles are there?", "Describe this video."]
    together = vlm.ask_many(video, questions, methods="tcd:stride=2+evs:keep=0.5+ngram", seed=[2, 3], **sampled)
    assert together[1].tokens == alone.tokens != stock


def test_framedrop_keeps_every_car_and_little_of_the_empty_road(vlm, clips):
    class Kept(mm.Method):
        def prepare(self, row):
            times.extend(visual.frame.seconds for visual in row.prompt.images)
            return vlm.prompt(None, "Hello")

    times = []
    vlm.ask(clips / "cars.mp4", fps=1, max_side=512, methods=["framedrop", Kept()], max_new_tokens=1)
    assert len(times) <= 20
    for start, stop in [(5, 8), (15, 18), (26, 27)]:
        assert sum(start <= time <= stop for time in times) >= stop - start
