"""Plug-ins as a third party wrote them for version 0.1. Never update their imports or the names that they read.

Each notes in `seen` what its hooks were handed, and those notes are frozen along with the tokens.
"""

# The sorter takes module paths that are no longer files for those of another package.
# isort: skip_file
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import torch
from torch import nn

import mmdecode as mm
from mmdecode.adapters import families
from mmdecode.adapters.features import Features, grid
from mmdecode.adapters.llava import Llava
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.engine import noise
from mmdecode.engine.beam import BeamSettings
from mmdecode.engine.contrast import contrast, divergence, nucleus, plausible
from mmdecode.engine.loop import Engine
from mmdecode.engine.memory import Memory
from mmdecode.engine.method import Drafter, Drafting, Dropper, Guess, Guide, Method, Script, Search
from mmdecode.engine.prompt import Prefix, Prompt, Visual
from mmdecode.engine.request import Request, Row
from mmdecode.engine.scores import Evidence, Pick
from mmdecode.engine.tree import TRUNK, Tree
from mmdecode.errors import UnsupportedError
from tests.compat.cases import LENGTH, ONE_IMAGE, SEARCHES, TWO_IMAGES, outcome
from tests.support import generators, tiny


@dataclass(frozen=True, eq=False)
class Noting:
    seen: dict = field(default_factory=dict, init=False, repr=False)

    def note(self, row, hook, facts):
        """Only a hook's first call for each request is kept."""
        self.seen.setdefault(f"{hook} {row.request.seed}", facts)


def about_request(row):
    request, engine, adapter = row.request, row.engine, row.engine.adapter
    return {
        "types": [isinstance(row, Row), isinstance(request, Request), isinstance(engine, Engine)],
        "request": [request.max_new_tokens, request.sample, sorted(request.end_tokens), request.place],
        "unset": [request.image_seed, request.annotate, request.created > 0],
        "tag": request.tag,
        "rules": [request.rules.pure, request.rules.record],
        "prompt": [len(request.prompt.ids), len(row.prompt.ids), [image.tokens for image in row.prompt.images]],
        "images": [[*image.pixels.shape, *image.source.size] for image in row.prompt.images],
        "image key": row.image_key("label", 1),
        "progress": [list(row.tokens), row.trunk, len(row.tree), row.finished, row.stats.passes],
        "adapter": [adapter.makes, adapter.depth, adapter.vocabulary, adapter.context, adapter.device.type],
        "model": [adapter.model.config.model_type, sorted(adapter.placeholders)],
        "runtime": [isinstance(engine.runtime, mm.Runtime), engine.runtime.depth, engine.runtime.window(0)],
        "methods": [method.name for method in engine.methods],
        "slots": [len(engine.guides), len(engine.droppers), sorted(engine.taps), sorted(engine.prompt_taps)],
        "beams": [engine.beams.width, engine.beams.length_penalty, engine.beams.early_stopping, engine.search.width],
        "batch size": engine.batch_size,
    }


def about_layout(layout):
    return {
        "length": len(layout),
        "visual": len(layout.visual),
        "next position": layout.next_position,
        "sums": [part.sum() for part in (layout.ids, layout.positions, layout.image, layout.tile, layout.origin)],
        "boxes": layout.boxes.sum(0),
        "blocks": layout.blocks.max(),
    }


