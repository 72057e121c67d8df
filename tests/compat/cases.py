"""Calls of the public API whose results are frozen. Each case is a function of `harness.Models`."""

from functools import partial

import torch

import mmdecode as mm
from tests.support import tiny

CASES = {}

TYPES = (*tiny.FAMILIES, "smolvlm", "qwen2_vl", "qwen3_vl", "llava_next", "llava_onevision")
TYPES += ("internvl", "gemma3", "instructblip", "janus")
SEARCHES = {"greedy": {}, "sampled": {"temperature": 0.9, "top_k": 20}, "beams": {"num_beams": 2}}
# Chosen because the methods answer it differently. On many questions a tiny model only repeats one token.
ONE_IMAGE = ([tiny.picture(5, (64, 30))], "Why?")
TWO_IMAGES = tiny.QUESTIONS[2]
LENGTH = 8

GUIDES = ("vcd", "icd", "m3id:rate=0.3", "ritual", "damro:top_k=2", "dola", "deco", "revisit")
GUIDES += ("code:length=4", "vdgd:length=4", "savcd:distortion=mask")
DROPPERS = ("fastv", "pyramiddrop", "mustdrop", "visionzip", "divprune:keep=0.3", "zipvl", "evict")
DROPPERS += ("pooldrop", "stridedrop", "randomdrop")
DRAFTERS = ("ngram", "jacobi", "jacobi:variant=coupled,window=4", "jacobi:variant=sjd,window=4")
DRAFTERS += ("msd", "draftmodel", "scd")

VARIANTS = ("ngram:nodes=6,recycle=false", "jacobi:window=4,init=random", "savcd", "savcd:distortion=crop")
VARIANTS += ("vcd:alpha=2,beta=0,noise_step=999", "dola:layers=1/2", "fastv:keep=0.5,layer=1,renumber=true")
COMBINATIONS = (
    "vcd+fastv+ngram",
    "vcd+m3id+deco",
    "icd+visionzip+jacobi",
    "code:length=4+evict+draftmodel",
    "ritual+pyramiddrop+msd",
    "opera+vcd+stridedrop",
    "clipguided+vcd",
    "scd+pooldrop",
)

OPTIONS = {
    "repetition_penalty": {"repetition_penalty": 1.8},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
    "stop_strings": {"stop_strings": list("aeiouAEIOU")},
    "eos_token_id": {"eos_token_id": list(range(3, 70, 6))},
    "min_new_tokens": {"eos_token_id": list(range(3, 70, 6)), "min_new_tokens": 7},
    "temperature": {"temperature": 1.5},
    "top_p": {"temperature": 1.0, "top_p": 0.7},
    "min_p": {"temperature": 1.0, "min_p": 0.2},
    "length_penalty": {"num_beams": 3, "length_penalty": 0.3, "eos_token_id": list(range(3, 70, 6))},
    "sampled_beams": {"num_beams": 3, "temperature": 1.0},
    "system": {"system": "Be brief."},
    "max_side": {"max_side": 20},
    "batch_size": {"batch_size": 1, "temperature": 1.0},
}
# Bans are left out under a guide, whose cut-off could leave no token.
GUIDED_OPTIONS = ("repetition_penalty", "stop_strings", "top_p", "min_p")

GENERATE_OPTIONS = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "sequences": {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "ragged": {"eos_token_id": list(range(3, 70, 6)), "repetition_penalty": 1.3},
}

PAINTERS = {"janus": ("a fox", {}), "emu3": ("a fox", {"size": 6}), "imagegpt": (None, {}), "llamagen": (3, {})}
PAINTER_METHODS = ("plain", "ngram", "jacobi", "jacobi:variant=coupled", "jacobi:variant=sjd")
PAINTER_OPTIONS = {
    "greedy": {"temperature": 0},
    "cut-offs": {"temperature": 0.8, "top_k": 12, "top_p": 0.9},
    "unguided": {"guidance": 1},
    "negative": {"guidance": 3, "negative_prompt": "7"},
    "cfg": {"methods": "cfg:scale=2"},
    "coupled-left": {"methods": "jacobi:variant=coupled,window=6,init=left"},
    "sjd-above": {"methods": "jacobi:variant=sjd,window=6,init=above"},
}
MASKED_OPTIONS = {
    "plain": {},
    "unguided": {"guidance": 1, "temperature": 0.7},
    "cfg": {"methods": "cfg:scale=2,negative=7"},
    "recap": {"methods": "recap"},
    "speculativedenoising": {"methods": "speculativedenoising:window=3"},
    "recap+speculativedenoising": {"methods": "recap+speculativedenoising:window=3"},
    "cspd": {"methods": "cspd"},
}

