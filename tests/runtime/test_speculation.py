"""Verifying drafts on real kernels, and the drafts that need no model."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import tiny

import tsrun
from tsrun.sampling import Sampling
from tsrun.scheduler import Sequence
from tsrun.speculation import suffixes
from tsrun.speculation.planner import Proposal, Speculator
from tsrun.speculation.rates import CostCurve, HitRates
from tsrun.step import Output, Step

PENALTIES = {"repetition_penalty": 0.7, "frequency_penalty": 0.9, "presence_penalty": -0.4}


def guess_with(model, guess):
    """Makes every step verify `guess(sequence)`, whatever that costs."""

    def propose(streams, room):
        drafts = {s: guess(s)[: max(0, s.max_tokens - s.requested - 1)] for s in streams if s.speculate}
        return Proposal({sequence: draft for sequence, draft in drafts.items() if draft})

    model.engine.speculator.propose = propose
    return model.engine.scheduler.totals


def together(model, prompts, **options):
    sequences = [model.request(prompt, options | {"ignore_eos": True}).sequence for prompt in prompts]
    for sequence in sequences:
        model.engine.add(sequence)
    return [list(model.engine.tokens(sequence)) for sequence in sequences]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        *itertools.product(
            ["host", "h100"],
            [
                {},
                PENALTIES,
                {"temperature": 0.3, "top_k": 9, "seed": 1} | PENALTIES,
                {"logit_bias": {5: 1}} | PENALTIES,
            ],
        ),
        pytest.param("emulated", PENALTIES, marks=pytest.mark.slow),
    ],
)
def test_output_does_not_depend_on_the_drafts(checkpoint, load, target, options):
    model, count = load(checkpoint("qwen3"), target, max_context=256), 7 if target == "emulated" else 24
    prompts = [tiny.tokens(3), tiny.tokens(2 if target == "emulated" else 120, 1)]  # the second crosses a page
    options = {"max_tokens": count, "temperature": 0, "prefix_cache": False} | options
    plain = together(model, prompts, speculate=False, **options)

    def guess(sequence):
        reply = plain[prompts.index(sequence.prompt)]
        return [reply[at] if at % 5 != 3 else reply[0] for at in range(count)][len(sequence.generated) :][:4]

    totals = guess_with(model, guess)
    assert together(model, prompts, speculate=True, **options) == plain
    assert 0 < totals.accepted_tokens < totals.drafted_tokens
    assert model.engine.pool.held == 0


def test_the_gpu_sampler_counts_only_accepted_drafts(checkpoint, load):
    host, device = (load(checkpoint("qwen3"), target, max_context=256) for target in ("host", "emulated"))
    device, prompt, how = device.engine.device, tiny.tokens(2), {"repetition_penalty": 0.1, "frequency_penalty": 30}
    reply = host.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True, **how).token_ids
    step = Step(device.plan["page_tokens"])
    step.add([*prompt, *reply[:2], 0, 0], 0, [0])
    step.outputs = [Output(row, 1, Sampling(**how), 0) for row in range(1, 6)]
    device.commit_pages(1)
    device.reset_seen(1, prompt)
    assert device.submit(step)()[:3] == reply
    seen = device.driver.read(device.addresses["seen"] + 4 * device.vocabulary, 4 * device.vocabulary)
    assert seen == device.seen_in(prompt, reply).tobytes()


@pytest.mark.parametrize("target", ["host", "h100"])
def test_sampled_output_keeps_the_distribution(checkpoint, load, target):
    model, prompt = load(checkpoint("qwen3"), target, max_context=256), tiny.tokens(3)
    expected = {(): 1.0}
    for _ in range(4):
        shorter, expected = expected, {}
        for reply, chance in shorter.items():
            logits = model.logits([*prompt, *reply])[-1]
            best = np.argsort(-logits)[:2]
            weights = np.exp(logits[best] / 0.5)
            expected |= {(*reply, int(t)): chance * w for t, w in zip(best, weights / weights.sum(), strict=True)}
    totals = guess_with(
        model,
        lambda s: next(list(r[len(s.generated) :]) for r in expected if list(r[: len(s.generated)]) == s.generated),
    )
    options = {"max_tokens": 4, "temperature": 0.5, "top_k": 2, "ignore_eos": True, "speculate": True}
    replies = [tuple(model.generate(prompt, seed=seed, **options).token_ids) for seed in range(1200)]
    assert set(replies) <= set(expected)
    assert 500 < totals.accepted_tokens < totals.drafted_tokens - 500
    assert sum((replies.count(r) - 1200 * p) ** 2 / (1200 * p) for r, p in expected.items()) < 37.7  # chi², p = 0.001


def test_an_artifact_of_the_first_release_verifies_drafts():
    with tsrun.load(Path(__file__).parents[1] / "fixtures/format-1/avx2.tsa") as model:
        (plain,) = together(model, [[1, 2]], max_tokens=9, temperature=0, speculate=False)
        totals = guess_with(model, lambda sequence: plain[len(sequence.generated) :])
        assert together(model, [[1, 2]], max_tokens=9, temperature=0) == [plain]
        assert totals.accepted_tokens == 7


def test_a_real_model_copies_and_follows_a_grammar_in_fewer_steps(smol, artifact):
    text = "The quick brown fox jumps over the lazy dog, and then it runs back to the forest to sleep."
    chat = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]
    with tsrun.load(artifact(smol), prefix_cache=False) as model:
        totals = model.engine.scheduler.totals
        for options in ({"max_tokens": 20}, {"regex": "Seven silver swans swam (north|south) over a quiet lake"}):
            before = totals.accepted_tokens
            plain = model.generate(chat, speculate=False, logprobs=0, **options)
            model.generate(chat, temperature=0.1, seed=1, **options)
            assert totals.accepted_tokens == before
            drafted = model.generate(chat, logprobs=0, **options)
            assert drafted.token_ids == plain.token_ids
            assert [e.logprob for e in drafted.logprobs] == pytest.approx([e.logprob for e in plain.logprobs], abs=0.3)
            assert totals.accepted_tokens - before >= len(plain.token_ids) // 2


def test_a_cursor_copies_from_the_longest_match():
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices([0, 7, 0xD800, 200_000], k=rng.randint(2, 19))
        cursor = suffixes.Cursor("", tokens[:1], HitRates(suffixes.PRIOR))
        cursor.follow(tokens)
        matches = [
            (length, tokens[end])
            for end in range(1, len(tokens))
            for length in range(1, end + 1)
            if tokens[end - length : end] == tokens[-length:]
        ]
        draft, _ = cursor.draft([], 1, 0)
        assert (max(matches)[0], *draft) in matches if matches else not draft


def stream(tokens, **options):
    return Sequence(tokens, 100, **{"speculate": True, "generated": tokens[-1:], "requested": 1} | options)


def test_drafts_adapt_to_acceptance_load_and_cost():
    speculator, passage = Speculator((0.1, 0.1)), list(range(40))
    sure, unsure = stream([*passage, *passage[:20]]), stream([*passage, 3, 4])
    assert speculator.propose([sure], 63).drafts[sure][:6] == passage[20:26]
    assert len(speculator.propose([unsure], 63).drafts[unsure]) <= 2
    assert speculator.propose([unsure, sure], 3).drafts == {sure: passage[20:23]}
    assert not speculator.propose([sure] * 17, 47).drafts
    for start in range(7, 39, 3):
        unsure.tokens += passage[start : start + 2]
        drafts = speculator.propose([unsure], 63).drafts
    assert not drafts
    lengths = []
    for _ in range(300):  # on a machine where no draft pays
        lengths.append(len(speculator.propose([sure], 63).drafts.get(sure, [])))
        speculator.observe(1, lengths[-1], 1 + 2 * lengths[-1])
    assert lengths[0] > 0
    assert lengths[100:].count(0) >= 197


def test_a_cost_curve_is_learnt_through_interruptions():
    rng, curve = random.Random(0), CostCurve(0.3, 0.01)
    for drafted in rng.choices([1, 3, 7, 15], k=400):
        curve.observe(drafted, (1 + 0.1 * drafted) * (5 if rng.random() < 0.03 else 1))
    assert [curve(drafted) for drafted in (0, 3, 15)] == pytest.approx([1, 1.3, 2.5], rel=0.1)


def test_replies_are_shared_only_with_the_prefix_cache():
    for wrote, reads in itertools.product([True, False], repeat=2):
        speculator, reader = Speculator((0.1, 0.01)), stream(list(range(12)), prefix_cache=reads)
        speculator.remember(stream([99], generated=list(range(15)), prefix_cache=wrote))
        assert speculator.propose([reader], 63).drafts == ({reader: [12, 13, 14]} if wrote and reads else {})
