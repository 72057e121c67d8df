"""Every family with every method and search: each cell keeps the promises, or is refused before any heavy work."""

import re
from functools import cache

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import mmdecode as mm
from mmdecode.adapters import adapt, families
from mmdecode.api import registry
from mmdecode.checking.answering import every_method, video_methods
from mmdecode.core.method import Drafter, Dropper, Guide
from mmdecode.errors import UnsupportedError
from tests.conftest import REPOSITORY
from tests.support import probes, tiny
from tests.support.drafters import Oracle

SEARCHES = {"greedy": {}, "sampled": {"temperature": 0.9, "top_k": 20}, "beams": {"num_beams": 2}}
SHORT = {"opera": mm.OPERA(beams=2, candidates=2), "savcd": mm.SAVCD(distortion="noise")}
NAMES = sorted({*every_method(), "msd", "draftmodel", "scd", "probe"})


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    @cache
    def methods(family):
        small, drafter = tiny.vlm(family), tiny.drafter(family, tmp_path_factory.mktemp(family))
        helped = {"msd": mm.MSD(drafter, 6), "draftmodel": mm.DraftModel(small, 4), "scd": mm.SCD(small, 4)}
        probe = probes.saved(small, tmp_path_factory.mktemp(family) / "probe.json")
        return {**every_method(), **SHORT, **helped, "probe": mm.Probe(probe, opening="No,", otherwise="Yes")}

    return methods


def answers(family, methods, questions, seeds, vlm=None, **options):
    options = {"max_new_tokens": 6, **options}
    return (vlm or tiny.vlm(family)).ask_many(questions, methods=methods, seed=seeds, **options)


def tokens(results):
    return [answer.tokens for answer in results]


def refusal(family, methods, **options):
    """The message, if the cell is refused without a single request."""
    try:
        answers(family, methods, [], [], **options)
    except UnsupportedError as error:
        return str(error)
    return None


def never_runs(family, methods):
    """Under greedy decoding or sampling."""
    return all(refusal(family, methods, **SEARCHES[search]) for search in ("greedy", "sampled"))


def test_every_family_and_method_is_in_the_matrix():
    assert {tiny.shared(name)[0].config.model_type for name in tiny.EVERY_BUILDER} == set(families())
    # tests/video has the methods for video.
    assert {*NAMES, *video_methods()} == {name for name, kind in registry.builtin().items() if "text" in kind.runs_on}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("family", sorted(tiny.BUILDERS))
def test_cells(family, name, catalogue):
    method, questions = catalogue(family)[name], tiny.questions(family)[-3:]
    seeds, drafts = list(range(len(questions))), isinstance(method, Drafter) and not isinstance(method, Guide)
    for search in SEARCHES.values():
        if message := refusal(family, [method], **search):
            assert method.name in message and re.search(r"\. .*(use|work|not|leave)", message, re.IGNORECASE)
            continue
        together = tokens(answers(family, [method], questions, seeds, **search))
        assert together[1] == answers(family, [method], questions[1:2], seeds[1:2], **search)[0].tokens
        others = [] if drafts else [method, Oracle(dict(zip(seeds, together, strict=True)))]
        if name != "scd" and not refusal(family, others, **search):
            assert tokens(answers(family, others, questions, seeds, **search)) == together


@pytest.mark.parametrize("name", NAMES)
def test_every_token_was_allowed(name, catalogue):
    """Comparing the engine with itself cannot show this. So few tokens are left that a cut-off often holds none."""
    method, allowed = catalogue("llava")[name], {20, 31, 42}
    banned = sorted(set(range(tiny.vlm("llava").adapter.vocabulary)) - allowed)
    for search in SEARCHES.values():
        if not refusal("llava", [method], **search):
            (answer,) = answers("llava", [method], tiny.QUESTIONS[:1], [0], suppress_tokens=banned, **search)
            assert set(answer.tokens) <= allowed


