"""Recurrent state on real kernels: snapshots, drafts that are undone, and pages that held a state before."""

import pytest
import tiny
import torch

import tsrun
from tscompile.source_model import reference_logits
from tsrun.sampling import Sampling
from tsrun.speculation.planner import Proposal
from tsrun.step import Output, Step

GREEDY = {"temperature": 0, "ignore_eos": True}


def assert_greedy(folder, prompt, generated):
    logits = reference_logits(folder, prompt + generated)[len(prompt) - 1 : -1]
    assert (logits.amax(1) - logits[range(len(logits)), generated]).max() < 0.02


@pytest.mark.parametrize("target", ["host", "emulated", "h100"])
def test_a_step_saves_states_within_its_chunks(checkpoint, load, target):
    folder, ids = checkpoint("qwen3_5"), tiny.tokens(60)
    device = load(folder, target, max_context=256).engine.device
    size, expected = device.state_pages, reference_logits(folder, ids)
    device.commit_pages(4 + 4 * size)

    def check(*sequences):
        """A sequence is its page, then (position, state) pairs."""
        step = Step(device.plan["page_tokens"])
        for page, *stops in sequences:
            start, end = stops[0][0], stops[-1][0]
            states = [(position, [4 + state + 4 * page for page in range(size)]) for position, state in stops]
            step.add(ids[start:end], start, [page], states)
            step.outputs.append(Output(len(step.tokens) - 1, 0, Sampling(), 0))
        wanted = expected[[stops[-1][0] - 1 for stops in sequences]]
        assert tiny.error(device.logits(step), wanted) < (6e-3 if target == "h100" else 2e-5)

    check((1, (0, 3), (1, 3)), (0, (0, 0), (19, 1), (21, 2), (40, 0)))
    for page in (2, 3):
        device.copy_page(0, page)
    check((0, (40, 0), (41, 0)), (2, (19, 1), (21, 1)), (3, (21, 2), (26, 2)), (1, (1, 3), (3, 3)))


@pytest.mark.parametrize("target", ["host", "h100"])
def test_prompts_resume_from_snapshots(checkpoint, load, target):
    folder, prompt = checkpoint("qwen3_5"), tiny.tokens(300)
    model = load(folder, target)
    first = model.generate(prompt, max_tokens=20, **GREEDY).token_ids
    cases = [
        (prompt, 292),
        ([*prompt, *first, 5], 319),  # the next turn
        ([*prompt[:-4], *first], 292),  # the same, with the opening of a think block taken out
        ([*prompt[:200], 300], 172),
        ([*prompt[:100], *[300] * 30], 0),
        ([*prompt[:100], *[299] * 30], 100),  # the last one saved a snapshot where it diverged
    ]
    for later, cached in cases:
        result = model.generate(later, max_tokens=8, **GREEDY)
        assert result.usage.cached_tokens == cached
        assert_greedy(folder, later, result.token_ids)
    assert model.generate(prompt, max_tokens=1, prefix_cache=False).usage.cached_tokens == 0


@pytest.mark.parametrize("target", ["host", "h100"])
def test_wrong_drafts_are_undone(checkpoint, load, target):
    model, prompt = load(checkpoint("qwen3_5"), target), tiny.tokens(110)
    plain = model.generate(prompt, max_tokens=40, speculate=False, **GREEDY).token_ids
    guesses = [300 if at % 7 in (2, 3) else token for at, token in enumerate(plain)][:-1]
    model.engine.speculator.propose = lambda streams, room: Proposal(
        {stream: draft for stream in streams if (draft := guesses[stream.requested :][:4])}
    )
    assert model.generate(prompt, max_tokens=40, speculate=True, **GREEDY).token_ids == plain
    totals = model.engine.scheduler.totals
    assert 0 < totals.accepted_tokens < totals.drafted_tokens


def test_states_count_against_the_memory_limit(checkpoint, artifact, load):
    folder = checkpoint("qwen3_5", dtype=torch.bfloat16)  # in which the bits of a state may read as NaN
    device = load(folder).engine.device
    with pytest.raises(tsrun.RequestError, match="no room for a KV cache"):
        tsrun.load(artifact(folder), max_memory=device.least_bytes - 1)
    with tsrun.load(artifact(folder), max_memory=device.least_bytes + 3 * device.plan["page_bytes"]) as model:
        assert model.context == 4 * device.plan["page_tokens"]
        for length in (20, 200, 9, 130):
            assert len(model.generate(tiny.tokens(length, length), max_tokens=5, **GREEDY).token_ids) == 5
        assert len(model.generate([1], **GREEDY).token_ids) == model.context - 1
        assert model.engine.pool.held == 0