@dataclass(frozen=True, eq=False)
class Mirror(Noting, Guide):
    """Contrasts with mirrored images and with half of the visual tokens, and listens to an early layer."""

    rereads = True

    alpha: float = 0.8

    def check(self, adapter):
        super().check(adapter)
        if adapter.depth < 3:
            raise UnsupportedError("Mirror needs three layers.")

    def taps(self, depth):
        return [1, depth - 1]

    def prompt_taps(self, depth):
        return [0, 2, depth]

    def branches(self, row):
        adapter = VisionAdapter.of(row.engine.adapter)
        self.note(row, "branches", about_request(row))

        def mirrored(image):
            flip = partial(adapter.with_canvas, image, adapter.canvas(image).flip(2))
            return row.recall(lambda: ("mirror", image.key), flip)

        whole = row.embed(row.prompt)
        kept = torch.ones(len(whole), dtype=torch.bool).index_fill(0, whole.layout.visual[::2], False)
        halved = whole.select(kept.nonzero()[:, 0], renumber=True)
        return [
            replace(row.prompt, images=tuple(map(mirrored, row.prompt.images))),
            Prefix(halved.layout, halved.embeds),
        ]

    def start(self, row):
        main, runtime, memory = row.prefills[0], row.engine.runtime, row.engine.memory
        memory.put(("mirror", row.request.seed), "stored")
        facts = {
            "memory": [isinstance(memory, Memory), memory.get(("mirror", row.request.seed)), memory.get("absent")],
            "branches": [list(own) for own in row.branches],
            "prefills": [[len(segment.layout), segment.prompt is None] for segment in row.prefills],
            "states": {layer: main.states[layer].abs().mean() for layer in (0, 2, runtime.depth)},
            "layouts": [len(layout) for layout in (*row.layouts, *row.computed)],
        }
        self.note(row, "start", facts)
        row.state[self] = "started"
        return runtime.head(runtime.norm(main.states[2][main.layout.visual])).mean(0)

    def guide(self, scores, evidence):
        logits, depth = evidence.logits, evidence.runtime.depth
        lens = evidence.lens([1, depth - 1])
        gaps = divergence(logits.log_softmax(-1), lens[:, 0].log_softmax(-1))
        for at, (row, node) in enumerate(evidence.picks):
            if evidence.positions[at] == 2:
                facts = {
                    "type": isinstance(evidence, Evidence) and isinstance(row.tree, Tree),
                    "state": row.state[self],
                    "history": [*row.tokens[: row.trunk], *(row.tree.tokens[own] for own in row.tree.path(node))],
                    "position": row.position(node),
                    "hidden": [evidence.hidden(layer)[at].norm() for layer in (1, depth)],
                    "lens": [lens[at].amax(-1), evidence.lens([1], norm=False)[at].max()],
                    "branches": [branch[at].max() for branch in evidence.branches],
                    "divergence": gaps[at],
                }
                self.note(row, "guide", facts)
        fading = 1 / (1 + torch.tensor(evidence.positions)[:, None])
        scores = scores + fading * torch.stack(evidence.states) + 0.3 * lens[:, 1] * nucleus(logits, 0.8, 6)
        scores = contrast(scores, logits, evidence.branches[0], self.alpha, 0.01)
        return plausible(scores - 0.2 * evidence.branches[1], logits, 0.02)


@dataclass(frozen=True, eq=False)
class Thinning(Noting, Dropper):
    """Drops before the decoder, twice within it, and from the first layer's cache at the end."""

    def drop(self, segment):
        last, facts = torch.tensor([-1]), {}
        facts["segment"] = [segment.depth, segment.prompt is segment.source, segment.row.prefills.index(segment)]
        facts["before"] = about_layout(segment.layout)
        segment.keep(self.strongest(segment.layout, segment.prefix.embeds[:, 0], 0.9), renumber=True)
        segment.prefix = replace(segment.prefix, embeds=segment.prefix.embeds * 1.05)
        yield 1
        early, first_layout = segment.attention(last)[0], segment.layout
        facts["attention"] = early.max()
        facts["embeds"] = segment.prefix.embeds.abs().mean()
        segment.keep(self.strongest(segment.layout, early, 0.75))
        yield 2
        upcoming = segment.upcoming_attention(torch.arange(len(segment.layout))[-3:]).mean(0)
        facts["upcoming attention"] = upcoming.max()
        segment.keep(self.strongest(segment.layout, upcoming, 0.6), renumber=True)
        yield segment.depth
        segment.evict(0, self.strongest(first_layout, early, 0.5))
        facts["after"] = about_layout(segment.layout)
        facts["lengths"] = [[len(layout) for layout in own] for own in (segment.layouts, segment.computed)]
        facts["entries"] = [entry.shape for entry in segment.entries]
        facts["kept"] = segment.visual_tokens_kept
        self.note(segment.row, "drop", facts)

    @staticmethod
    def strongest(layout, weights, share):
        """The indices of the text, and of that share of the visual tokens."""
        visual = layout.visual
        best = visual[weights[visual].topk(round(share * len(visual))).indices]
        return torch.cat([(layout.image < 0).nonzero()[:, 0], best]).sort().values


@dataclass(frozen=True, eq=False)
class Recalling(Noting, Drafter):
    """Guesses from answers that it was given, each right token behind a wrong one."""

    runs_on = ("text", "image")

    answers: dict

    @property
    def size(self):
        return 6

    def prompt_taps(self, depth):
        return [depth]

    def drafting(self, engine):
        return RecallingAtWork(self, engine)