def support_table(catalogue):
    def row(label, refused):
        return f"| {label} | {', '.join(f'`{name}`' for name in refused) or 'none'} |"

    lines = ["| Model | Runtime | Images in a prompt | Refused methods |", "|---|---|---|---|"]
    for family in sorted(tiny.EVERY_BUILDER):
        adapter = adapt(*tiny.shared(family))
        refused = [name for name in NAMES if never_runs(family, [catalogue(family)[name]])]
        images = "any number" if adapter.most_images > 1 else "one"
        runtime = mm.Engine(adapter).runner.runtime.name.partition("/")[0]
        lines.append(row(f"`{family}` | {runtime} | {images}", refused))
    lines += ["", "| With | Refused methods |", "|---|---|"]
    methods = catalogue("idefics3")
    for label, search in zip(["Greedy decoding", "Sampling", "Beam search"], SEARCHES.values(), strict=True):
        lines.append(row(label, [name for name in NAMES if refusal("idefics3", [methods[name]], **search)]))
    for label, other in [("A guide", mm.VCD()), ("A dropper", mm.FastV()), ("A drafter", mm.NGram())]:
        lines.append(row(label, [name for name in NAMES if never_runs("idefics3", [methods[name], other])]))
    return "\n".join(lines)


def test_the_manual_shows_these_facts(catalogue):
    table = support_table(catalogue)
    assert table in (REPOSITORY / "docs/models.md").read_text(), f"docs/models.md should hold:\n{table}"


@cache
def converted(family, dtype):
    model, processor = tiny.build(family)
    return mm.wrap(model.to(dtype), processor)


def of_kind(kind):
    return st.sampled_from([name for name, method in every_method().items() if isinstance(method, kind)])


STOPS = [{}, {"eos_token_id": [3, 30, 41]}, {"stop_strings": ["a", "Xy"]}, {"min_new_tokens": 5}]


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@settings(max_examples=120, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(
    family=st.sampled_from(sorted(tiny.BUILDERS)),
    names=st.tuples(st.lists(of_kind(Dropper), max_size=1), st.lists(of_kind(Guide), max_size=2, unique=True)),
    drafters=st.lists(
        st.sampled_from(["ngram", "jacobi", "msd", "draftmodel", "selfdraft", "oracle"]), min_size=1, unique=True
    ),
    chosen=st.lists(st.integers(0, 3), min_size=1, max_size=4),
    batch_size=st.integers(1, 4),
    options=st.tuples(st.sampled_from(STOPS), st.sampled_from([{}, {"temperature": 1.0}]), st.integers(1, 12)),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]),
)
def test_random_combinations(catalogue, family, names, drafters, chosen, batch_size, options, dtype):
    known, vlm = catalogue(family), converted(family, dtype)
    methods, pool = [known[name] for part in names for name in part], tiny.questions(family)
    if refusal(family, methods):
        return
    questions, seeds = [pool[at % len(pool)] for at in chosen], list(range(len(chosen)))
    options = {**options[0], **options[1], "max_new_tokens": options[2], "vlm": vlm}
    alone = answers(family, methods, questions, seeds, batch_size=1, **options)
    made = {
        "oracle": Oracle(dict(zip(seeds, tokens(alone), strict=True))),
        "msd": mm.MSD(known["msd"].path),
        "draftmodel": mm.DraftModel(vlm, Oracle.size),
    }
    helpers = [made.get(name, name) for name in drafters]
    drafted = answers(family, methods + helpers, questions, seeds, batch_size=batch_size, **options)
    for answer in drafted:
        assert 0 < len(answer.tokens) <= options["max_new_tokens"] and answer.stats.finish_reason
        assert all(0 <= token < len(vlm.processor.tokenizer) for token in answer.tokens)
    if dtype == torch.float32:  # in half precision, these small models meet near-ties all the time
        assert [(a.tokens, a.stats.finish_reason) for a in drafted] == [
            (a.tokens, a.stats.finish_reason) for a in alone
        ]
