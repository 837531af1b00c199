"""DeepSeek V4's layer for multi-token prediction, as the artifact's draft."""

import json
import shutil
from dataclasses import replace

import deepseek_v4
import published
import pytest
import tiny
import torch
from checkpoints import edit_tensors
from deepseek_v4 import KINDS, NARROW, TINY, Predictor
from drafting import always_draft, nearly_best, together

from tscompile import BuildError, passes
from tscompile.drafts import _ends, read_draft, serving
from tscompile.frontend import read_source
from tscompile.ir.reference import HIDDEN, Evaluator
from tscompile.planning import Planner
from tscompile.quant.options import Lossy
from tscompile.targets import TARGETS
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

slow = pytest.mark.slow
LAYERS = {"num_hidden_layers": 2, "layer_types": [KINDS[2], KINDS[0]]}
SHIPPED = NARROW | {"num_hidden_layers": 2, "compress_ratios": [128, 0], "num_hash_layers": 1, "n_routed_experts": 8}


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    return Predictor(deepseek_v4.save(tmp_path_factory.mktemp("predictor"), settings=TINY | LAYERS))


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return Predictor(deepseek_v4.save_as_shipped(tmp_path_factory.mktemp("shipped"), **SHIPPED, num_attention_heads=8))


def three_guesses(run_model, run_head, ids, size, state_pages=0, first=1):
    """The head's logits after `ids[:-2]`, were it to guess the last two. It has made wrong guesses before."""
    pages, states, count = [2, 0, 1], list(range(3, 3 + state_pages)), len(ids) - 3
    step = Step(size)
    step.add(ids[:count], 0, pages, [(0, states), (count, states)] * bool(states))
    step.outputs.append(Output(count - 1, 0, Sampling(), 0))
    run_model(step)

    def guess(tokens, start):
        end = start + len(tokens)
        step = Step(size, drafts=True, pages=[pages[end // size] * size + end % size])
        step.add(tokens, start, pages)
        step.outputs.append(Output(len(tokens) - 1, 0, Sampling(), 0))
        return torch.tensor(run_head(step)[0].tolist())

    guess([*ids[1:count], 7], 0)
    guess([8, 9], count)
    return torch.stack(
        [
            guess(ids[count - first + 1 : count + 1], count - first),
            *(guess([ids[at + 1]], at) for at in (count, count + 1)),
        ]
    )


def error_of_three_guesses(model, predictor, length, first=1):
    device, ids = model.engine.device, tiny.tokens(length)
    device.commit_pages(3 + device.state_pages)
    found = three_guesses(device.logits, device.logits, ids, device.plan["page_tokens"], device.state_pages, first)
    return tiny.usual_error(found, predictor.guesses(ids[:-2], [*ids[-2:], 0]))


@pytest.mark.parametrize("stored", ["predictor", "shipped"])
def test_the_graphs_match_the_reference_before_and_after_the_passes(request, stored, caplog):
    predictor, chip, ids = request.getfixturevalue(stored), TARGETS["h100"], tiny.tokens(140)
    source = read_source(predictor.folder, None, False, head=True)
    assert "Skipped" not in caplog.text
    model, head = serving(source, read_draft(None, source)).graph, source.head
    shared = {ours: model.constants[theirs] for ours, theirs in zip(_ends(head), _ends(model), strict=True)}
    graphs = model, replace(head, constants=head.constants | shared)
    for rewrites in ([], passes.target_passes(chip) + passes.bucket_passes(chip, 256, None)):
        run_model, run_head = (Evaluator(passes.run(graph, rewrites), source.tensors.read) for graph in graphs)

        def run_and_share(step, run_model=run_model, run_head=run_head):
            run_model(step)
            run_head.caches[HIDDEN] = run_model.caches[HIDDEN]

        found = three_guesses(run_and_share, run_head, ids, 128)
        assert tiny.error(found, predictor.guesses(ids[:-2], [*ids[-2:], 0])) < 1e-5


@pytest.mark.parametrize(
    ("target", "options", "limit"),
    [
        ("host", {}, 0.01),
        ("h100", {}, 0.04),
        pytest.param("host", {"tp": 2}, 0.01, marks=slow),
        pytest.param("host", {"quant": "int8"}, 0.1, marks=slow),
        pytest.param("x86-64-avx2", {}, 0.01, marks=slow),
    ],
)
def test_the_heads_logits_past_the_window_and_across_pages(predictor, load, target, options, limit):
    model = load(predictor.folder, target, max_context=256, **options)
    for length, first in ((5, 1), (30, 12), (66, 1), (130, 70)):
        assert error_of_three_guesses(model, predictor, length, first) < limit


@slow
@pytest.mark.parametrize("target", ["host", "h100"])
def test_the_formats_that_it_ships_with(shipped, load, target):
    model = load(shipped.folder, target, max_context=256)
    assert error_of_three_guesses(model, shipped, 170, 20) < 0.05


@slow
@pytest.mark.parametrize("form", ["plain", "shipped"])
def test_the_head_in_the_interpreter(tmp_path, load, form):
    few = {"hc_mult": 2, "sliding_window": 3, "num_experts_per_tok": 1, "n_routed_experts": 2, "o_groups": 1}
    if form == "shipped":
        narrow = {"compress_ratios": [0, 0], "num_attention_heads": 2, "head_dim": 64, "qk_rope_head_dim": 16}
        deepseek_v4.save_as_shipped(tmp_path, **SHIPPED | few | narrow)
    else:
        deepseek_v4.save(tmp_path, settings=TINY | LAYERS | few | {"layer_types": KINDS[:1] * 2, "hidden_size": 64})
    predictor = Predictor(tmp_path)
    model = load(tmp_path, "emulated h100", max_context=16)
    assert error_of_three_guesses(model, predictor, 7, 2) < (0.05 if form == "shipped" else 0.01)


@pytest.mark.parametrize("target", ["host", "h100"])
def test_guesses_in_batches_and_from_the_prefix_cache(predictor, load, target):
    model, prompts = load(predictor.folder, target, max_context=256), [tiny.tokens(3), tiny.tokens(125, 1)]
    options = {"max_tokens": 8, "prefix_cache": True}
    plain, made = together(model, prompts, speculate=False, **options), always_draft(model, 3)
    assert together(model, prompts, **options) == plain  # the head reads streams that were cached
    together(model, [[*prompts[1], *plain[1], 5]], **options)  # and then its own keys too
    assert model.engine.scheduler.totals.cached_tokens > 240
    assert {len(tokens) // 67 for tokens, guesses in made if len(guesses) == 3} == {0, 1, 2}
    for tokens, guesses in made:
        assert nearly_best(predictor.guesses(tokens, guesses), guesses)


def at_full_size(name, buckets, tp=1):
    planner = Planner([name], Lossy(), tp=tp)
    source, head = planner.read(published.located("DeepSeek-V4-Flash"), True, None)
    with planner.prepare(source, head, None, progress=False) as prepared:
        (compilation,) = planner.compilations(source, *prepared)
    for tokens in buckets:
        compilation.add_bucket(tokens)
    return compilation


@slow
@pytest.mark.parametrize("tp", [1, 8])
def test_what_the_published_head_costs(tp):
    compilation = at_full_size("h100", [1], tp)
    assert compilation.page_bytes // 128 == 6880 + 2 * (4 * 4096 + 512)
    assert compilation.page_bytes * compilation.state_pages < 16e6
    assert compilation.draft.entry["cost"] < 0.15


@slow
@pytest.mark.parametrize("tokens", [1, 16, 64, 256, 4096])
def test_the_published_head_compiles_for_an_h100(tokens):
    compilation = at_full_size("h100", [tokens])
    kernels = compilation.backend.compile(lambda *_: None)[0]
    own = [kernels[launch["kernel"]] for launch in compilation.draft.entry["buckets"][0]["launches"]]
    assert max(kernel["shared"] for kernel in own) <= compilation.target.shared_bytes
    assert [kernel["name"] for kernel in own].count("window_attention") == 2


def test_heads_that_are_refused_or_left_out(predictor, tmp_path, caplog):
    def read(head=True):
        return read_source(tmp_path, None, False, head=head)

    shutil.copytree(predictor.folder, tmp_path, dirs_exist_ok=True)
    assert not read(head=False).head
    assert "tensors of multi-token prediction" in caplog.text
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.1.enorm.weight": torch.ones(2)})
    assert read().head
    assert "1 tensors of further layers" in caplog.text
    settings = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"compress_ratios": [128, 4]}))
    with pytest.raises(BuildError, match=r"compress_ratios.*must be 0.*--draft none"):
        read()
    (tmp_path / "config.json").write_text(json.dumps(settings))
    edit_tensors(tmp_path, lambda tensors: {name: x for name, x in tensors.items() if name != "mtp.0.hnorm.weight"})
    with pytest.raises(BuildError, match=r"hnorm.*--draft none"):
        read()