class RecallingAtWork(Drafting):
    eager = True

    def __init__(self, drafter, engine):
        self.drafter, self.engine = drafter, engine

    def draft(self, rows, limit):
        drafts = []
        for row in rows:
            self.drafter.note(row, "draft", [limit, list(row.tokens), row.trunk, list(row.tree.tokens)])
            guesses, parent = [], -1
            for token in self.drafter.answers[row.request.seed][len(row.tokens) :]:
                odds = 0.9 - 0.05 * len(guesses)
                wrong = (token + 1) % self.engine.adapter.vocabulary
                guesses += [Guess(parent, wrong, odds), Guess(parent=parent, token=token, odds=odds)]
                parent = len(guesses) - 1
            drafts.append(guesses[:limit])
        return drafts

    def observe(self, rows, verdict):
        depth = self.engine.adapter.depth
        for row in rows:
            assert self.engine.drafting(self.drafter) is self
            path = verdict.paths[row]
            row.state.setdefault(self, []).append(list(path))
            if row.prefills:
                self.drafter.note(row, "prefill", [list(path), row.prefills[0].states[depth].shape])
            else:
                picks = [Pick(row, node) for node in range(len(row.tree))]
                facts = {
                    "tree": [list(row.tree.tokens), list(row.tree.parents), list(row.tree.depths)],
                    "choices": verdict.choices(picks),
                    "logits": verdict.scores.logits(picks).amax(-1),
                    "hidden": verdict.scores.hidden([Pick(row, path[-1])], depth).abs().mean(),
                }
                self.drafter.note(row, "observe", facts)
            if row.finished:
                self.drafter.note(row, "paths", [row.state[self], row.stats.finish_reason])


@dataclass(frozen=True, eq=False)
class LookAhead(Noting, Method):
    """Scores the two best tokens, and takes the one after which the model is surer and looks more at the image."""

    def taps(self, depth):
        return [1]

    def search(self, engine):
        return LookingAhead(self, engine.adapter.depth - 1)


class LookingAhead(Search):
    width = 2

    def __init__(self, method, layer):
        self.method, self.watches = method, (layer,)

    def propose(self, rows):
        for row in rows:
            for token in row.state["rivals"]:
                row.tree.add(TRUNK, token)

    def advance(self, rows, scores):
        for row in rows:
            node = self.winner(row, scores) if len(row.tree) else TRUNK
            _, guided = scores.guided([Pick(row, node)])
            row.state["rivals"] = row.request.rules.warp(guided)[0].topk(2).indices.tolist()
            if node != TRUNK:
                row.tokens.append(row.tree.tokens[node])
                (stopped,) = row.request.rules.stops([(row.request.place, row.tokens)])
                row.stats.finish_reason = row.ending(row.tokens[-1], len(row.tokens), stopped)
                row.settle([node])

    def winner(self, row, scores):
        (layer,) = self.watches
        picks = [Pick(row, row.tree.child(TRUNK, token)) for token in row.state["rivals"]]
        sureness = scores.logits(picks).softmax(-1).amax(-1)
        looking = scores.attention(picks, layer).mean(1)[:, row.layouts[layer].visual].sum(-1)
        hidden = scores.hidden(picks, 1).norm(dim=-1)
        self.method.note(row, "advance", [sureness, looking, hidden, scores.engine is row.engine, row.tree.cached])
        return picks[int((sureness + looking).argmax())].node


@dataclass(frozen=True, eq=False)
class BestOfTwo(Noting, Method):
    """Samples two texts side by side, and answers with the likelier."""

    def search(self, engine):
        return TwoTexts(self)


class TwoTexts(Script):
    width = 2

    def __init__(self, method):
        self.method = method

    def script(self, row, scores):
        texts, nodes, totals = [[], []], [TRUNK, TRUNK], torch.zeros(2)
        for length in range(1, row.request.max_new_tokens + 1):
            logits, guided = scores.guided([Pick(row, node) for node in nodes])
            keys = [noise.derive(row.request.seed, "two texts", length, number) for number in range(2)]
            tokens = (guided + noise.gumbel(keys, guided.shape[1], guided.device)).argmax(-1)
            totals += logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
            texts = [[*text, token] for text, token in zip(texts, tokens.tolist(), strict=True)]
            if length == row.request.max_new_tokens:
                break
            nodes = [row.tree.grow(text) for text in texts] if length % 3 else self.rehang(row, texts)
            scores = yield
        tree = row.tree
        shape = [len(tree), tree.lineage(nodes[:1]), tree.reach(texts[1]), tree.depth(nodes[0])]
        self.method.note(row, "script", [texts, totals, shape])
        row.tokens, row.stats.finish_reason = texts[int(totals.argmax())], "length"


