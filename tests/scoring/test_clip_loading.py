import sys

import pytest
import torch

from mmdecode import MMDecodeError
from mmdecode.utils.clip import Clip
from tests.support import tiny, tiny_clip


def test_cosines_pair_every_image_with_every_text(tmp_path):
    clip = Clip.load(tiny_clip.save(tmp_path))
    images, texts = [tiny.picture(0), tiny.picture(1)], ["a cat", "a dog", "word " * 200]
    cosines = clip.cosines(images, texts)
    with torch.no_grad():
        image = clip.model.encode_image(clip.preprocess(images[1])[None])
        text = clip.model.encode_text(clip.tokenizer(texts[2:]))
    assert cosines.shape == (2, 3)
    assert cosines[1, 2].item() == pytest.approx(torch.cosine_similarity(image, text).item(), abs=1e-5)


def test_a_model_without_weights_is_refused(tmp_path):
    name = tiny_clip.save(tmp_path)
    (tmp_path / "open_clip_model.safetensors").unlink()
    for missing in (name, "ViT-B-32", "ViT-B-32/no-such-file.pt", "Nothing/openai"):
        with pytest.raises(MMDecodeError, match="CLIP model"):
            Clip.load(missing)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(MMDecodeError, match=r"mmdecode\[clip\]"):
        Clip.load()
