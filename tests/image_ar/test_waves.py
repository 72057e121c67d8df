"""Many tokens a pass: against slow versions, and the promises that every request keeps."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers as tf

import mmdecode as mm
from mmdecode.adapters.generators.checkpoints import save
from mmdecode.api.drawing import drawing_of
from mmdecode.core import noise
from tests.runner.test_devices import HostReads
from tests.support import generators, tiny
from tests.support.plain_var import plain_var

CPU = torch.device("cpu")
ON_THE_ENGINE = ["var", "shared", "nar", "zipar"]
KINDS = [*ON_THE_ENGINE, "varcode", "student"]


@cache
def subject(kind):
    """A painter, and the options that make it this kind."""
    if kind == "zipar":
        return generators.llamagen(6), {"methods": mm.ZipAR(3)}
    if kind == "varcode":
        return generators.var(), {"methods": mm.VARCoDe(generators.var(1, width=32, depth=1), 2)}
    return generators.var(shared=True) if kind == "shared" else getattr(generators, kind)(), {}


def tokens_of(pictures):
    return torch.tensor([picture.tokens for picture in pictures])


def same(ours, theirs):
    """Exactly for codes; a student's tokens are vectors."""
    torch.testing.assert_close(
        tokens_of(ours), tokens_of(theirs), atol=1e-4 * isinstance(ours[0].tokens[0], list), rtol=0
    )


# Against slow versions


@pytest.mark.parametrize("runtime", ["tuned", "portable"])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (9, 0.8), (0, 0.5)])
def test_sampled_var_is_a_plain_loop_with_each_places_noise(top_k, top_p, runtime):
    painter, places = generators.var(), iter(range(1000))
    cut_offs = [tf.TemperatureLogitsWarper(1.3), tf.TopKLogitsWarper(top_k or 48), tf.TopPLogitsWarper(top_p)]

    def choose(logits):
        gumbel = noise.gumbel([noise.derive(5, next(places)) for _ in logits], 48, CPU)
        return (tf.LogitsProcessorList(cut_offs)(None, logits) + gumbel).argmax(-1)

    picture = painter.draw(4, seed=5, guidance=3, temperature=1.3, top_k=top_k, top_p=top_p, runtime=runtime)
    assert picture.tokens == plain_var(painter.generator, 4, 3, choose) and len(set(picture.tokens)) > 15


@pytest.mark.parametrize("scales", [1, 2, 3, 4])
def test_varcode_with_one_model_in_both_roles_is_plain_var(scales):
    painter, other = generators.var(), generators.var(1)
    plain = painter.draw_many([1, 2, 3], seed=0)
    relayed = painter.draw_many([1, 2, 3], seed=0, methods=mm.VARCoDe(painter, scales), batch_size=2)
    same(relayed, plain)
    assert {(own.stats.passes, own.stats.new_tokens) for own in relayed} == {(6, 88)}  # with the refiner's prefill

    mixed, first = painter.draw(1, seed=0, methods=mm.VARCoDe(other, scales)), [0, 1, 5, 14, 39][scales]
    assert mixed.tokens[:first] == plain[0].tokens[:first] and mixed.tokens != plain[0].tokens
    assert mixed.settings["approximate"] and not plain[0].settings["approximate"]


@pytest.mark.parametrize("family", ["llamagen", "janus", "emu3", "imagegpt"])
def test_zipar_with_a_full_window_is_plain_decoding(family):
    made = getattr(generators, family)()
    painter = mm.wrap(*made) if isinstance(made, tuple) else made
    prompt = {"class": 3, "text": "a fox", "nothing": None}[painter.generator.takes]
    options = {"seed": 1, "size": 8} if family == "emu3" else {"seed": 1}
    plain, columns = painter.draw(prompt, **options), 4 if family == "emu3" else painter.generator.grid[1]
    for window in (columns, columns + 5):
        assert painter.draw(prompt, methods=mm.ZipAR(window), **options).tokens == plain.tokens
    narrow = painter.draw(prompt, methods="zipar:window=2", **options)
    assert narrow.tokens != plain.tokens and narrow.stats.passes < plain.stats.passes and narrow.settings["approximate"]


@pytest.mark.parametrize("window", [2, 3, 4])
def test_zipar_with_row_markers_is_one_masked_pass(window):
    """Each token saw those before it that were fed no later, so one pass under that mask must give the same choices."""
    model, processor = generators.emu3()
    painter, rows, columns = mm.wrap(model, processor), 4, 5
    picture = painter.draw("a fox", size=(10, 8), guidance=1, temperature=0, methods=mm.ZipAR(window))
    assert picture.stats.passes == columns + (rows - 1) * window

    frame = painter.generator.frame((10, 8))
    prompt = list(painter.generator.prompt("a fox", frame).ids)
    fed = [0] * len(prompt)
    for row in range(rows):
        fed += [row * window + column + 1 for column in range(columns)] + [(row + 1) * window]
    fed, ids = torch.tensor(fed), torch.tensor([prompt + picture.tokens[: rows * (columns + 1)]])
    mask = torch.zeros(len(fed), len(fed)).masked_fill(~(fed <= fed[:, None]).tril(), -torch.inf)
    with torch.no_grad():
        logits = model.lm_head(model.model.text_model(ids, attention_mask=mask[None, None]).last_hidden_state[0])
    codes = torch.tensor(frame.codes)
    chosen = codes[logits[len(prompt) - 1 :, codes].argmax(-1)]
    assert torch.equal(frame.grid_of(chosen), frame.grid_of(torch.tensor(picture.tokens)))
    assert all(frame.marker(at) in (None, token) for at, token in enumerate(picture.tokens))


