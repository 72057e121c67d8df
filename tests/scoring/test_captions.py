import hashlib
import json
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import safetensors.torch
import torch

import mmdecode as mm
from mmdecode.scoring import synonyms as table
from tests.support import tiny, tiny_clip


@pytest.mark.parametrize(
    ("caption", "objects"),
    [
        ("A bus, two buses, minibuses and busses.", ["bus"] * 4),
        ("Ties under blue skies, skis and bow ties.", ["tie", "skis", "tie"]),
        ("Women, children, puppies, knives and mice", ["person", "person", "dog", "knife", "mouse"]),
        ("The dog's hot dogs and wine glasses", ["dog", "hot dog", "wine glass"]),
        ("A baby cat on a passenger train by the train tracks", ["cat", "train"]),
        ("A seat by the toilet", ["toilet"]),
        ("A seat at the DINING TABLE, and no dog-like toy", ["chair", "dining table"]),
    ],
)
def test_objects_in_a_caption(synonyms, caption, objects):
    found = table.Synonyms.load(synonyms)
    assert [token.word for token in found.objects(found.words(caption))] == objects


def test_a_table_is_read_as_typed_but_the_official_one_keeps_its_blind_spots(formats):
    typed = table.Synonyms("Cat,Kitten ,\N{NO-BREAK SPACE}tabby,\r\n\nbus,  school  coach")
    found = typed.objects(typed.words("Kittens, a tabby, school coaches"))
    assert [token.word for token in found] == ["cat", "cat", "bus"]
    official = table.Synonyms.load(formats / "chair/synonyms.txt")
    assert official.objects(official.words("An iPhone, a cheesecake and a motor bike")) == []


def test_chair_pools_over_captions(synonyms, write):
    captions = [
        {"image": "COCO_val2014_000000000001.jpg", "answer": "A dog, a dog and a cat."},
        {"image": "holiday/Beach.PNG", "answer": "A man a man a man"},
    ]
    for labels in (
        write("objects.json", {"1": ["cat", "bus"], "beach.png": ["Woman"]}),
        write("objects.csv", 'image,objects\n1,"cat, bus"\nbeach.png,person\n'),
    ):
        scores = mm.score("chair", captions, labels, synonyms=synonyms)
        found = [scores[key] for key in ("chair_s", "chair_i", "recall", "length", "repetition")]
        assert found == pytest.approx([1 / 2, 2 / 6, 2 / 3, (9 + 6) / 2, 1 / 9])
    with pytest.raises(mm.MMDecodeError, match=r"do not cover 1 of 2.*'beach'"):
        mm.score("chair", captions, write("few.json", {"1": ["cat"]}), synonyms=synonyms)


def test_a_caption_is_judged_by_its_own_objects_even_if_names_repeat(synonyms):
    captions = [{"image": f"{name}/1.jpg", "objects": [name], "answer": f"A {name}."} for name in ("cat", "dog")]
    scores = mm.score("chair", captions, synonyms=synonyms)
    assert (scores["chair_s"], scores["recall"]) == (0, 1)


def instances(count):
    outline = [[round(1.37 * point, 2) for point in range(120)]]
    notes = [
        {"segmentation": outline, "image_id": number % 50, "category_id": 7, "id": number} for number in range(count)
    ]
    notes.append({"segmentation": {"counts": [1, 2], "size": [3, 4]}, "image_id": 1, "category_id": 9})
    images = [{"id": number, "file_name": f"{number:012}.jpg"} for number in range(51)]
    return {"images": images, "annotations": notes, "categories": [{"id": 7, "name": "dog"}, {"id": 9, "name": "bus"}]}


def test_coco_outlines_are_never_loaded(synonyms, write):
    path = write("instances_val.json", instances(10_000))
    captions = [{"image_id": 1, "caption": "A dog on a bus."}, {"image_id": 50, "caption": "A dog."}]
    tracemalloc.start()
    scores = mm.score("chair", captions, path, synonyms=synonyms)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size  # parsing it whole takes six times that
    assert (scores["chair_s"], scores["recall"]) == (0.5, 1)
    assert "lack COCO's human captions" in scores["notes"][0]


def test_human_captions_complete_the_instances(synonyms, write):
    folder = write("annotations/instances_val.json", instances(50)).parents[1]
    human = [{"image_id": 2, "caption": 'A kitten and "segmentation": [1].'}]
    captions = write("annotations/captions_val.json", {"annotations": human})
    scores = mm.score("chair", [{"image_id": 2, "caption": "A dog and a cat."}], folder, synonyms=synonyms)
    assert (scores["chair_s"], scores["recall"], scores["notes"]) == (0, 1, [])
    alone = captions.with_name("instances_val.json")
    assert mm.score("chair", [{"image_id": 2, "caption": "A dog and a cat."}], alone, synonyms=synonyms) == scores
    with pytest.raises(mm.MMDecodeError, match="only captions"):
        mm.score("chair", [{"image_id": 2, "caption": "A dog."}], captions, synonyms=synonyms)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Stands in for the table's address. It serves `content`, or 404 if that is `None`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(404 if server.content is None else 200)
            self.end_headers()
            self.wfile.write(server.content or b"")

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.content, server.requests = b"cat, kitten\n", 0
    monkeypatch.setattr(table, "URL", f"http://127.0.0.1:{server.server_port}/synonyms.txt")
    monkeypatch.setattr(table, "SHA256", hashlib.sha256(server.content).hexdigest())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


