"""Training must see the very function that decoding runs."""

import pytest
import torch

import mmdecode as mm
from mmdecode.speculative.network import Network, Shape
from mmdecode.training import objective
from mmdecode.training.objective import Objective
from mmdecode.training.samples import Recorder
from mmdecode.training.standardising import Standardiser
from tests.speculative import layouts
from tests.support import tiny


def recorded(vlm, tapped=(), methods=()):
    """Samples and answers, in one order."""
    recorder, options = Recorder(tapped), {"max_new_tokens": 6, "eos_token_id": [1], "batch_size": 1}
    return recorder.samples, vlm.ask_many(tiny.QUESTIONS[1:3], methods=[*methods, recorder], **options)


@pytest.mark.parametrize(
    ("layout", "family"),
    [("msd", "llava"), ("vispec", "llava"), ("angelslim", "qwen3_vl"), ("speculators_with_everything", "llava")],
)
def test_its_outputs_are_those_of_the_slow_version(layout, family, tmp_path, monkeypatch):
    monkeypatch.setattr("mmdecode.training.samples._narrow", lambda values: values.clone())
    vlm = tiny.vlm(family)
    reference, checkpoint = getattr(layouts, layout)(tmp_path, vlm.model), mm.MSD(tmp_path).checkpoint
    network = checkpoint.network
    samples, answers = recorded(vlm, () if network.predicts_states else network.taps(4))
    learning = Objective(checkpoint, vlm.adapter, softness=1.0)
    batch = learning._batch(samples, key=0, jitter=0.0)
    found = network.before_head(batch.answers.outputs) @ batch.head.T
    for question, answer, own in zip(tiny.QUESTIONS[1:3], answers, found.split(5), strict=True):
        for count in range(1, 6):
            seen = layouts.Seen.of(vlm.model, tiny.inputs(vlm.processor, [question]), answer.tokens[:count])
            torch.testing.assert_close(own[count - 1], reference.after(seen, ()), atol=2e-3, rtol=0)

    if layout == "msd":
        inputs = network.join(learning._embeds(batch.fed), batch.answers.outputs.roll(1, 0))
        guessed = batch.answers.as_guesses(inputs) @ batch.head.T
        seen = layouts.Seen.of(vlm.model, tiny.inputs(vlm.processor, tiny.QUESTIONS[2:3]), answers[1].tokens[:3])
        torch.testing.assert_close(guessed[5 + 3], reference.after(seen, answers[1].tokens[3:4]), atol=2e-3, rtol=0)


@pytest.mark.parametrize("heads", ["none", "medusa", "hydra"])
def test_folding_keeps_the_function(heads):
    vlm, network = tiny.vlm("llava"), Network(Shape(64, 96, 4, 2, 16, 1e-5, 1e4, draft_heads=heads))
    standardiser = Standardiser(network, vlm.adapter, recorded(vlm)[0])
    folded, changed = standardiser.folded(), 0
    for name, linear in network.named_modules():
        if isinstance(linear, torch.nn.Linear):
            inputs, other = torch.randn(9, linear.in_features), folded.get_submodule(name)
            torch.testing.assert_close(other(inputs), linear(inputs), atol=0.02, rtol=0)
            changed += not torch.equal(other.weight, linear.weight)
    assert changed == {"none": 1, "medusa": 4, "hydra": 5}[heads]


def test_sampled_columns_hold_every_emitted_token_and_favour_common_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(objective, "_COLUMNS", 10)
    learning = Objective(mm.MSD(tiny.drafter("llava", tmp_path)).checkpoint, tiny.vlm("llava").adapter, 1.0)
    learning.counts[50] = 10**6
    draws = [set(learning.ids[learning._columns(torch.tensor([21, 59, 3]), key)].tolist()) for key in range(40)]
    assert all(len(own) == 10 and {21, 59, 50} <= own for own in draws)
    assert set().union(*draws) == set(range(20, 60))


def test_what_a_guard_takes_back_is_not_recorded():
    class Once(mm.Guard):
        def due(self, text):
            return False

        def judge(self, row, span):
            return mm.Accept() if row.banned else mm.Rewind(2)

    vlm = tiny.vlm("llava")
    samples, answers = recorded(vlm, methods=[Once()])
    assert [own.tokens for own in answers] != [own.tokens for own in recorded(vlm)[1]]
    for sample, answer, question in zip(samples, answers, tiny.QUESTIONS[1:3], strict=True):
        seen = layouts.Seen.of(vlm.model, tiny.inputs(vlm.processor, [question]), answer.tokens)
        torch.testing.assert_close(sample.states.float(), seen.states[-1][:-1], atol=0.03, rtol=0)
