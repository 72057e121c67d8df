"""The rules of the methods that reach inside the decoder, on hooked stock forward passes. See `reference.py`."""

import math
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import torch

import mmdecode as mm
from mmdecode.adapters import adapt
from tests.hallucination.reference import Case, contrasted, cut
from tests.support import tiny


@cache
def eager_case(family):
    model, processor = tiny.build(family)
    model.set_attn_implementation("eager")
    return Case(model, processor, tiny.picture(0, (32, 32)), "What is this?")


def layers_of(case):
    return list(case.model.get_decoder().layers)


def without_image(case):
    """Gemma's processor puts blank lines around an image, which are text and stay."""
    gap = "\n" * 4 if case.model.config.model_type == "gemma3" else ""
    return replace(case, image=None, text=gap + case.text)


def is_visual(case, length):
    """Placeholders, but not those that a family fills with line breaks."""
    adapter = adapt(case.model, case.processor)
    (prompt,) = adapter.split(case.inputs["input_ids"], None, case.inputs)
    with torch.no_grad():
        visual = adapter.prefix(prompt).layout.image >= 0
    return torch.cat([visual, torch.zeros(length - len(visual), dtype=torch.bool)])


@contextmanager
def attending(case, visit):
    """The decoder's attention, written out. `visit(layer, scores, values, seen)` may write to the unmasked scores."""
    modules = [layer.self_attn for layer in layers_of(case)]
    source = sys.modules[type(modules[0]).__module__]
    stock = source.eager_attention_forward

    def attention(module, query, key, value, attention_mask, scaling, **options):
        if module not in modules:
            return stock(module, query, key, value, attention_mask, scaling=scaling, **options)
        key, value = (own[0].repeat_interleave(query.shape[1] // own.shape[1], 0) for own in (key, value))
        scores, seen = query[0] @ key.mT * scaling, attention_mask[0, 0] == 0
        visit(modules.index(module), scores, value, seen)
        return (scores.masked_fill(~seen, -math.inf).softmax(-1) @ value).transpose(0, 1)[None], None

    with patch.object(source, "eager_attention_forward", attention):
        yield


def pai(case):
    length, blind = case.inputs["input_ids"].shape[1], without_image(case)
    visual = is_visual(case, length).nonzero()[:, 0]

    def amplify(layer, scores, values, seen):
        if layer >= 1:
            scores[:, length - 1 :, visual] += 0.5 * scores[:, length - 1 :, visual].abs()

    def scores(tokens):
        with attending(case, amplify):
            z = case.logits(tokens)
        return contrasted(z, blind.logits(tokens), 0.1)

    return scores


def last_outputs(case):
    outputs = []
    with ExitStack() as hooks:
        for layer in layers_of(case):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, out: outputs.append(out[0, -1].clone())))
        case.logits([])
    return outputs


def vista(case, norm=True):
    decoder = case.model.get_decoder()
    directions = [a - b for a, b in zip(last_outputs(case), last_outputs(without_image(case)), strict=True)]

    def steer(v):
        def hook(module, arguments, output):
            for m in output.view(-1, len(v)):
                y = m / m.norm() + 0.1 * (1 + max(0, -(m @ v) / m.norm() / v.norm())) * v / v.norm()
                m.copy_(m.norm() * y / y.norm())

        return hook

    @torch.no_grad()
    def scores(tokens):
        with ExitStack() as hooks:
            for layer, v in zip(layers_of(case), directions, strict=True):
                end = getattr(layer, "post_feedforward_layernorm", getattr(layer, "post_mlp_layernorm", layer.mlp))
                if v.norm() > 1e-3:  # the window of Gemma's first layer ends before the image
                    hooks.enter_context(end.register_forward_hook(steer(v)))
            z, states = case.states(tokens)
        late = states[[2, 3], -len(z) :]
        return 0.7 * z + 0.3 * case.model.get_output_embeddings()(decoder.norm(late) if norm else late).mean(0)

    return scores


def entropy(weights, undefined):
    shares = weights / weights.sum()
    return float(-(shares * (shares + 1e-6).log()).sum()) if weights.sum() > 0 else undefined


def mixed_by_text_heads(scores, values, seen, visual):
    """For one query: `scores` [heads, keys]."""
    rows, ratios = scores.masked_fill(~seen, -math.inf).softmax(-1), []
    keys = [key for key in range(1, len(seen)) if seen[key]]
    text, image = [key for key in keys if not visual[key]], [key for key in keys if visual[key]]
    for row in rows:
        for group in (text, image):
            if len(group) > 1:
                row[group] *= row[group] <= row[group].mean() + row[group].std()
        ratios.append(entropy(row[text], 0) / max(1e-6, entropy(row[image], math.inf)))
    mean = sum(ratios) / len(ratios)
    return torch.cat([row @ own * (ratio >= mean) for row, own, ratio in zip(rows, values, ratios, strict=True)])


def feed_forward(layer, x):
    if hasattr(layer, "pre_feedforward_layernorm"):
        return x + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(x)))
    return x + getattr(layer, "post_mlp_layernorm", lambda m: m)(layer.mlp(layer.post_attention_layernorm(x)))


def only(case, gamma, distances=None):
    first, *_, last = layers_of(case)
    norm, head = case.model.get_decoder().norm, case.model.get_output_embeddings()

    @torch.no_grad()
    def scores(tokens):
        layers = []
        with attending(case, lambda *seen: layers.append(seen)):
            logits, states = case.states(tokens)
        _, raw, values, seen = layers[0]
        visual, rows = is_visual(case, len(seen)), []
        for at, z in enumerate(logits, len(seen) - len(logits)):
            o = first.self_attn.o_proj(mixed_by_text_heads(raw[:, at], values, seen[at], visual))
            x = last.input_layernorm(o) + 0.2 * states[-2, at]
            other = head(norm(feed_forward(last, x[None, None])))[0, 0] + 0.5 * z
            distance = float((z.softmax(-1) - other.softmax(-1)).abs().sum())
            rows.append(z + 3 * other if distance < gamma else 2 * z - other)
            if distances is not None:
                distances.append(distance)
        return cut(torch.stack(rows), logits, 0.1)

    return scores


def visual_shares(case):
    rows = []
    with attending(case, lambda _, scores, __, seen: rows.append(scores[:, -1, seen[-1]].softmax(-1).mean(0))):
        case.logits([])
    shares = torch.stack(rows).mean(0)[is_visual(case, len(rows[0]))]
    return shares / shares.sum()


@torch.no_grad()
def iava(case):
    """For families whose positions simply count the tokens."""
    a, b = visual_shares(replace(case, text=mm.IAVA().instruction)), visual_shares(case)
    most_fallen = sorted(range(len(a)), key=lambda token: b[token] - a[token])[: len(a) // 2]
    selected = [token for token in most_fallen if b[token] < a[token] > a.mean()]
    assert 0 < len(selected) < len(a)
    embeds = case.states([])[1][0]
    slots = is_visual(case, len(embeds)).nonzero()[:, 0].tolist()
    prompt = embeds[[at for at in range(len(embeds)) if at not in slots or slots.index(at) in selected]]

    @torch.no_grad()
    def scores(tokens):
        whole = torch.cat([prompt, case.model.get_input_embeddings()(torch.tensor(tokens, dtype=torch.long))])
        return contrasted(case.logits(tokens), case.model(inputs_embeds=whole[None]).logits[0, len(prompt) - 1 :])

    return scores