def test_var_works_out_its_vectors_once_and_never_stores_its_last_scale(monkeypatch):
    painter, calls, held = generators.var(), [], []
    painter.model.blocks[0].ada_lin.register_forward_hook(lambda *arguments: calls.append(1))
    drawing = drawing_of(painter.generator, {})
    runner, decode = drawing.engine.runner, type(drawing.engine.runner).decode

    def counting(*arguments):
        output = decode(*arguments)
        held.append({sequence.length + sequence.nodes for sequence in runner.cache.sequences.values()})
        return output

    monkeypatch.setattr(type(runner), "decode", counting)
    list(drawing.run([1], [0], lambda tokens: None))
    assert len(calls) == 2  # the class, and no class
    assert held == [{5}, {14}, {39}, {39}]


def test_a_students_steps_and_seeds_matter():
    painter = generators.student()
    one, two, other = painter.draw(1, seed=0, steps=1), painter.draw(1, seed=0), painter.draw(1, seed=1)
    assert (one.stats.passes, two.stats.passes) == (1, 2)
    assert one.tokens[:5] == two.tokens[:5] and one.tokens != two.tokens != other.tokens


# The promises


@pytest.mark.parametrize("kind", KINDS)
def test_a_picture_stands_alone(kind):
    (painter, options), labels, seeds = subject(kind), [1, 7, 1, 3, 9], [4, 5, 6, 7, 8]
    state = torch.get_rng_state()
    alone = [painter.draw(label, seed=seed, **options) for label, seed in zip(labels, seeds, strict=True)]
    for batch_size in (2, 5):
        same(painter.draw_many(labels[::-1], seed=seeds[::-1], batch_size=batch_size, **options)[::-1], alone)
    assert alone[0].tokens != alone[2].tokens and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("cache_bytes", [None, 1.2e5], ids=["room", "preempted"])
