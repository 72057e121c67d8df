import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

import mmdecode as mm
from mmdecode.utils.images import open_image
from tests.dropping import models
from tests.support import calls, slow, tiny
from tests.support.drafters import Oracle


def marked(tiles, rows=3):
    """A soft picture of 3 columns of tiles, with fine stripes in some of them."""
    image = tiny.picture(0, (96, 32 * rows))
    for tile in tiles:
        left, top = tile % 3 * 32 + 12, tile // 3 * 32 + 12
        for x in range(8):
            ImageDraw.Draw(image).line((left + x, top, left + x, top + 8), "white" if x % 2 else "black")
    return image


def by_hand(processor, images, tiles, text):
    """The inputs of a stock call that has only those tiles of each image."""
    parts, pixels = [], []
    for image, own in zip(images, tiles, strict=True):
        every = processor.image_processor([[image]], return_tensors="pt")["pixel_values"][0]
        pixels.append(every[[*own, -1]])
        rows = [
            "".join(f"|<row_{row + 1}_col_{tile % 3 + 1}>@" for tile in own if tile // 3 == row) + "\n"
            for row in sorted({tile // 3 for tile in own})
        ]
        parts.append("".join(rows) + "\n" * bool(own) + "|<global-img>@|")
    prompt = f"<s>u:{''.join(parts)}{text}.a:".replace("|", "<fake_token_around_image>").replace("@", "<image>" * 16)
    return {**processor.tokenizer([prompt], return_tensors="pt"), "pixel_values": torch.cat(pixels)[None]}


@pytest.mark.parametrize(
    ("keep", "tiles", "rows"),
    [
        (0.4, [[0, 1, 8]], [3]),
        (0.3, [[2, 3]], [3]),
        (0.05, [[]], [3]),
        (0.4, [[3, 5, 6], [1, 2]], [3, 2]),
    ],
)
def test_it_equals_stock_on_the_tiles_with_fine_detail(keep, tiles, rows):
    model, processor = models.build("idefics3")
    images, encoded = list(map(marked, tiles, rows)), []
    inputs, batch = by_hand(processor, images, tiles, "What?"), tiny.inputs(processor, [(images, "What?")])
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    with model.model.vision_model.register_forward_hook(lambda _, __, output: encoded.append(len(output[0]))):
        ours = mm.generate(model, **batch, methods=mm.TileDrop(keep), **options)
    torch.testing.assert_close(ours.logits, model.generate(**inputs, **options).logits, atol=1e-3, rtol=1e-3)
    assert sum(encoded) == inputs["pixel_values"].shape[1] == ours.stats[0].visual_tokens_kept / 16
    assert torch.equal(ours.sequences[:, :-8], batch["input_ids"])


def test_keeping_all_and_single_tiles_equal_stock():
    model, processor = tiny.shared("smolvlm")
    for keep, options in ((1, {}), (0.3, {"size": {"longest_edge": 32}})):
        batch = tiny.inputs(processor, tiny.QUESTIONS, **options)
        ours = mm.generate(model, **batch, methods=mm.TileDrop(keep), max_new_tokens=8)
        assert slow.new_tokens(ours, batch) == slow.new_tokens(model.generate(**batch, max_new_tokens=8), batch)


@pytest.mark.parametrize("dropper", ["visionzip", "mustdrop"])
def test_it_combines_with_a_guide_a_dropper_and_drafts(dropper):
    vlm, methods = mm.wrap(*models.build("idefics3")), ["tiledrop:keep=0.4", "vcd", f"{dropper}:keep=0.5"]
    questions, encoded = [(marked([0, 4, 5]), "What?"), (marked([0, 4, 5]), "Why so?"), (marked([1], 2), "Hm?")], []
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    with vlm.model.model.vision_model.register_forward_hook(lambda *_: encoded.append(1)):
        alone = [vlm.ask(*pair, methods=methods, seed=seed, **options) for seed, pair in enumerate(questions)]
    assert len(encoded) == 2 * (4 + 4 + 3)
    assert [answer.stats.visual_tokens_kept for answer in alone] == pytest.approx([32, 32, 24], abs=0.5)
    tokens = [answer.tokens for answer in alone]
    together = vlm.ask_many(questions, methods=[*methods, Oracle(tokens)], seed=[0, 1, 2], **options)
    assert [answer.tokens for answer in together] == tokens


@pytest.mark.parametrize(
    "guide", ["ritual", "icd", "m3id", "damro", "revisit", "code:length=3", "vdgd:length=3", "savcd", "opera:beams=2"]
)
def test_no_guide_encodes_a_tile_that_was_dropped(guide):
    vlm, image, encoded = mm.wrap(*models.build("idefics3")), marked([4, 5]), []
    tiles = vlm.processor.image_processor([[image]], return_tensors="pt")["pixel_values"][0]

    def note(module, arguments, named):
        encoded.extend(at for at, tile in enumerate(tiles) if torch.equal(tile, named["pixel_values"][0]))

    with vlm.model.model.vision_model.register_forward_pre_hook(note, with_kwargs=True):
        stats = vlm.ask(image, methods=["tiledrop:keep=0.3", guide, "pooldrop"], max_new_tokens=3, seed=0).stats
    assert encoded == [4, 5, 9]
    assert stats.visual_tokens_kept == 12


def test_a_second_question_reuses_the_tiles_and_their_prefill():
    vlm, lengths = mm.wrap(*models.build("idefics3")), []
    with vlm.model.model.text_model.layers[0].mlp.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1])):
        asking = calls.call(vlm, "tiledrop", batch_size=1, max_new_tokens=1)
        list(asking.engine.run(asking.ask(marked([4]), question, 0) for question in ("What?", "Why?")))
    assert lengths[0] > 64
    assert lengths[1] == len("|Why?.a:")


def test_a_blank_image_and_a_second_tiledrop():
    vlm = mm.wrap(*models.build("idefics3"))
    blank = Image.fromarray(np.zeros((96, 96, 3), np.uint8))
    assert vlm.ask(blank, methods="tiledrop:keep=0.5", max_new_tokens=1).stats.visual_tokens_kept == 5 * 16
    with pytest.raises(mm.MMDecodeError, match="given twice"):
        vlm.ask(blank, methods="tiledrop+tiledrop")


def test_smolvlm_reads_a_small_sign_from_two_tiles_that_it_cannot_read_from_the_overview(smolvlm, photos):
    image, options = ImageOps.fit(open_image(photos[0]), (2048, 1536)), {"max_new_tokens": 20}
    ImageDraw.Draw(image).rectangle((1100, 700, 1390, 745), "white")
    ImageDraw.Draw(image).text((1110, 710), "velvet harbor spider", "black", ImageFont.load_default(22))
    asking = calls.call(smolvlm, "tiledrop:keep=0.2", **options)
    (output,) = asking.run([asking.ask(image, "Transcribe the text.", 0)])
    row = output.row
    text = smolvlm.processor.tokenizer.decode(row.prompt.ids).replace("<image>" * 64, "@")
    tile, delimiter = r"<row_\d_col_\d>@", "<fake_token_around_image>"
    assert re.search(f"User:{delimiter}{tile}\n?{delimiter}{tile}\n\n{delimiter}<global-img>@{delimiter}Tra", text)
    assert "velvet harbor spider" in asking.answer(output).text.lower()
    assert "velvet" not in smolvlm.ask(image, "Transcribe the text.", max_side=512, **options).text.lower()
