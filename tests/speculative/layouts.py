"""Random drafters with the keys and configs of the published ones, and their forward passes written out."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from tests.support import slow

D, EPSILON, THETA = 64, 1e-5, 50.0
SIZES = {"hidden_size": D, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}


def layer_shapes(prefix, inputs=D, head=16, kv_heads=2, bias=False):
    shapes = {"post_attention_layernorm.weight": (D,), "self_attn.o_proj.weight": (D, 4 * head)}
    for name, heads in {"q": 4, "k": kv_heads, "v": kv_heads}.items():
        shapes[f"self_attn.{name}_proj.weight"] = (heads * head, inputs)
        if bias:
            shapes[f"self_attn.{name}_proj.bias"] = (heads * head,)
    for name, shape in {"gate": (80, D), "up": (80, D), "down": (D, 80)}.items():
        shapes[f"mlp.{name}_proj.weight"] = shape
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def random_weights(shapes):
    generator = torch.Generator().manual_seed(0)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: 1 + 0.3 * own if "norm" in name else own / own.shape[-1] ** 0.5 for name, own in drawn.items()}


def write(folder, config, weights, pickled=False):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(weights, folder / "pytorch_model.bin") if pickled else save_file(weights, folder / "model.safetensors")


@dataclass
class Seen:
    """What the stock forward pass makes of a prompt and some generated tokens."""

    ids: torch.Tensor
    states: list  # the input of each layer, and the normed output of the last
    positions: torch.Tensor  # [axes, T]
    visual: torch.Tensor

    @classmethod
    def of(cls, model, batch, tokens):
        decoder, states, positions = model.model.language_model, [], []
        hooks = [
            own.register_forward_pre_hook(lambda _, given: states.append(given[0][0].clone())) for own in decoder.layers
        ]
        hooks.append(decoder.norm.register_forward_hook(lambda *call: states.append(call[2][0])))

        def note_positions(module, given, named):
            positions.append(named["position_ids"] if "position_ids" in named else given[1])

        hooks.append(decoder.rotary_emb.register_forward_pre_hook(note_positions, with_kwargs=True))
        if hasattr(model.model, "rope_deltas"):  # the model is shared, and must gain no attribute
            model.model.rope_deltas = None
        slow.forward(model, batch, tokens)
        for hook in hooks:
            hook.remove()
        ids = torch.tensor([*batch["input_ids"][0].tolist(), *tokens])
        return cls(ids, states, positions[0].reshape(-1, len(ids))[-3:], ids == model.config.image_token_id)


class Reference:
    """A subclass has `start`, which gives the slots and their positions [axes, slots], `step` and `logits`."""

    head = 16
    window = None

    def __init__(self, model, config, weights):
        self.model, self.config = model, config
        self.weights = weights
        self.table = model.get_input_embeddings().weight.detach()
        self.ids = torch.arange(len(self.table))

    def norm(self, x, name):
        return (
            F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], EPSILON)
            if f"{name}.weight" in self.weights
            else x
        )

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def angles(self, positions):
        return positions[0][:, None] * THETA ** (-torch.arange(self.head // 2) / (self.head // 2))

    def block(self, name, residual, normed, positions):
        count = len(normed)
        q, k, v = (self.linear(normed, f"{name}.self_attn.{part}_proj").view(count, -1, self.head) for part in "qkv")
        q, k = self.norm(q, f"{name}.self_attn.q_norm"), self.norm(k, f"{name}.self_attn.k_norm")
        turn = torch.polar(torch.ones(count, self.head // 2), self.angles(positions))[:, None]
        q, k = (torch.view_as_real(torch.complex(*part.chunk(2, -1)) * turn).flatten(2) for part in (q, k))
        k, v = (part.repeat_interleave(4 // part.shape[1], 1) for part in (k, v))
        distance = torch.arange(count)[:, None] - torch.arange(count)
        hidden = (distance < 0) | (distance >= (self.window or count))
        scores = torch.einsum("qhs,khs->hqk", q, k).masked_fill(hidden, -torch.inf) / self.head**0.5
        mixed = torch.einsum("hqk,khs->qhs", scores.softmax(-1), v).flatten(1)
        u = residual + self.linear(mixed, f"{name}.self_attn.o_proj")
        x = self.norm(u, f"{name}.post_attention_layernorm")
        inner = F.silu(self.linear(x, f"{name}.mlp.gate_proj")) * self.linear(x, f"{name}.mlp.up_proj")
        return u + self.linear(inner, f"{name}.mlp.down_proj")

    def output(self, slots, positions):
        return self.block("layers.0", slots, self.norm(slots, "layers.0.input_layernorm"), positions)[-1]

    def logits(self, state):
        return self.model.lm_head(state)

    @torch.no_grad()
    def after(self, seen, path):
        """The drafter's logits, over `ids`, once it has guessed the tokens of `path`."""
        slots, positions = self.start(seen)
        for token in path:
            slots = torch.cat([slots, self.step(self.table[token], self.output(slots, positions))[None]])
            positions = torch.cat([positions, positions[:, -1:] + 1], 1)
        return self.logits(self.output(slots, positions))


