from dataclasses import replace
from math import inf

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.nn import functional as F
from torch.testing import assert_close

import mmdecode as mm
from mmdecode.hallucination.agla import masked
from mmdecode.utils.blip import Matcher
from tests.hallucination.reference import Case, cut
from tests.hallucination.test_examples import close, with_branch
from tests.hallucination.test_guides import agrees
from tests.support import tiny

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "is", "this", "?"]
GRID = torch.rand(24, 24, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    """The folder of a matcher with random weights, whose embeddings have rows for [DEC] and [ENC]."""
    folder = tmp_path_factory.mktemp("blip")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": len(WORDS) + 2, "bos_token_id": len(WORDS), "sep_token_id": 3}
    config = tf.BlipConfig(text_config=text, vision_config=tiny.vision_config(), image_text_hidden_size=16)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        model = tf.BlipForImageTextRetrieval(config)
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            weight.normal_(0, 0.2)
        model.text_proj.bias.fill_(3)  # so that the cosine is well above 0
        model.vision_proj.bias.fill_(3)
    tokenizer = tf.BertTokenizer({word: number for number, word in enumerate(WORDS)})
    model.save_pretrained(folder)
    tf.BlipProcessor(tf.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer).save_pretrained(folder)
    return str(folder)


def gradcam(folder, image, text):
    """By the stock model's own forward pass, and a backward pass through all of it."""
    model = tf.BlipForImageTextRetrieval.from_pretrained(folder)
    inputs = tf.BlipProcessor.from_pretrained(folder)(image, text, return_tensors="pt")
    cosine = model(**inputs, use_itm_head=False).itm_score.item()
    inputs["input_ids"][0, 0] = len(WORDS) + 1
    seen = []
    model.text_encoder.encoder.layer[2].crossattention.self.register_forward_hook(
        lambda _, __, out: seen.append(out[1])
    )
    match = model(**inputs).itm_score[0, 1]
    seen[0].retain_grad()
    match.backward()
    return (seen[0] * seen[0].grad.relu())[0, :, 1:-1, 1:].mean((0, 1)).view(4, 4).detach(), cosine


def test_example():
    shown = np.array(masked(Image.new("RGB", (384, 384), "white"), GRID, 0.4 / 2))[:, :, 0] > 0
    assert shown.sum() == 117_965
    scores = with_branch(mm.AGLA(), [1, 1.5, 0, 3, -1])
    close(scores, [4, 4.5, -inf, -inf, -inf])
    close(scores.softmax(-1), [0.377541, 0.622459, 0, 0, 0])
    assert mm.AGLA().controls() == [mm.Ablation("agla:alpha=0", mm.AGLA(0), 0.5), mm.Sharpening(3)]


def test_the_mask_follows_the_blurred_map():
    large = F.interpolate(GRID[None, None], (384, 384), mode="bicubic")[0, 0].numpy()
    blurred = gaussian_filter(large, 7.68, mode="constant") / gaussian_filter(
        np.ones_like(large), 7.68, mode="constant"
    )
    expected = blurred >= np.sort(blurred, axis=None)[::-1][int(384**2 * 0.8)]
    shown = np.array(masked(Image.new("RGB", (384, 384), "white"), GRID, 0.2))[:, :, 0] > 0
    assert (shown != expected).sum() < 10  # pixels that tie within rounding


@pytest.mark.parametrize(("grid", "hide"), [(torch.full((3, 3), 0.7), 0.5), (GRID, 0), (GRID, -0.1)])
def test_a_flat_map_or_no_match_hides_nothing(grid, hide):
    assert masked(tiny.picture(0), grid, hide) == tiny.picture(0)


def test_the_matcher_equals_stock_grad_cam_even_in_inference_mode(blip):
    expected, cosine = gradcam(blip, tiny.picture(0), "What is this?")
    with torch.inference_mode():
        grid, found = Matcher.load(blip)(tiny.picture(0), "What is this?")
    assert_close(grid / expected.max(), expected / expected.max(), atol=1e-4, rtol=0)
    assert found == pytest.approx(cosine, abs=1e-5)


def added(case, local):
    def scores(tokens):
        z = case.logits(tokens)
        return cut(z + 2 * replace(case, image=local).logits(tokens), z, 0.1)

    return scores


def test_greedy_equals_the_slow_version(case):
    """Saliency rises to the right, so the left quarter goes."""
    local, questions = case.image.copy(), []
    local.paste((0, 0, 0), (0, 0, 8, local.height))

    def saliency(image, question):
        questions.append(question)
        return np.arange(16.0)[None], 0.501

    agrees(case, mm.AGLA(beta=0.1, saliency=saliency), lambda case: added(case, local), 16)
    assert questions == [case.text]


def test_it_runs_with_the_matcher(blip):
    case = Case(*tiny.shared("llava"), tiny.picture(0, (32, 32)), "What is this?")
    grid, cosine = gradcam(blip, case.image, case.text)
    assert cosine > 0.2
    agrees(case, f"agla:beta=0.1,saliency={blip}", lambda case: added(case, masked(case.image, grid, cosine / 2)), 16)


def test_the_neutral_setting_loads_no_matcher():
    ask = tiny.vlm("llava").ask
    neutral = ask(tiny.picture(0), methods="agla:alpha=0,beta=0,saliency=nowhere", max_new_tokens=8)
    assert neutral.tokens == ask(tiny.picture(0), max_new_tokens=8).tokens


@pytest.mark.parametrize("result", [None, [1, 2], [[1, float("nan")]], ([[1, 2]], 7), "map"])
def test_a_bad_saliency_is_refused(result):
    with pytest.raises(mm.MMDecodeError, match="must give a finite map"):
        tiny.vlm("llava").ask(tiny.picture(0), methods=mm.AGLA(saliency=lambda *_: result))


def test_another_kind_of_model_is_refused(tiny_folder):
    with pytest.raises(mm.MMDecodeError, match=r"Cannot load the BLIP matcher.*it is a llava model"):
        tiny.vlm("llava").ask_many([], methods=mm.AGLA(saliency=tiny_folder))