REAL_CASES = {
    "plain": {},
    "vcd+ngram": {"methods": "vcd+ngram", "temperature": 0.8},
    "fastv": {"methods": "fastv"},
    "dola-beams": {"methods": "dola", "num_beams": 2},
}


def sentence_scores(image, sentences):
    """Stands in for CLIP."""
    return [(sum(map(ord, sentence)) + image.width) % 17 / 17 for sentence in sentences]


def methods(models, family, specs):
    """Specs joined by `+`. Those that need a second model or a function are made here."""
    makers = {
        "msd": lambda: mm.MSD(models.drafter(family), nodes=6),
        "draftmodel": lambda: mm.DraftModel(models.small(family), nodes=4),
        "scd": lambda: mm.SCD(models.small(family), nodes=4),
        "opera": lambda: mm.OPERA(beams=2, candidates=2, threshold=2),
        "clipguided": lambda: mm.CLIPGuided(sentence_scores, beams=2, samples=2, temperature=1.0),
        "cspd": lambda: mm.CSpD(models.painter("small-mar"), gamma=2),
    }
    return [makers[spec]() if spec in makers else spec for spec in specs.split("+") if spec != "plain"]


def outcome(answer):
    return [answer.tokens, answer.stats.finish_reason]


def ask_many(family, specs, options, questions, models):
    chosen = methods(models, family, specs)
    options = {"max_new_tokens": LENGTH, "seed": 7, "runtime": models.runtime, **options}
    return [outcome(answer) for answer in models.vlm(family).ask_many(questions, methods=chosen, **options)]


def generate(family, specs, options, models):
    vlm = models.vlm(family)
    inputs = tiny.inputs(vlm.processor, tiny.QUESTIONS)
    own = {"methods": methods(models, family, specs), "seed": 5, "processor": vlm.processor, "runtime": models.runtime}
    sequences = mm.generate(vlm.model, **inputs, **own, max_new_tokens=LENGTH, **options)
    return sequences[:, inputs["input_ids"].shape[1] :]


def decoder(family, specs, options, models):
    vlm = models.vlm(family)
    inputs = tiny.inputs(vlm.processor, tiny.QUESTIONS)
    loop = mm.decoder(*methods(models, family, specs), seed=5, processor=vlm.processor, runtime=models.runtime)
    sequences = vlm.model.generate(**inputs, custom_generate=loop, max_new_tokens=LENGTH, **options)
    return sequences[:, inputs["input_ids"].shape[1] :]


def generate_scores(options, models):
    vlm = models.vlm("llava")
    wanted = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    inputs = tiny.inputs(vlm.processor, tiny.QUESTIONS[:2])
    output = mm.generate(vlm.model, **inputs, **wanted, **options, seed=5, max_new_tokens=3, runtime=models.runtime)
    return {
        "tokens": output.sequences[:, -3:],
        "seeds": output.seeds,
        "best scores": torch.stack(output.scores).amax(-1),
        "best logits": torch.stack(output.logits).amax(-1),
        "beams": [getattr(output, name, None) for name in ("beam_indices", "sequences_scores")],
    }


def ask(specs, options, models, call="ask", question=ONE_IMAGE):
    chosen = methods(models, "llava", specs)
    options = {"max_new_tokens": LENGTH, "seed": 11, "runtime": models.runtime, **options}
    return getattr(models.vlm("llava"), call)(*question, methods=chosen, **options)


def stream(specs, options, models):
    pieces = ask(specs, options, models, "stream")
    return ["".join(pieces), pieces.answer.text, *outcome(pieces.answer)]


def explain(specs, options, models):
    answer = ask(specs, {**options, "explain": True}, models)
    fields = ("token", "text", "probability", "unguided_probability", "unguided_token", "unguided_text", "overridden")
    return {name: [getattr(token, name) for token in answer.explanation] for name in fields}


def stats(specs, models):
    answer = ask(specs, {}, models)
    names = ("new_tokens", "passes", "prompt_tokens", "visual_tokens_kept", "finish_reason")
    return {"text": answer.text, "seed": answer.seed, **{name: answer.stats[name] for name in names}}


