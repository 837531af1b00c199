"""Both samplers against the distribution that transformers' logits processors give."""

import numpy as np
import pytest
import tiny
import torch
import transformers

from tsrun.devices import host_sampler
from tsrun.sampling import FAILED, Sampling
from tsrun.step import Output, Step

VOCABULARY = 9001
SETTINGS = [
    Sampling(0.2),
    Sampling(1.0, top_k=5),
    Sampling(0.3, top_k=200),
    Sampling(0.2, top_p=0.6),
    Sampling(0.5, min_p=0.2),
    Sampling(0.7, top_k=20, top_p=0.8, min_p=0.05),
    Sampling(1.0, top_p=0.0),
    Sampling(0.2, top_k=30, repetition_penalty=1.5, presence_penalty=0.4, frequency_penalty=0.3),
]


def expected_probabilities(logits, how, prompt, generated=()):
    scores, history = torch.tensor(logits)[None], torch.tensor([[*prompt, *generated]])
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(how.repetition_penalty))(history, scores)
    counts = torch.bincount(torch.tensor(generated, dtype=torch.long), minlength=len(logits))
    scores = (scores - how.frequency_penalty * counts - how.presence_penalty * (counts > 0)) / (how.temperature or 1)
    if how.top_k:
        scores = transformers.TopKLogitsWarper(how.top_k)(history, scores)
    scores = transformers.MinPLogitsWarper(how.min_p)(
        history, transformers.TopPLogitsWarper(how.top_p)(history, scores)
    )
    return scores[0].softmax(0).numpy()


def assert_drawn_from(draws, probabilities):
    assert probabilities[draws].min() > 0
    order = np.argsort(-probabilities)
    observed = np.bincount(draws, minlength=len(probabilities))[order].cumsum() / len(draws)
    assert np.abs(observed - probabilities[order].cumsum()).max() < 1.95 / len(draws) ** 0.5  # Kolmogorov, p = 0.001


@pytest.mark.parametrize("target", ["host", "emulated", "h100"])
def test_draws_follow_the_distribution(checkpoint, load, target):
    folder = checkpoint("qwen3", vocab_size=VOCABULARY, num_hidden_layers=1)
    model, rng = load(folder, target, max_context=64), np.random.default_rng(0)
    device, prompt = model.engine.device, tiny.tokens(2)
    logits = model.logits(prompt)[-1]
    favourites, rows = np.argsort(-logits)[:3].tolist(), 16 if target == "emulated" else 64
    for how in SETTINGS:
        draws = []
        for _ in range(1 if target == "emulated" else 40):
            step = Step(device.plan["page_tokens"])
            for seat in range(rows // 2):
                row = step.add(prompt, 0, [0])
                step.outputs.append(Output(row + 1, seat, how, int(rng.integers(2**31))))
                device.reset_seen(seat, favourites)
            draws += device.submit(step)()
        assert_drawn_from(draws, expected_probabilities(logits, how, favourites))


@pytest.mark.parametrize("target", ["host", "emulated", "h100"])
def test_greedy_generation_with_penalties(checkpoint, load, target):
    model = load(checkpoint("qwen3"), target, max_context=256)
    settings = {"repetition_penalty": 0.5, "presence_penalty": -0.5, "frequency_penalty": 1.5}
    prompt, count = tiny.tokens(3), 4 if target == "emulated" else 40
    generated = model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True, **settings).token_ids
    logits = model.logits(prompt + generated)[len(prompt) - 1 :]
    for index, token in enumerate(generated):
        probabilities = expected_probabilities(logits[index], Sampling(**settings), prompt, generated[:index])
        assert probabilities[token] > 0.97 * probabilities.max()


@pytest.mark.parametrize("size", [5, 1024, 9001])
def test_leaders_are_the_greatest_and_their_ties(size):
    rng = np.random.default_rng(size)
    for count in (1, 5, min(size, 512), min(size, 513)):
        for allowed in (1.0, 0.001):
            logits = np.where(rng.random(size) < allowed, rng.normal(size=size).round(1), -np.inf).astype(np.float32)
            expected = np.flatnonzero(logits >= np.sort(logits)[-count])
            np.testing.assert_array_equal(host_sampler.leaders(logits, count), expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail(bad):
    assert host_sampler.sample(np.array([1, bad, 3], np.float32), Sampling(1.0), 0) == FAILED
