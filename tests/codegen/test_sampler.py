"""Both samplers against the distribution that transformers' logits processors give."""

import itertools

import numpy as np
import pytest
import tiny
import torch
import transformers

from tsrun.devices import host_sampler
from tsrun.sampling import FAILED, Sampling
from tsrun.step import Guide, Output, Step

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


@pytest.mark.parametrize("target", ["host", pytest.param("emulated", marks=pytest.mark.slow), "h100"])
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


def mask_of(allowed):
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").tobytes()


@pytest.mark.parametrize("target", ["emulated", "h100"])
def test_guides_mask_the_draws_and_report_the_models_logprobs(checkpoint, load, target):
    """The logits are written over the model's, to have ties within a chunk and across chunks."""
    model = load(checkpoint("qwen3", vocab_size=VOCABULARY, num_hidden_layers=1), target, max_context=64)
    device, rng = model.engine.device, np.random.default_rng(0)
    logits = rng.normal(size=VOCABULARY).astype(np.float32)
    logits[[3, 5, 700, VOCABULARY - 1]], logits[[4, 8000]] = 6, 5
    exact, ranked = torch.tensor(logits).log_softmax(0).numpy(), np.argsort(-logits, kind="stable").tolist()
    half, few, none = rng.random(VOCABULARY) < 0.5, np.isin(range(VOCABULARY), [5, 31, 32, 9000]), logits > 9
    lifted = Sampling(repetition_penalty=0.1, frequency_penalty=1)

    def sample(cases, values=logits):
        step = Step(device.plan["page_tokens"])
        step.add([1] * len(cases), 0, [0])
        for seat, (how, _) in enumerate(cases):
            step.outputs.append(Output(seat, seat, how, int(rng.integers(2**31))))
            device.reset_seen(seat, [5, 8000])
        device.commit_pages(1)
        device.forward(step)
        bucket = device.bucket_for(step)
        for row in range(len(cases)):
            offset = bucket["logits_offset"] + 4 * row * bucket["logits_stride"]
            device.driver.write(device.addresses["arena"] + offset, values.tobytes())
        return device.sample([guide for _, guide in cases])()

    plain, penalised, masked, drawn, best, stuck = sample(
        [
            (Sampling(), Guide()),
            (lifted, Guide(mask_of(~few), 20)),
            (Sampling(), Guide(mask_of(logits < 0), 0)),
            (Sampling(100.0, top_k=20, top_p=0.9), Guide(mask_of(few), 3)),
            (Sampling(100.0, top_k=1), Guide(mask_of(few))),
            (Sampling(1.0, top_k=20, top_p=0.9), Guide(mask_of(none))),
        ]
    )
    assert (plain.token_id, penalised.token_id, masked.token_id) == (3, 8000, ranked[(logits >= 0).sum()])
    assert few[drawn.token_id]
    assert best.token_id == 5
    assert 0 <= stuck.token_id < VOCABULARY
    for found, top in ((penalised, 20), (masked, 0), (drawn, 3)):
        assert found.logprob == pytest.approx(exact[found.token_id], abs=1e-5)
        assert found.top == [(token, pytest.approx(exact[token], abs=1e-5)) for token in ranked[:top]]
    (failed,) = sample([(Sampling(), Guide(mask_of(~few), 20))], np.where(few, np.float32("nan"), logits))
    assert failed.token_id == FAILED
    for how, allowed in itertools.product(SETTINGS * (target == "h100"), (half, few)):
        values, cases = rng.normal(size=VOCABULARY).astype(np.float32), [(how, Guide(mask_of(allowed)))] * 64
        draws = [found.token_id for _ in range(20) for found in sample(cases, values)]
        assert_drawn_from(draws, expected_probabilities(np.where(allowed, values, -np.inf), how, [5, 8000]))


@pytest.mark.parametrize("target", ["host", pytest.param("emulated", marks=pytest.mark.slow), "h100"])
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