@dataclass(frozen=True, eq=False)
class Hinting(Noting, Method):
    """Turns the images upside down, and adds words after the last."""

    def prepare(self, row):
        adapter, prompt = VisionAdapter.of(row.engine.adapter), row.prompt
        spans = adapter.spans(prompt)
        end = spans[-1].stop
        facts = {"spans": [[span.start, span.stop] for span in spans], "text": adapter.text(prompt.ids[end:])}
        self.note(row, "prepare", {**about_request(row), **facts})
        images = [adapter.with_image(image, adapter.image(image).rotate(180)) for image in prompt.images]
        ids = prompt.ids[:end] + adapter.tokenize("Look closely. ") + prompt.ids[end:]
        return adapter.reworded(Prompt(ids, tuple(images), prompt.extras))


@dataclass(frozen=True, eq=False)
class Rehearsing(Noting, Method):
    """Has the model answer on engines of its own, and goes on from those answers."""

    def prepare(self, row):
        outer, adapter = row.engine, VisionAdapter.of(row.engine.adapter)
        engine = Engine(outer.adapter, memory=outer.memory, runtime=outer.runtime)
        greedy = Request(row.prompt, 3, end_tokens=row.request.end_tokens, annotate=self.annotate)
        (first,) = engine.run([greedy])

        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Name it."}]}
        other = adapter.chat([message], [adapter.image(row.prompt.images[0])])
        sampled = [Request(other, 3, seed=seed, sample=True, tag=seed) for seed in (1, 2)]
        passes = Engine(outer.adapter, [mm.VCD()], batch_size=1, memory=Memory()).passes(sampled)
        samples = {own.request.tag: own.tokens for rows in passes for own in rows if own.finished}

        (searched,) = Engine(outer.adapter, beams=BeamSettings(2)).run([Request(other, 3)])
        facts = {
            "greedy": [first.tokens, first.notes, first.stats.passes, first.stats.finish_reason],
            "samples": samples,
            "beams": [[beam.tokens, beam.score] for beam in searched.beams],
        }
        self.note(row, "prepare", facts)
        row.stats.counts["rehearsed"] = len(first.tokens)
        words = adapter.text([*first.tokens, *samples[1], *searched.tokens])
        return replace(row.prompt, ids=row.prompt.ids + adapter.tokenize(words))

    @staticmethod
    def annotate(choice):
        vectors = (choice.logits, choice.guided, choice.scores)
        return [choice.position, choice.token, *(float(vector.max()) for vector in vectors)]


class FromScratch(VisionAdapter):
    """LLaVA with its visual tokens reversed, so that the built-in adapter would answer differently."""

    def visuals(self, rows, inputs):
        return (Visual(pixels, 16) for pixels in inputs["pixel_values"])

    def encode(self, visual):
        pixels = self.pixels(visual, self.encoder)[None]
        embeds = self.model.model.get_image_features(pixels, return_dict=True).pooler_output[0]
        return Features(embeds.flip(0), grid(4, 4).flip(0))

    def canvas(self, visual):
        return visual.pixels

    def with_canvas(self, visual, canvas):
        return replace(visual, pixels=canvas, source=None)

    def arrange(self, layout, prompt):
        return replace(layout, blocks=layout.image + 1)


class Louder(Llava):
    def encode(self, visual):
        features = super().encode(visual)
        return replace(features, embeds=2 * features.embeds)

    def render(self, messages):
        return super().render(messages) + "Well, "


class Layers(mm.Runtime):
    """Two layers with shared key heads, of which the second has a sliding window."""

    depth = 2

    def __init__(self, network):
        self.network = network

    def window(self, layer):
        return 5 if layer else None

    def rotary(self, layer, like, positions):
        angles = positions[:, :1] * torch.linspace(0.1, 1, 8)
        return angles.cos(), angles.sin()

    def layer(self, index, hidden, context):
        heads = self.network["qkv"][index](self.norm(hidden)).unflatten(1, (4, 8))
        cosines, sines = context.rotary(index)
        turned = heads * cosines[:, None] + heads.roll(4, -1) * sines[:, None]
        mixed = context.attend(index, turned[:, :2], turned[:, 2:3], heads[:, 3:], 8**-0.5)
        return hidden + self.network["out"][index](mixed).tanh()

    def norm(self, hidden):
        return self.network["norm"](hidden)

    def head(self, hidden):
        return self.network["head"](hidden)