def conversation(models):
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Look."}, {"type": "image"}]},
        {"role": "assistant", "content": "I see."},
        {"role": "user", "content": "And now?"},
    ]
    return outcome(ask("vcd", {}, models, question=(ONE_IMAGE[0], turns)))


def draw(family, options, models):
    prompt, size = PAINTERS[family]
    painter = models.painter(family)
    pictures = painter.draw_many([prompt], count=2, seed=3, runtime=models.runtime, **size, **options)
    return [picture.tokens for picture in pictures]


def draw_masked(options, models):
    options = {**options, "methods": methods(models, "mar", options.get("methods", "plain"))}
    return models.painter("mar").draw(3, seed=3, iterations=6, steps=8, **options).tokens


def real(name, vlm, photos, runtime="auto"):
    photo = photos[list(REAL_CASES).index(name)]
    options = {"max_side": 512, "max_new_tokens": 12, "seed": 1, "runtime": runtime, **REAL_CASES[name]}
    return outcome(vlm.ask(photo, "Describe this image in detail.", **options))


def add_answers(family, specs, searches, questions=None):
    for search in searches:
        # To save time only sampling has a second question, and not where images are cut into tiles.
        usual = [ONE_IMAGE, TWO_IMAGES] if search == "sampled" and family != "idefics3" else [ONE_IMAGE]
        CASES[f"{family}/{specs}/{search}"] = partial(ask_many, family, specs, SEARCHES[search], questions or usual)


def add_methods():
    for family in TYPES:
        for specs in ("plain", "vcd"):
            searches = SEARCHES if family in tiny.FAMILIES else ("greedy", "sampled")
            add_answers(family, specs, searches, tiny.questions(family))
    for family in tiny.FAMILIES:
        for specs in (*GUIDES[1:], *DROPPERS, "opera"):
            add_answers(family, specs, SEARCHES)
        for specs in (*DRAFTERS, "clipguided"):
            add_answers(family, specs, ("greedy", "sampled"))
    for specs in VARIANTS:
        add_answers("llava", specs, ["sampled"], [ONE_IMAGE])
    for specs in COMBINATIONS:
        add_answers("llava", specs, ("greedy", "sampled"))
    add_answers("idefics3", "tiledrop", SEARCHES)
    add_answers("idefics3", "tiledrop+fastv+dola", ["sampled"], [TWO_IMAGES])


def add_options():
    for name, options in OPTIONS.items():
        for specs in ("plain", "vcd+ngram") if name in GUIDED_OPTIONS else ("plain",):
            CASES[f"options/{name}/{specs}"] = partial(ask_many, "llava", specs, options, list(tiny.QUESTIONS))
    for name, options in GENERATE_OPTIONS.items():
        CASES[f"generate/llava/plain/{name}"] = partial(generate, "llava", "plain", options)
        CASES[f"decoder/llava/vcd/{name}"] = partial(decoder, "llava", "vcd:beta=0", options)
    for family in tiny.FAMILIES:
        CASES[f"generate/{family}/vcd+fastv/sampled"] = partial(generate, family, "vcd+fastv", {"do_sample": True})
        CASES[f"decoder/{family}/ngram/greedy"] = partial(decoder, family, "ngram", {})
    for search in ("greedy", "beams"):
        CASES[f"generate/scores/{search}"] = partial(generate_scores, SEARCHES[search])
    for search, options in SEARCHES.items():
        CASES[f"stream/{search}"] = partial(stream, "vcd", options)
        CASES[f"explain/{search}"] = partial(explain, "vcd:alpha=3", options)
    for specs in ("plain", "fastv", "evict"):
        CASES[f"stats/{specs}"] = partial(stats, specs)
    CASES["conversation"] = conversation


def add_pictures():
    for family in PAINTERS:
        for specs in PAINTER_METHODS:
            CASES[f"draw/{family}/{specs}"] = partial(draw, family, {} if specs == "plain" else {"methods": specs})
    for family in ("janus", "llamagen"):
        for name, options in PAINTER_OPTIONS.items():
            CASES[f"draw/{family}/{name}"] = partial(draw, family, options)
    for name, options in MASKED_OPTIONS.items():
        CASES[f"draw/mar/{name}"] = partial(draw_masked, options)


add_methods()
add_options()
add_pictures()