@pytest.mark.parametrize("kind", ON_THE_ENGINE)
def test_pictures_at_different_waves_share_a_pass(kind, cache_bytes):
    painter, options = subject(kind)
    wishes = [{"guidance": 1 + at % 3, "temperature": at % 2, "top_k": 5 * at, **options} for at in range(6)]
    alone = [painter.draw(at, seed=at, **own).tokens for at, own in enumerate(wishes)]
    drawings = [drawing_of(painter.generator, own) for own in wishes]
    waiting = [own.request(own.prompt(at), at, tag=at) for at, own in enumerate(drawings)]
    engine, done = mm.Engine(painter.generator, mm.EngineConfig(cache_bytes=cache_bytes)), {}
    while len(done) < len(wishes):
        if waiting:
            engine.add(waiting.pop())
        done |= {output.tag: output for output in engine.step() if output.finished}
    assert [drawings[at].picture(done[at], at).tokens for at in range(6)] == alone
    assert any(output.stats.preemptions for output in done.values()) == bool(cache_bytes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_good_guest(kind):
    painter, options = subject(kind)
    before = {name: value.clone() for name, value in painter.model.state_dict().items()}
    expected = [painter.draw(label, seed=0, **options) for label in range(4)]

    def interrupt(sketch):
        if sketch.done > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        painter.draw(1, on_preview=interrupt, **options)
    with ThreadPoolExecutor(2) as threads:
        same(list(threads.map(lambda label: painter.draw(label, seed=0, **options), range(4))), expected)
    torch.testing.assert_close(painter.model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("var", {"methods": "jacobi"}, "Jacobi is for decoding token by token, and VAR"),
        ("nar", {"methods": "jacobi"}, "token by token, and NAR"),
        ("nar", {"methods": "zipar"}, "for raster generators"),
        ("var", {"methods": "recap"}, "continuous"),
        ("var", {"steps": 2}, "does not apply"),
        ("var", {"compile": True}, "Llama-shaped"),
        ("var", {"size": 16}, "7x7 pixels only"),
        ("zipar", {"methods": "zipar+jacobi"}, "ZipAR draws many tokens a pass"),
        ("zipar", {"methods": "zipar:window=1"}, "between 2 and"),
        ("zipar", {"methods": "varcode"}, "VARCoDe is for VAR"),
        ("var", {"methods": "varcode:refiner=absent.pth"}, "does not exist"),
        ("student", {"guidance": 2}, "takes no guidance"),
        ("student", {"temperature": 0}, "takes no temperature"),
        ("student", {"top_k": 5}, "does not apply"),
        ("student", {"steps": 3}, "from 1 to 2"),
        ("student", {"methods": "zipar"}, "takes no ZipAR"),
    ],
)
def test_refusals(kind, options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        subject(kind)[0].draw(1, **options)


@pytest.mark.parametrize(
    ("refiner", "scales", "message"),
    [
        ({"sides": (1, 2, 3, 4, 7)}, 2, "differ in sides"),
        ({"classes": 5}, 2, "differ in classes"),
        ({"codes": 32}, 2, "differ in vocabulary"),
        ({}, 5, "has 5 scales"),
    ],
)
def test_varcodes_models_must_fit(refiner, scales, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        generators.var().draw(1, methods=mm.VARCoDe(generators.var(**refiner), scales))


@pytest.mark.parametrize("kind", KINDS)
def test_there_is_nothing_to_draft(kind):
    painter, options = subject(kind)
    assert "jacobi" not in str(painter.draw(1, draft="auto", **options).settings["methods"])


def test_zipar_is_not_for_text():
    with pytest.raises(mm.MMDecodeError, match="ZipAR is for image"):
        tiny.vlm("llava").ask(None, "Hello", methods="zipar")


@pytest.mark.parametrize("kind", ["var", "nar"])
def test_there_is_no_lens(kind):
    class Looking(mm.Guide):
        runs_on = ("image",)

        def guide(self, scores, evidence):
            return evidence.lens([evidence.runtime.depth])[:, 0]

    with pytest.raises(mm.MMDecodeError, match="instead of `lens`"):
        subject(kind)[0].draw(1, methods=Looking())


def test_waves_take_no_penalty():
    drawing = drawing_of(generators.nar().generator, {})
    request = drawing.request(drawing.prompt(1), 0)
    request = replace(request, params=replace(request.params, repetition_penalty=1.3))
    with pytest.raises(mm.MMDecodeError, match="no penalty"):
        list(drawing.engine.run([request]))


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_weights_are_an_error(kind):
    painter, options = subject.__wrapped__(kind)
    with torch.no_grad():
        next(own for name, own in painter.model.named_parameters() if "class_emb" in name or "cls_" in name)[1] = np.nan
    with pytest.raises(mm.MMDecodeError, match="NaN"):
        painter.draw(1, **options)


# Devices and precisions


@pytest.mark.parametrize("kind", ON_THE_ENGINE)
def test_a_pass_reads_from_the_device_once(kind, monkeypatch):
    monkeypatch.setattr("mmdecode.search.waves.argmax", lambda scores: scores.argmax(-1))  # as on an accelerator
    painter, options = subject(kind)
    drawing = drawing_of(painter.generator, {**options, "runtime": "portable"})
    passes = drawing.engine.steps([drawing.request(drawing.prompt(at), at) for at in range(3)])
    next(passes)
    while drawing.engine.scheduler.prefilling():
        next(passes)
    with HostReads(monkeypatch) as reads:
        steps = sum(1 for _ in passes)
    assert reads.count == steps > 2


@pytest.mark.parametrize("kind", ["var", "nar", "zipar"])
def test_fast_is_close_and_says_so(kind):
    painter, options = subject(kind)
    fast = mm.wrap(painter.generator, fast=True)
    if fast.generator is painter.generator:
        pytest.skip("this machine has no quicker arithmetic")
    tokens = painter.draw(1, seed=0, **options).tokens
    exact, rounded = generators.Forced(tokens), generators.Forced(tokens)
    painter.draw(1, temperature=0, methods=exact)
    picture = fast.draw(1, temperature=0, methods=rounded)
    error = (exact.results()[0] - rounded.results()[0]).norm() / exact.results()[0].norm()
    assert 1e-5 < error < 0.1 and picture.settings["approximate"]
    same(fast.draw_many([1, 2, 3], seed=[0, 1, 2], **options)[:1], [fast.draw(1, seed=0, **options)])
    assert painter.draw(1, seed=0, **options).tokens == tokens


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu(kind, tmp_path):
    def moved(painter, name, **options):
        settings = {"heads": 4, "grid": 6} if kind in ("nar", "zipar") else {}
        save(painter.model, tmp_path / name, pixels=True, **settings)
        return mm.load(tmp_path / name, device="cuda", **options)

    painter, options = subject(kind)
    expected = painter.draw_many([1, 2, 3], seed=0, **options)
    for dtype in ("float32", "float16", "bfloat16"):
        own = dict(options)
        if kind == "varcode":
            own["methods"] = mm.VARCoDe(moved(options["methods"].refiner, "small", dtype=dtype), 2)
        marks = {"split": 3, "restart": 2} if kind == "student" else {}
        pictures = moved(painter, "large", dtype=dtype, **marks).draw_many([1, 2, 3], seed=0, **own)
        assert tokens_of(pictures).shape == tokens_of(expected).shape
        if dtype == "float32":
            same(pictures, expected)
