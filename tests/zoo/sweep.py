"""Compares every type in the zoo with stock, and writes the manual's table of them."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers as tf

import mmdecode as mm
from mmdecode.adapters import adapt, refusal
from mmdecode.errors import UnsupportedError
from tests import zoo
from tests.support import tiny

PAGE = Path(__file__).parents[2] / "docs/model-types.md"
COMMAND = "python -m tests.zoo.sweep"
TOKENS = 5
OPTIONS = {"max_new_tokens": TOKENS, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


@dataclass
class Entry:
    kind: str
    route: str  # full, adapter, generic, refused or untried
    remarks: list[str] = field(default_factory=list)

    def __str__(self):
        return f"| `{self.kind}` | {self.route} | {' '.join(self.remarks)} |"


def logits(output, row=0):
    return torch.stack(output.logits)[:, row].clamp(min=-1e4)


def close(first, second):
    return bool(((first - second).abs() <= 2e-4 * second.masked_fill(second <= -1e4, 0).abs().max()).all())


class Trial:
    """Every check either holds, or raises `UnsupportedError`. Anything else fails the sweep."""

    def __init__(self, specimen):
        self.specimen, self.model = specimen, specimen.model
        self.inputs = specimen.inputs()
        self.ours = self.generate()
        self.stock = self.model.generate(**self.inputs, **OPTIONS)
        self.tokens = self.stock.sequences[0, -TOKENS:].tolist()
        assert self.ours.sequences.tolist() == self.stock.sequences.tolist()
        assert close(logits(self.ours), logits(self.stock))

    def generate(self, inputs=None, **options):
        given = {"processor": self.specimen.processor, "seed": 0, **OPTIONS, **options}
        return mm.generate(self.model, **(inputs or self.inputs), **given)

    def guided(self, method, **options):
        """It must move the scores of tokens that it leaves in, and leave the model's own logits alone."""
        output = self.generate(methods=method, output_scores=True, max_new_tokens=2, **options)
        assert close(output.logits[0].clamp(min=-1e4), self.stock.logits[0].clamp(min=-1e4))
        moved = torch.stack(output.scores) - torch.stack(output.logits)
        assert moved[moved.isfinite()].abs().max() > 1e-3

    def vcd(self):
        self.guided(mm.VCD(), processor=None)

    def m3id(self):
        self.guided(mm.M3ID(rate=1.0))

    def icd(self):
        self.guided(mm.ICD())

    def deco(self):
        self.guided(mm.DeCo())

    def dola(self):
        self.guided(mm.DoLa())

    def ngram(self):
        drafter = mm.NGram(nodes=4)
        for _ in range(2):  # the second time, it knows the answer
            output = self.generate(methods=drafter)
            assert close(logits(output), logits(self.stock))
        assert output.stats[0].passes < TOKENS

    def decoder(self):
        assert close(
            logits(self.model.generate(**self.inputs, **OPTIONS, custom_generate=mm.decoder())), logits(self.stock)
        )

    def ask(self):
        vlm = mm.wrap(self.model, self.specimen.processor)
        assert vlm.ask(*tiny.QUESTIONS[0], max_new_tokens=TOKENS).tokens == self.tokens

    def ritual(self):
        vlm = mm.wrap(self.model, self.specimen.processor)
        answer = vlm.ask(*tiny.QUESTIONS[0], methods="ritual:transform=vflip", max_new_tokens=1)
        assert answer.stats.counts["ritual_vflip"] == 1

    def batch(self):
        """Some models' own batch differs from their single rows, and either is right."""
        questions = tiny.QUESTIONS[:2]
        try:
            inputs = self.specimen.inputs(questions)
        except ValueError:  # its processor takes only images of one shape
            inputs = self.specimen.inputs(questions := [questions[0], (questions[0][0], questions[1][1])])
        ours = self.generate(inputs)
        alone = [self.stock, self.model.generate(**self.specimen.inputs(questions[1:]), **OPTIONS)]
        if not all(close(logits(ours, row), logits(own)) for row, own in enumerate(alone)):
            stock = self.model.generate(**inputs, **OPTIONS)
            assert not close(logits(stock, 0), logits(self.stock)) or not close(logits(stock, 1), logits(alone[1]))
            assert all(close(logits(ours, row), logits(stock, row)) for row in (0, 1))


CHECKS = {
    "VCD": Trial.vcd,
    "RITUAL": Trial.ritual,
    "ICD": Trial.icd,
    "M3ID": Trial.m3id,
    "DeCo": Trial.deco,
    "DoLa": Trial.dola,
    "drafts": Trial.ngram,
    "`ask`": Trial.ask,
    "`mm.decoder`": Trial.decoder,
    "a prepared batch": Trial.batch,
}


def examine(kind):
    try:
        specimen = zoo.build(kind)
    except zoo.Unbuildable as reason:
        return Entry(kind, "untried", [str(reason)])
    if reason := refusal(type(specimen.model), specimen.model.config):
        try:
            mm.generate(specimen.model, **specimen.inputs(), max_new_tokens=1)
        except UnsupportedError:
            return Entry(kind, "refused", [f"{reason[0].upper()}{reason[1:]}."])
        raise AssertionError(f"{kind} should have been refused")

    trial, refused = Trial(specimen), []
    for name, check in CHECKS.items():
        try:
            check(trial)
        except UnsupportedError:
            refused.append(name)
    assert "VCD" not in refused
    route = "adapter" if adapt(specimen.model).embeds_prompts else "generic"
    if trial.ours.stats[0].runtime != "generic":
        route = "full"
    return Entry(kind, route, [f"Refuses {', '.join(refused)}."] * bool(refused))


def page(entries):
    routes = [entry.route for entry in entries]
    runs = len(routes) - routes.count("untried")
    works = runs - routes.count("refused")
    release = ".".join(tf.__version__.split(".")[:2])
    rows = "\n".join(map(str, entries))
    return f"""# Model types

<!-- Written by `{COMMAND}`. -->

transformers {release} lists {len(routes)} image-text-to-text types. Stock `generate` runs on a tiny model of {runs}.
**{works} of those ({works / runs:.0%}) equal stock in mmdecode and take VCD.** The rest are refused by name.
[Models](models.md) says what each route offers.

Each type is built with random weights, its real classes and its own kind of layers. Its logits over {TOKENS} tokens are
compared with stock's: alone, in a left-padded batch, under drafting and through `mm.decoder`. Its tokens are compared
through `ask`, and each guide must run. Whatever is not listed as refused has passed.

| Route | Types | |
|---|---|---|
| full | {routes.count("full")} | An adapter, on our own loop over the layers. |
| adapter | {routes.count("adapter")} | An adapter, on the generic runner. |
| generic | {routes.count("generic")} | No adapter, on the generic runner. |
| refused | {routes.count("refused")} | |
| untried | {routes.count("untried")} | Stock `generate` writes no text about an image. |

| Type | Route | Remarks |
|---|---|---|
{rows}
"""


if __name__ == "__main__":
    tf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    PAGE.write_text(page([examine(kind) for kind in zoo.TYPES]), "utf-8")