class Msd(Reference):
    def step(self, embed, state):
        return self.linear(torch.cat([embed, state], -1), "fc")

    def start(self, seen):
        embeds = seen.states[0][1:]
        slots = torch.where(seen.visual[1:, None], embeds, self.step(embeds, seen.states[-1][:-1]))
        return slots, torch.arange(len(slots))[None]


def msd(folder, model):
    qwen = model.config.model_type.startswith("qwen")
    shapes = {"fc.weight": (D, 2 * D), "fc.bias": (D,), **layer_shapes("layers.0", bias=qwen)}
    weights = random_weights(shapes | ({"layers.0.input_layernorm.weight": (D,)} if qwen else {}))
    weights["embed_tokens.weight"] = model.get_input_embeddings().weight.detach()[:-3].half()  # a shorter table
    weights["layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(8)
    config = {"model_type": "qwen2_vl" if qwen else "llava", "rms_norm_eps": EPSILON, "rope_theta": THETA, **SIZES}
    write(folder, config, weights, pickled=True)
    return Msd(model, config, weights)


class ViSpec(Reference):
    def step(self, embed, state):
        return self.linear(torch.cat([embed, self.linear(torch.cat([state, self.z]), "img_fc")]), "fc")

    def pool(self, embeds):
        keys, values = (self.linear(embeds, f"imadpt.{name}_proj").view(len(embeds), 4, 16) for name in "kv")
        weights = (torch.einsum("qhs,khs->hqk", self.weights["imadpt.q"], keys) / 4).softmax(-1)
        return self.linear(torch.einsum("hqk,khs->qhs", weights, values).flatten(1), "imadpt.o_proj")

    def start(self, seen):
        self.z, slots, image = torch.zeros(D), {}, []
        for token in range(1, len(seen.ids)):
            if not seen.visual[token]:
                slots[token - 1] = self.step(seen.states[0][token], seen.states[-1][token - 1])
                continue
            image.append(seen.states[0][token])
            if not seen.visual[token + 1]:
                slots[token - 1], self.z = self.pool(torch.stack(image))
                image = []
        return torch.stack([*slots.values()]), torch.tensor([[*slots]])


def vispec(folder, model):
    """The config has fewer key heads than the tensors, as one that is copied from the target would."""
    qwen = model.config.model_type.startswith("qwen")
    shapes = {**layer_shapes("layers.0", kv_heads=4, bias=qwen), "imadpt.q": (2, 4, 16)}
    shapes |= {f"imadpt.{name}_proj.weight": (D, D) for name in "kvo"}
    shapes |= {f"imadpt.{name}_proj.bias": (D,) for name in "kv" if qwen}
    for name in ("fc", "img_fc"):
        shapes |= {f"{name}.weight": (D, 2 * D), f"{name}.bias": (D,)}
    weights = random_weights(shapes) | {"embed_tokens.weight": model.get_input_embeddings().weight.detach().half()}
    config = {"model_type": model.config.model_type, "rms_norm_eps": EPSILON, "rope_theta": THETA, **SIZES}
    write(folder, config | {"qkv_bias": qwen}, weights, pickled=not qwen)
    return ViSpec(model, config, weights)


class Eagle3(Reference):
    head = 32  # not the hidden size over the heads
    taps = (2, 4, 5)  # the default for eight layers
    sections = None
    interleaved = False
    flags = frozenset()

    def angles(self, positions):
        if self.sections is None:
            return super().angles(positions)
        time, height, width = (super(Eagle3, self).angles(axis[None]) for axis in positions)
        first, second, third = self.sections
        if not self.interleaved:
            return torch.cat([time[:, :first], height[:, first:-third], width[:, -third:]], 1)
        time[:, 1 : 3 * second : 3] = height[:, 1 : 3 * second : 3]
        time[:, 2 : 3 * third : 3] = width[:, 2 : 3 * third : 3]
        return time

    def step(self, embed, state):
        return torch.cat([embed, state], -1)

    def start(self, seen):
        states = self.norm(torch.cat([seen.states[tap] for tap in self.taps], 1), "input_norm")
        parts = [self.norm(part, f"fc_norm.{number}") for number, part in enumerate(states.split(D, 1))]
        slots = self.step(self.table[seen.ids[1:]], self.linear(torch.cat(parts, 1), "fc")[:-1])
        return slots, seen.positions[:, :-1] if self.sections else torch.arange(len(slots))[None]

    def output(self, slots, positions):
        first = "midlayer" if "midlayer.hidden_norm.weight" in self.weights else "layers.0"
        embeds, x = self.norm(slots[:, :D], f"{first}.input_layernorm"), slots[:, D:]
        normed = self.norm(x, f"{first}.hidden_norm")
        residual = normed if "norm_before_residual" in self.flags else x
        y = self.block(first, residual, torch.cat([embeds, normed], 1), positions)
        if "layers.1.mlp.up_proj.weight" in self.weights:
            y = self.block("layers.1", y, self.norm(y, "layers.1.input_layernorm"), positions)
        return self.norm(y[-1], "norm") if "norm_output" in self.flags else y[-1]

    def logits(self, state):
        return self.linear(state if "norm_output" in self.flags else self.norm(state, "norm"), "lm_head")


def _eagle3(folder, model, config, first, more_shapes=(), trimmed=True, table=None, **facts):
    tokens = len(model.get_input_embeddings().weight)
    ids = torch.tensor([0, 1, 5, 10, *range(12, tokens, 2)]) if trimmed else torch.arange(tokens)
    shapes = {"fc.weight": (D, 3 * D), "norm.weight": (D,), "lm_head.weight": (len(ids), D)}
    shapes |= layer_shapes(first, inputs=2 * D, head=32)
    shapes |= {f"{first}.{name}.weight": (D,) for name in ("input_layernorm", "hidden_norm")}
    weights = random_weights(shapes | dict(more_shapes))
    if trimmed:
        weights |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(tokens), ids)}
    if table is not None:
        weights["embed_tokens.weight"] = table
    sizes = {**SIZES, "head_dim": 32, "rms_norm_eps": EPSILON, "vocab_size": tokens, "num_hidden_layers": 1}
    if "transformer_layer_config" in config:
        config = {**config, "transformer_layer_config": sizes | config["transformer_layer_config"]}
    else:
        config = {**sizes, "model_type": "llama", "rope_theta": THETA, "draft_vocab_size": len(ids), **config}
    write(folder, config, weights)
    reference = Eagle3(model, config, weights)
    vars(reference).update(facts, ids=ids, table=reference.table if table is None else table)
    return reference


