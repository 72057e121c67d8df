"""The image generators, on each supported release."""

import pytest
import torch

import mmdecode as mm
from tests.support import generators, slow

GREEDY = {"temperature": 0, "methods": "jacobi:window=4"}
RUNTIMES = pytest.mark.parametrize("runtime", ["auto", "portable"])


@RUNTIMES
@torch.no_grad()
def test_janus(runtime):
    """The reference is a loop without a cache, since stock drawing fails in some releases."""
    model, processor = generators.janus()
    chat = [{"role": "user", "content": [{"type": "text", "text": "a fox"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = model.get_input_embeddings()(
        processor(text=[text], generation_mode="image", return_tensors="pt").input_ids
    )

    def logits(tokens):
        codes = model.prepare_embeddings_for_image_generation(torch.tensor([tokens]).long())
        states = model.model.language_model(inputs_embeds=torch.cat([prompt, codes], 1)).last_hidden_state
        return model.model.generation_head(states[0, -1])

    picture = mm.wrap(model, processor).draw("a fox", guidance=1, runtime=runtime, **GREEDY)
    assert picture.tokens == slow.greedy(logits, 16) and picture.image.size == (8, 8)


@RUNTIMES
def test_emu3(runtime):
    model, processor = generators.emu3()
    inputs = processor(text=["a fox"], return_for_image_generation=True, ratio="2:2", image_area=4 * 64)
    ids, codes = torch.tensor(inputs["input_ids"]), model.model.vocabulary_mapping.image_tokens
    row_end, *ends = processor.tokenizer.convert_tokens_to_ids(
        ["<|extra_200|>", "<|extra_201|>", "<|image end|>", "</s>"]
    )
    allowed = [codes, codes, [row_end]] * 2 + [[token] for token in ends]
    stock = model.generate(
        ids,
        prefix_allowed_tokens_fn=lambda row, so_far: allowed[len(so_far) - ids.shape[1]],
        max_new_tokens=len(allowed),
        do_sample=False,
    )
    picture = mm.wrap(model, processor).draw("a fox", size=(4, 4), guidance=1, runtime=runtime, **GREEDY)
    assert picture.tokens == stock[0, ids.shape[1] :].tolist() and picture.image.size == (4, 4)


@RUNTIMES
def test_imagegpt(runtime):
    model, processor = generators.imagegpt()
    stock = model.generate(torch.full((1, 1), 32), max_length=37, do_sample=False)[0, 1:]
    assert mm.wrap(model, processor).draw(runtime=runtime, **GREEDY).tokens == stock.tolist()


@RUNTIMES
def test_llamagen(runtime):
    """transformers has no such model, so these are the tokens that the newest release gives."""
    picture = generators.llamagen(grid=3).draw(7, guidance=2, temperature=1.0, seed=0, runtime=runtime)
    assert picture.tokens == [1, 46, 40, 46, 26, 28, 46, 1, 46]