class Pixels(mm.TokenGenerator):
    takes, classes, guidance, top_k = "class", 3, 2.0, 10
    depth, vocabulary, grid, cell = 2, 12, (3, 4), 2

    def __init__(self):
        with torch.random.fork_rng():
            parts = {
                "embedding": nn.Embedding(self.vocabulary + self.classes + 1, 16),
                "qkv": nn.ModuleList(nn.Linear(16, 32) for _ in range(2)),
                "out": nn.ModuleList(nn.Linear(16, 16) for _ in range(2)),
                "norm": nn.LayerNorm(16),
                "head": nn.Linear(16, self.vocabulary),
            }
        super().__init__(generators.randomise(nn.ModuleDict(parts)))

    def runtime(self, name="auto", compile=False):
        return Layers(self.model)

    def tokenize(self, condition, frame):
        return [self.vocabulary + condition]

    def blank(self, prompt):
        return [self.vocabulary + self.classes]

    def embed(self, tokens, positions):
        return self.model["embedding"](tokens) + 0.1 * positions[:, None].cos()

    def paint(self, tokens, frame):
        greys = tokens.view(1, frame.rows, frame.columns) / 15
        return greys.repeat_interleave(self.cell, 1).repeat_interleave(self.cell, 2)


def answers(vlm, methods, search, models):
    options = {"max_new_tokens": LENGTH, "seed": [1, 2], "runtime": models.runtime, **SEARCHES[search]}
    return vlm.ask_many([ONE_IMAGE, TWO_IMAGES], methods=methods, **options)


def method_case(kind, family, others, search, models):
    plugin = kind()
    results = answers(models.vlm(family), [plugin, *others], search, models)
    counts = [answer.stats.counts for answer in results]
    return {"answers": [outcome(answer) for answer in results], "counts": counts, "seen": plugin.seen}


def drafter_case(family, others, search, models):
    vlm = models.vlm(family)
    plugin = Recalling({answer.seed: answer.tokens for answer in answers(vlm, others, search, models)})
    results = answers(vlm, [plugin, *others], search, models)
    return {"answers": [[*outcome(answer), answer.stats.passes] for answer in results], "seen": plugin.seen}


def adapter_case(kind, methods, models):
    model, processor = tiny.build("llava")
    model.config.model_type = "outside"
    # Defining the class registers it, which other tests must not see.
    with mock.patch.dict(families()):

        class Registered(kind):
            model_types = ("outside",)

        vlm = mm.wrap(models.shaken(model), processor)
        return [outcome(answer) for answer in answers(vlm, methods, "greedy", models)]


def generator_case(methods, models):
    generator = Pixels()
    models.shaken(generator.model)
    pictures = mm.wrap(generator).draw_many([0, 2], seed=4, methods=methods)
    return [[picture.tokens, picture.image.size, picture.image.getpixel((7, 5))] for picture in pictures]


CASES = {
    "guide/greedy": partial(method_case, Mirror, "llava", [], "greedy"),
    "guide/sampled": partial(method_case, Mirror, "qwen2_5_vl", ["vcd"], "sampled"),
    "guide/beams": partial(method_case, Mirror, "idefics3", [], "beams"),
    "dropper/greedy": partial(method_case, Thinning, "llava", [], "greedy"),
    "dropper/sampled": partial(method_case, Thinning, "qwen2_5_vl", ["vcd", "ngram"], "sampled"),
    "dropper/beams": partial(method_case, Thinning, "idefics3", [], "beams"),
    "drafter/greedy": partial(drafter_case, "llava", [], "greedy"),
    "drafter/sampled": partial(drafter_case, "qwen2_5_vl", ["vcd", "fastv"], "sampled"),
    "search/plain": partial(method_case, LookAhead, "llava", [], "greedy"),
    "search/guided": partial(method_case, LookAhead, "qwen2_5_vl", ["vcd:beta=0", "fastv"], "greedy"),
    "script/plain": partial(method_case, BestOfTwo, "llava", [], "greedy"),
    "script/guided": partial(method_case, BestOfTwo, "idefics3", ["vcd"], "greedy"),
    "rewriting/plain": partial(method_case, Hinting, "llava", [], "greedy"),
    "rewriting/guided": partial(method_case, Hinting, "idefics3", ["vcd"], "sampled"),
    "own-request/plain": partial(method_case, Rehearsing, "llava", [], "greedy"),
    "own-request/guided": partial(method_case, Rehearsing, "qwen2_5_vl", ["vcd", "ngram"], "sampled"),
    "adapter/plain": partial(adapter_case, FromScratch, []),
    "adapter/methods": partial(adapter_case, FromScratch, ["ritual", "fastv", "ngram"]),
    "adapter/derived": partial(adapter_case, Louder, ["vcd", "visionzip"]),
    "generator/plain": partial(generator_case, []),
    "generator/jacobi": partial(generator_case, ["jacobi:window=4"]),
    "generator/sjd": partial(generator_case, ["jacobi:variant=sjd,window=4"]),
}