KITTEN = [{"image": "1.jpg", "objects": ["cat"], "answer": "A kitten."}]


def test_the_table_is_downloaded_once_and_again_if_damaged(server, tmp_path):
    assert [mm.score("chair", KITTEN)["recall"] for _ in range(2)] == [1, 1]
    assert server.requests == 1
    (cached,) = (tmp_path / "cache/mmdecode").iterdir()
    cached.write_text("cat")
    assert (mm.score("chair", KITTEN)["recall"], server.requests) == (1, 2)


@pytest.mark.parametrize(("content", "message"), [(b"dog, kitten\n", "wrong SHA-256"), (None, "404")])
def test_a_failed_download_names_the_way_out_and_keeps_nothing(server, tmp_path, content, message):
    server.content = content
    with pytest.raises(mm.MMDecodeError, match=f"{message}.*--synonyms"):
        mm.score("chair", KITTEN)
    assert not (tmp_path / "cache").exists()


def test_the_pinned_hash_is_the_official_tables(formats):
    assert hashlib.sha256((formats / "chair/synonyms.txt").read_bytes()).hexdigest() == table.SHA256


def test_amber_captions_by_hand(formats):
    responses = [
        # Nouns: man (person), street (road), dogs and cloud (both tempting), boat (absent); "watch" is a verb here.
        {"id": 1, "response": "A man on a street, with dogs that watch the cloud and a boat."},
        # The truth lists "ship" twice, and only the first can be covered. "individual" is a safe word.
        {"id": 2, "response": "Two ships and an individual."},
        {"id": 3, "response": "Nothing."},
        {"id": 4, "response": "A watch."},
    ]
    scores = mm.score("amber", responses[::-1], formats / "amber")
    expected = {"chair": 3 / 8, "cover": 4 / 27, "hal": 1 / 4, "cog": 2 / 20}
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert "f1" not in scores
    with pytest.raises(mm.MMDecodeError, match="1 of 4 questions have no answer"):
        mm.score("amber", responses[1:], formats / "amber/annotations.json")


def test_amber_counts_no_as_positive(formats):
    annotations = json.loads((formats / "amber/annotations.json").read_text())
    responses = [{"id": row["id"], "response": "No" if row["id"] > 1004 else "A dog, a sky."} for row in annotations]
    scores = mm.score("amber", responses, formats / "amber/annotations.json")
    share = sum(row["truth"] == "no" for row in annotations) / 24
    assert (scores["precision"], scores["recall"], scores["yes_ratio"]) == pytest.approx((share, 1, 0))
    assert scores["amber_score"] == pytest.approx((1 - 5 / 8 + 2 * share / (share + 1)) / 2)
    sizes = {name: group["n"] for name, group in scores["groups"].items()}
    assert sizes == {
        "generative": 4,
        "attribute": 12,
        "state": 4,
        "number": 4,
        "action": 4,
        "existence": 4,
        "relation": 8,
    }


@pytest.mark.parametrize("sign", [1, -1])
def test_clipscore_follows_its_formula(tmp_path, write, sign):
    name = tiny_clip.save(tmp_path)
    weights = safetensors.torch.load((tmp_path / "open_clip_model.safetensors").read_bytes())
    weights["visual.proj"] *= sign  # negative cosines must count as 0
    safetensors.torch.save_file(weights, tmp_path / "open_clip_model.safetensors")
    import open_clip

    model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{name}")
    texts = [f"{word} " * count for word in ("cat", "a red bus", "sky", "x") for count in (1, 3, 90)]
    references = ["a dog", "two cats"]
    expected = []
    for number, text in enumerate(texts):
        tiny.picture(number).save(tmp_path / f"{number}.png")
        with torch.no_grad():
            image = model.eval().encode_image(preprocess(tiny.picture(number))[None])
            words = model.encode_text(open_clip.tokenize([f"A photo depicts {each}" for each in (text, *references)]))
        score = 2.5 * max(0, torch.cosine_similarity(image, words[:1]).item())
        nearest = torch.cosine_similarity(words[:1], words[1:]).max().item()
        expected.append((score, 2 * score * nearest / (score + nearest)))
    answers = write("answers.jsonl", [{"image": f"{number}.png", "answer": text} for number, text in enumerate(texts)])
    human = [{"image_id": number, "caption": text} for number in range(len(texts)) for text in references]
    scores = mm.score("clip", answers, write("captions.json", {"annotations": human}), clip_model=name, device="cpu")
    assert all((score > 0) == (sign > 0) for score, _ in expected)
    assert [scores["clip_score"], scores["ref_clip_score"]] == pytest.approx(torch.tensor(expected).mean(0), abs=1e-5)
    with pytest.raises(mm.MMDecodeError, match="--images"):
        mm.score("clip", [{"image": "nowhere.png", "answer": "A cat."}], clip_model=name)
