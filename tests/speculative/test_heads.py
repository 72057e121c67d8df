import pytest
import torch
from torch.nn import functional as F

import mmdecode as mm
from mmdecode.adapters import adapt
from mmdecode.core import noise
from mmdecode.speculative import bound, heads
from mmdecode.speculative.checkpoint import Checkpoint, signature
from mmdecode.speculative.network import Network, Shape
from mmdecode.speculative.predicting import Predicting
from tests.speculative import layouts
from tests.speculative.spying import drafts_of
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*hardly ever right")

IDS = torch.arange(20, 60)


def saved(kind, folder):
    """A random drafter, and the slow version of its layer."""
    network = Network(Shape(64, 80, 4, 2, 16, layouts.EPSILON, layouts.THETA, draft_heads=kind, levels=3))
    weights = layouts.random_weights({name: own.shape for name, own in network.state_dict().items()})
    weights = {name: own.bfloat16().float() for name, own in weights.items()}
    network.load_state_dict(weights)
    Checkpoint(network, signature(adapt(*tiny.shared("llava"))), IDS).save(folder)
    return layouts.Msd(tiny.shared("llava")[0], {}, weights)


@torch.no_grad()
def slow_logits(kind, reference, seen, path):
    """For the token after `path`, over the whole vocabulary."""
    g = seen.states[-1][-2] if kind == "medusa" else reference.output(*reference.start(seen))
    state, head = g, len(path) - (kind != "medusa")
    if head >= 0:
        state = g + reference.linear(F.silu(reference.linear(g, f"draft_heads.up.{head}")), f"draft_heads.down.{head}")
    if kind == "hydra" and path:
        context = reference.linear(g, "draft_heads.link.context").chunk(2)[len(path) - 1]
        parent = reference.linear(F.rms_norm(reference.table[path[-1]], (64,)), "draft_heads.link.parent")
        state = state + reference.linear(F.silu(context + parent), "draft_heads.link.out")
    return reference.logits(state)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@pytest.mark.parametrize("kind", ["medusa", "flash", "hydra"])
def test_the_tree_holds_the_likeliest_paths_of_a_slow_version(kind, temperature, tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "_CANDIDATES", len(IDS))
    monkeypatch.setattr(bound, "USES_INT8", False)
    (model, processor), reference = tiny.shared("llava"), saved(kind, tmp_path)
    questions, drafts = tiny.QUESTIONS[:2], drafts_of(Predicting, monkeypatch)
    options = {"max_new_tokens": 4, "temperature": temperature, "seed": [0, 1]}
    drafted = tiny.vlm("llava").ask_many(questions, methods=mm.MSD(tmp_path, nodes=9), **options)
    assert [own.tokens for own in drafted] == [own.tokens for own in tiny.vlm("llava").ask_many(questions, **options)]
    assert max(len(path) for *_, odds in drafts for path in odds) == 3
    for seed, tokens, odds in drafts:
        seen, candidates = layouts.Seen.of(model, tiny.inputs(processor, [questions[seed]]), tokens), {}
        for parent in [path for path in [(), *odds] if len(path) < 3]:
            scores = slow_logits(kind, reference, seen, parent)[IDS]
            if temperature:
                key = noise.derive(seed, len(tokens) + len(parent))
                scores = scores / temperature + noise.gumbel([key], IDS, scores.device)[0]
            chances = (1.4 * scores).softmax(0) * odds.get(parent, 1.0)
            candidates |= {
                (*parent, token): chance for token, chance in zip(IDS.tolist(), chances.tolist(), strict=True)
            }
        best = sorted(candidates, key=candidates.get, reverse=True)[:8]
        assert odds == pytest.approx({path: candidates[path] for path in best}, rel=5e-3)
