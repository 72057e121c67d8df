"""Each guide's rule, written for one position at a time on stock forward passes with no cache.

A function here takes a `Case` and gives `scores(tokens)`: a row of scores before each of `tokens`, and one after.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from PIL import ImageOps

import mmdecode as mm
from mmdecode.core import noise
from tests.support import slow, tiny

SEED = 7


@dataclass(frozen=True)
class Case:
    """One question about one image."""

    model: object
    processor: object
    image: object
    text: str
    options: tuple = ()  # for the processor

    @cached_property
    def inputs(self):
        images = [] if self.image is None else [self.image]
        return tiny.inputs(self.processor, [(images, self.text)], **dict(self.options))

    def logits(self, tokens, **changes):
        return slow.forward(self.model, {**self.inputs, **changes}, tokens, logits_to_keep=len(tokens) + 1).logits[0]

    def states(self, tokens):
        """The logits, and the hidden states [layers, prompt and tokens, d]."""
        output = slow.forward(
            self.model, self.inputs, tokens, logits_to_keep=len(tokens) + 1, output_hidden_states=True
        )
        return output.logits[0], torch.cat(slow.decoder_output(output).hidden_states)


def cut(scores, z, beta):
    return torch.where(z.softmax(-1) >= beta * z.softmax(-1).max(-1, keepdim=True).values, scores, -math.inf)


def contrasted(z, other, alpha=1.0, beta=0.1):
    return cut((1 + alpha) * z - alpha * other, z, beta)


def nucleus(p, top_p, top_k=math.inf):
    chosen, mass = [], 0.0
    for token in p.argsort(descending=True).tolist():
        if mass >= top_p or len(chosen) == top_k:
            break
        chosen.append(token)
        mass += float(p[token])
    return chosen


def noisy(pixels, method):
    share = math.prod(1 - (1e-5 + (0.005 - 1e-5) / (1 + math.exp(6 - 12 * i / 999))) for i in range(501))
    epsilon = noise.normal([noise.derive(SEED, "image", method, 0)], pixels.shape, pixels.device)[0]
    return math.sqrt(share) * pixels + math.sqrt(1 - share) * epsilon


def vcd(case):
    pixels = noisy(case.inputs["pixel_values"], "vcd")
    return lambda tokens: contrasted(case.logits(tokens), case.logits(tokens, pixel_values=pixels))


def ritual(case):
    flipped = replace(case, image=ImageOps.flip(case.image))

    def scores(tokens):
        z = case.logits(tokens)
        return cut(z + 3 * flipped.logits(tokens), z, 0.1)

    return scores


def ritual_and_vcd(case):
    added, contrast = ritual(case), vcd(case)
    return lambda tokens: added(tokens) + contrast(tokens) - case.logits(tokens)


def deco(case, layers=(2, 3)):
    norm, head = case.model.get_decoder().norm, case.model.get_output_embeddings()

    @torch.no_grad()
    def scores(tokens):
        logits, states = case.states(tokens)
        rows = torch.full_like(logits, -math.inf)
        for row, z, h in zip(rows, logits, states[:, -len(logits) :].transpose(0, 1), strict=True):
            candidates = nucleus(z.softmax(-1), 0.9, 20)
            early = head(norm(h[list(layers)]))
            m, u = max(((u.softmax(-1)[candidates].max(), u) for u in early), key=lambda pair: pair[0])
            row[candidates] = (z + 0.6 * m * u)[candidates]
        return rows

    return scores


def m3id(case):
    blind = replace(case, image=None)

    def scores(tokens):
        z, weights = case.logits(tokens), (0.02 * torch.arange(len(tokens) + 1.0)[:, None]).exp() - 1
        return cut(z + weights * (z - blind.logits(tokens)), z, 0.1)

    return scores


def icd(case):
    confused = replace(case, text=f"You are a confused object detector.\n{case.text}")
    return lambda tokens: contrasted(case.logits(tokens), confused.logits(tokens))


def described(case, instruction):
    """The stock model's answer of at most 8 tokens, and the logits of each."""
    inputs = replace(case, text=instruction).inputs
    output = case.model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
    text = case.processor.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return text.strip(), torch.cat(output.logits)


def code(case):
    told = replace(case, image=None, text=described(case, mm.CODE().instruction)[0] + case.text)

    def scores(tokens):
        z, other = case.logits(tokens), told.logits(tokens)
        p, q = z.softmax(-1), other.softmax(-1)
        d = 0.5 * ((p + q) * torch.log2(1 + (p - q).abs() ** 0.7)).sum(-1, keepdim=True)
        return contrasted(z, other, 1 - d, d)

    return scores