def specforge(folder, model):
    """Its `norm_output` and its window mean nothing here, and it counts blocks."""
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "target_model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        "norm_output": True,
        "sliding_window": 4,
        "use_sliding_window": False,
    }
    return _eagle3(folder, model, config, "midlayer", taps=(1, 2, 3), sections=(4, 6, 6))


def specforge_defaults(folder, model):
    config = {"architectures": ["LlamaForCausalLMEagle3"], "fc_norm": True}
    norms = {f"fc_norm.{number}.weight": (D,) for number in range(3)}
    return _eagle3(folder, model, config, "midlayer", norms, trimmed=False)


def angelslim(folder, model):
    """It interleaves the axes whether or not its config says so."""
    rope = {"rope_type": "default", "mrope_section": [8, 4, 4]}
    rope |= {"mrope_interleaved": True} if model.config.model_type == "qwen3_vl" else {"type": "mrope"}
    config = {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "rope_scaling": rope,
        "aux_hidden_states_layer_ids": [0, 2, 1],
        "tie_word_embeddings": True,
    }
    table = model.get_input_embeddings().weight.detach().clone()
    return _eagle3(folder, model, config, "midlayer", table=table, taps=(1, 3, 2), sections=(8, 4, 4), interleaved=True)


def _speculators(flags, **layer):
    return {
        "speculators_model_type": "eagle3",
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
        "target_hidden_size": None,
        "transformer_layer_config": {"model_type": "llama", "rope_parameters": {"rope_theta": THETA}, **layer},
        **dict.fromkeys(flags, True),
    }


def speculators(folder, model):
    flags = {"norm_before_residual"}
    return _eagle3(folder, model, _speculators(flags), "layers.0", taps=(1, 2, 3), flags=flags)


def speculators_with_everything(folder, model):
    flags = {"norm_before_fc", "norm_output", "embed_requires_grad"}
    layer = {
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention"] * 2,
        "sliding_window": 9,
    }
    more = {"input_norm.weight": (3 * D,), "layers.1.input_layernorm.weight": (D,), **layer_shapes("layers.1", head=32)}
    more |= {f"layers.{number}.self_attn.{name}_norm.weight": (32,) for number in (0, 1) for name in "qk"}
    table = model.get_input_embeddings().weight.detach().flip(0)
    config = _speculators(flags, **layer)
    return _eagle3(folder, model, config, "layers.0", more, table=table, taps=(1, 2, 3), flags=flags, window=9)
