"""VAR, CoDe, NAR, ZipAR and the students, against the outputs of their authors' own implementations."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

import mmdecode as mm
from mmdecode.adapters.generators import llamagen
from mmdecode.adapters.generators.autoencoders import GreyLevels
from mmdecode.adapters.generators.checkpoints import locate
from mmdecode.adapters.generators.frames import Pyramid
from mmdecode.adapters.generators.nar import NAR
from mmdecode.adapters.generators.quantiser import convolution_of
from mmdecode.api.drawing import drawing_of
from mmdecode.image_ar.distilled import student_steps
from mmdecode.image_ar.varcode import LateTemperature
from tests.image_ar.test_golden import CPU, close
from tests.support.generators import Forced

RUNTIMES = ["tuned", "portable"]


@dataclass(frozen=True, eq=False)
class Watched(mm.Guide):
    """Keeps each cell's guided scores, the pass that drew it, and that pass's own output."""

    runs_on = ("image",)

    scores: dict = field(default_factory=dict)
    passes: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)

    def guide(self, scores, evidence):
        self.scores.update(zip(evidence.positions, scores, strict=True))
        self.passes.update(dict.fromkeys(evidence.positions, len(self.outputs)))
        self.outputs.append(evidence._scores.output.logits)
        return scores

    def stacked(self):
        return torch.stack([self.scores[cell] for cell in sorted(self.scores)])


def var(golden, name):
    return mm.load(golden.weights(name), vae=golden.weights("var_vae"), device="cpu")


def latent_of(generator, tokens):
    return generator.quantiser.latent(generator.quantiser.embedding(tokens), generator.pyramid)


def check_logits(painter, prompts, io, **options):
    for row, tokens in enumerate(io["tokens"]):
        forced = Forced(tokens.tolist())
        painter.draw(prompts[row], guidance=0, temperature=0, methods=forced, **options)
        yield row, *forced.results()


def test_quantiser_and_decoder(golden):
    io, generator = golden.io("var_vae"), var(golden, "var").generator
    pyramid, quantiser = Pyramid.of((1, 2, 3, 4, 5, 6, 8, 10, 13, 16), 64), generator.quantiser
    assert [convolution_of(scale, 10) for scale in range(10)] == io["conv_index"].tolist()
    vectors = quantiser.embedding(io["codes"])
    latents = [quantiser.latent(vectors[:, : scale.stop], pyramid) for scale in pyramid.scales]
    close(torch.cat([*map(quantiser.shrunk, latents, pyramid.sides[1:])], 1), io["inputs"])
    close(latents[-1], io["latent"])
    close(generator.painting(io["latent"][0].permute(1, 2, 0)).clamp(-1, 1), io["pixels"][0])


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", ["var", "var_shared"])
def test_var(golden, name, runtime):
    io, painter = golden.io(name), var(golden, name)
    generator, labels = painter.generator, io["labels"].tolist()
    ((_, conditional, guided),) = check_logits(painter, labels, io, runtime=runtime)
    shares = torch.tensor(generator.pyramid.levels / (len(generator.pyramid.sides) - 1)).float()[:, None]
    close(conditional, io["logits_cond"][0])
    close(guided, torch.lerp(io["logits_cond"][0], io["logits_uncond"][0], shares))

    pictures = painter.draw_many(labels, guidance=2.5, temperature=0, runtime=runtime)
    assert [picture.tokens for picture in pictures] == io["greedy_tokens"].tolist()
    assert {picture.stats.passes for picture in pictures} == {len(generator.pyramid.sides)}
    close(latent_of(generator, io["greedy_tokens"]), io["greedy_latent"])
    close(torch.stack([generator.paint(tokens, None) for tokens in io["greedy_tokens"]]), io["greedy_pixels"])


@pytest.mark.parametrize("name", ["var", "var_shared"])
def test_vars_training_pass(golden, name):
    io, generator = golden.io(name), var(golden, name).generator
    pyramid = generator.pyramid
    latents = [latent_of(generator, io["tokens"][:, : scale.stop]) for scale in pyramid.scales]
    inputs = torch.cat([*map(generator.quantiser.shrunk, latents, pyramid.sides[1:])], 1)
    logits = generator.model(torch.tensor([io["labels"][0], 10]), inputs.expand(2, -1, -1))
    close(logits, torch.cat([io["logits_cond"], io["logits_uncond"]]))


@pytest.mark.parametrize(("name", "temperature"), [("var", 1.0), ("code", 1.5)])
def test_cut_offs_and_the_temperature_after_them(golden, name, temperature):
    io, drawing = golden.io(name), drawing_of(var(golden, "var").generator, {"top_k": 20, "top_p": 0.8})
    request, _ = drawing.engine.intake.checked(drawing.request(drawing.prompt(0), 0), 0)
    scores = request.rules.warp(io["filter_logits"])
    picks = [(SimpleNamespace(request=request, position=lambda node: node), cell) for cell in range(len(scores))]
    sampler = LateTemperature(temperature, cells=len(scores))
    without_noise = sampler.perturbed(picks, scores) - sampler.perturbed(picks, torch.zeros_like(scores))
    close(without_noise.softmax(-1), io["filter_probs"])


@pytest.mark.parametrize("scales", [2, 4])
def test_code(golden, scales):
    io, painter, watched = golden.io("code"), var(golden, "var"), Watched()
    generator, labels, expected = painter.generator, io["labels"].tolist(), io[f"greedy_tokens_n{scales}"]
    method = mm.VARCoDe(golden.weights("code"), scales)
    pictures = painter.draw_many(labels, guidance=2.5, temperature=0, methods=method)
    assert [picture.tokens for picture in pictures] == expected.tolist()
    if scales == 4:
        painter.draw(labels[0], guidance=2.5, temperature=0, methods=[method, watched])
        close(watched.stacked()[30:], io["refiner_logits_n4"][0])
        latents = [latent_of(generator, expected[:, : scale.stop]) for scale in generator.pyramid.scales]
        close(latents[3], io["handover_latent_n4"])
        close(torch.cat([*map(generator.quantiser.shrunk, latents, (2, 3, 4, 5))], 1), io["handover_inputs_n4"])
        close(latents[-1], io["latent_n4"])
        close(torch.stack([generator.paint(tokens, None) for tokens in expected]), io["pixels_n4"])


def nar(golden, name, io):
    if name == "nar_c2i":
        return mm.load(golden.weights(name), heads=2, grid=5, pixels=True, device="cpu"), io["labels"].tolist()
    checkpoint = locate(golden.weights(name), {}, {"heads": 2, "grid": 5})
    encoder = SimpleNamespace(
        width=8,
        tokenize=lambda text: [int(text)] * int(io["text_mask"][int(text)].sum()),
        features=lambda ids: io["text_features"][ids[0], -len(ids) :],
    )
    network = llamagen.load_network(checkpoint, checkpoint.weights(), CPU, torch.float32)
    return mm.wrap(NAR(network, GreyLevels(64), encoder)), ["0", "1"]


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", ["nar_c2i", "nar_t2i"])
def test_nar(golden, name, runtime):
    io = golden.io(name)
    painter, prompts = nar(golden, name, io)
    for row, conditional, unconditional in check_logits(painter, prompts, io, runtime=runtime):
        close(conditional, io["logits_cond"][row])
        close(unconditional, io["logits_uncond"][row])
    pictures = painter.draw_many(prompts, guidance=2, temperature=0, runtime=runtime)
    assert [picture.tokens for picture in pictures] == io["greedy_tokens_cfg2"].tolist()
    assert {picture.stats.passes for picture in pictures} == {9}


def test_nars_two_heads_and_mask(golden):
    io, watched = golden.io("nar_c2i"), Watched()
    painter, labels = nar(golden, "nar_c2i", io)
    painter.draw(labels[0], guidance=1, temperature=0, methods=[watched, Forced(io["tokens"][0].tolist())])
    order = painter.generator.wave_order(painter.generator.frame((5, 5)))
    slots = torch.tensor([0, *(order.depths + 1)])
    below, right = torch.cat(watched.outputs).chunk(2, 1)
    close(below, io["below_logits"][0, slots])
    close(right, io["right_logits"][0, slots])
    assert order.visibility(range(24)).tolist() == io["mask"][slots[1:]][:, slots[1:]].tolist()


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("window", [2, 4, 6])
def test_zipar(golden, window, runtime):
    io, watched = golden.io("zipar"), Watched()
    painter = mm.load(golden.weights("zipar"), heads=2, grid=6, pixels=True, device="cpu")
    options = {"guidance": 2, "temperature": 0, "runtime": runtime}
    pictures = painter.draw_many(io["labels"].tolist(), methods=mm.ZipAR(window), **options)
    assert [own.tokens for own in pictures] == io.get(f"tokens_w{window}_masked", io["plain_tokens"]).tolist()
    painter.draw(int(io["labels"][0]), methods=[mm.ZipAR(window), watched], **options)
    assert [watched.passes[cell] for cell in range(36)] == io.get(f"pass_w{window}", torch.arange(36)).tolist()
    if window == 2:
        close(watched.stacked(), io["logits_w2_masked"][0])


STUDENTS = {
    "dd_var": ("var_vae", {"split": 3, "restart": 2}),
    "dd_llamagen": ("llamagen_vq", {"split": 9, "restart": 5, "heads": 2, "grid": 4}),
}


def student(golden, name, **options):
    vae, settings = STUDENTS[name]
    return mm.load(golden.weights(name), vae=golden.weights(vae), device="cpu", **settings, **options)


@pytest.mark.parametrize("name", STUDENTS)
def test_students(golden, name):
    io, generator = golden.io(name), student(golden, name).generator
    logits, vectors = generator.predict(io["labels"], io["noise"], 0)
    close(logits, io["logits_1"])
    close(vectors, io["vectors_1"])
    for step, sequence in enumerate(student_steps(generator, io["labels"], io["noise"], 2), 1):
        close(sequence, io[f"sequence_{step}"])
        pixels = torch.stack([*map(generator.paint, sequence)])
        if name == "dd_var" or step == 2:
            close(pixels if name == "dd_var" else 2 * pixels - 1, io[f"pixels_{step}"])
    assert step == 2