def vdgd(case):
    text, steps = described(case, mm.VDGD().instruction.format(question=case.text))
    grounded = replace(case, text=f"{text}\n{case.text}")

    def scores(tokens):
        logits = grounded.logits(tokens)
        rows = torch.full_like(logits, -math.inf)
        for row, z in zip(rows, logits, strict=True):
            for token in nucleus((z / 0.5).softmax(-1), 0.5):
                row[token] = max(step.softmax(-1)[token].log() for step in steps)
        return rows

    return scores


def savcd(case, distort):
    branch = distort(case)

    def scores(tokens):
        z = case.logits(tokens)
        bits = -(z.softmax(-1) * z.softmax(-1).log2()).sum(-1, keepdim=True)
        return contrasted(z, branch(tokens), 1, 1 / (1 + torch.exp(0.5 * bits)))

    return scores


def savcd_inverted(case):
    return savcd(case, lambda case: replace(case, image=ImageOps.invert(case.image)).logits)


def savcd_noised(case):
    return savcd(case, lambda case: partial(case.logits, pixel_values=noisy(case.inputs["pixel_values"], "savcd")))


def reversed_js(p, q):
    m = (p + q) / 2
    return float((m * (m / p).log()).sum() + (m * (m / q).log()).sum()) / 2


def dola(case):
    @torch.no_grad()
    def scores(tokens):
        logits, states = case.states(tokens)
        rows = []
        for z, h in zip(logits, states[:, -len(logits) :].transpose(0, 1), strict=True):
            early = case.model.get_output_embeddings()(h[[0, 1, 2]]).double().softmax(-1)
            p = z.double().softmax(-1)
            rows.append((p / max(early, key=partial(reversed_js, p))).log().float())
        return cut(torch.stack(rows), logits, 0.1)

    return scores


def revisit(case, layers=(4,)):
    on_image = (case.inputs["input_ids"][0] == case.model.config.image_token_id).nonzero()[:, 0]

    @torch.no_grad()
    def scores(tokens):
        logits, states = case.states(tokens)
        table = case.model.get_output_embeddings()(states[list(layers)][:, on_image]).flatten(0, 1).double()
        rows = torch.full_like(logits, -math.inf)
        for row, z in zip(rows, logits, strict=True):
            kept = z.softmax(-1) >= 1e-5 * z.softmax(-1).max()
            p = z[kept].double().softmax(-1)
            row[kept] = (p * min(table[:, kept].softmax(-1), key=partial(reversed_js, p))).log().float()
        return rows

    return scores


@torch.no_grad()
def damro(case):
    """For LLaVA, with a class token, and one Idefics3 tile of 4 x 4 patches that become 2 x 2 tokens."""
    model, ids, pixels = case.model, case.inputs["input_ids"][0], case.inputs["pixel_values"]
    llava = model.config.model_type == "llava"
    encoder = model.model.vision_tower if llava else model.model.vision_model
    attention = [module for name, module in encoder.named_modules() if name.endswith("self_attn")][-2 if llava else -1]
    seen = []
    with attention.q_proj.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0])):
        features = model.get_image_features(pixels, return_dict=True).pooler_output[0]
    queries, keys = attention.q_proj(seen[0]), attention.k_proj(seen[0])
    if llava:
        weights = keys[1:] @ queries[0]
    else:
        heads = [(q @ k.T / 4).softmax(-1) for q, k in zip(queries.chunk(2, 1), keys.chunk(2, 1), strict=True)]
        weights = sum(heads).sum(0).view(2, 2, 2, 2).sum((1, 3)).flatten()
    slots, embed = (ids == model.config.image_token_id).nonzero()[:, 0], model.get_input_embeddings()
    prompt = torch.cat([embed(ids[: slots[0]]), features[weights.topk(2).indices], embed(ids[slots[-1] + 1 :])])

    @torch.no_grad()
    def scores(tokens):
        embeds = torch.cat([prompt, embed(torch.tensor(tokens, dtype=torch.long))])
        return contrasted(case.logits(tokens), model(inputs_embeds=embeds[None]).logits[0, len(prompt) - 1 :], 2)

    return scores


RULES = {
    "vcd": vcd,
    "ritual:transform=vflip": ritual,
    "vcd+ritual:transform=vflip": ritual_and_vcd,
    "deco": deco,
    "m3id": m3id,
    "icd": icd,
    "code:length=8": code,
    "vdgd:length=8": vdgd,
    "savcd:distortion=invert": savcd_inverted,
    "savcd:distortion=noise": savcd_noised,
    "dola:layers=0-2": dola,
    "revisit": revisit,
    "revisit:layers=2/4": partial(revisit, layers=(2, 4)),
}
