"""Prefix caching, preemption and host-side sampling on real kernels."""

import asyncio

import numpy as np
import pytest
import tiny
import torch

import tsrun
from tsrun.model import Model

GREEDY = {"temperature": 0, "ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5}


@pytest.fixture
def small(checkpoint, artifact, load):
    """Loads the tiny model with memory for a number of pages."""

    def with_pages(target, pages):
        device = load(checkpoint("qwen3"), target).engine.device
        memory = device.weight_bytes + device.arena_bytes + pages * device.plan["page_bytes"]
        return tsrun.load(artifact(checkpoint("qwen3"), target), max_memory=memory), device.plan["page_tokens"]

    return with_pages


def assert_greedy(model: Model, prompt, generated, repetition_penalty=1, frequency_penalty=0):
    logits = model.logits(prompt + generated[:-1], range(len(prompt) - 1, len(prompt) + len(generated) - 1))
    for index, (row, token) in enumerate(zip(logits, generated, strict=True)):
        seen = prompt + generated[:index]
        row[seen] = np.where(row[seen] > 0, row[seen] / repetition_penalty, row[seen] * repetition_penalty)
        row -= frequency_penalty * np.bincount(generated[:index], minlength=len(row))
        assert row.max() - row[token] < 0.02


@pytest.mark.parametrize("target", ["host", "h100"])
def test_cached_prompts_give_greedy_output(checkpoint, load, target):
    model, prompt = load(checkpoint("qwen3"), target), tiny.tokens(300)
    first = model.generate(prompt, max_tokens=20, **GREEDY)
    assert first.usage == (300, 0, 20)
    for later, cached in ((prompt, 299), ([*prompt, *first.token_ids, 5], 319), ([*prompt[:200], 300, 300], 200)):
        result = model.generate(later, max_tokens=20, **GREEDY)
        assert result.usage.cached_tokens == cached
        assert_greedy(model, later, result.token_ids)
    assert model.generate(prompt, max_tokens=1, prefix_cache=False).usage.cached_tokens == 0


@pytest.mark.parametrize("target", ["host", "h100"])
def test_preempted_requests_resume(small, target):
    model, page = small(target, 6)
    prompts = [tiny.tokens(page // 2, seed) for seed in range(6)]

    async def together():  # every other one samples on the host
        options = [{"logprobs": 0 if index % 2 else None} | GREEDY | PENALTIES for index in range(6)]
        requests = (model.agenerate(p, max_tokens=3 * page, **o) for p, o in zip(prompts, options, strict=True))
        return await asyncio.gather(*requests)

    with model:
        for prompt, result in zip(prompts, asyncio.run(together()), strict=True):
            assert len(result.token_ids) == 3 * page
            assert_greedy(model, prompt, result.token_ids, **PENALTIES)
        assert model.engine.scheduler.totals.preemptions > 0
        assert model.engine.pool.held == 0
        with pytest.raises(tsrun.ContextError, match=f"length is {6 * page} tokens.*more memory"):
            model.generate([1] * (6 * page + 1))


@pytest.mark.parametrize("target", [pytest.param("emulated", marks=pytest.mark.slow), "h100"])
def test_evicted_gpu_pages_come_back(checkpoint, load, target):
    model, prompt = load(checkpoint("qwen3"), target, max_context=256), tiny.tokens(4)
    model.engine.pool.capacity = 1
    for other in (prompt, [7]):
        model.generate(other, max_tokens=1)
    model.engine.pool.capacity = 2
    assert [node.key for node in model.engine.pool.on_host] == [tuple(prompt)]
    result = model.generate([*prompt, 9], max_tokens=2, logprobs=0, **GREEDY)
    assert result.usage.cached_tokens == 4
    expected = torch.tensor(model.logits([*prompt, 9, result.token_ids[0]], [4, 5])).log_softmax(1).max(1).values
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected.tolist(), abs=0.02)


@pytest.mark.parametrize("target", ["host", "h100"])
def test_logprobs_are_the_models_own(checkpoint, load, target):
    model, prompt = load(checkpoint("qwen3"), target), tiny.tokens(5)
    result = model.generate(prompt, max_tokens=6, logprobs=3, temperature=0.5, logit_bias={17: 100}, **PENALTIES)
    assert result.token_ids == [17] * 6
    expected = torch.tensor(model.logits(prompt + result.token_ids)[4:-1]).log_softmax(1)
    for entry, row in zip(result.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[17].item(), abs=0.03)
        assert [value for _, value in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=0.03)


def test_cancelling_a_task_or_closing_the_model_ends_a_request(checkpoint, load):
    model = load(checkpoint("qwen3"))

    async def scenario():
        reply = model.request([1], GREEDY)
        pieces = model.apieces(reply)
        await anext(pieces)
        await pieces.aclose()
        assert len((await model.agenerate([2], max_tokens=3, **GREEDY)).token_ids) == 3
        assert reply.sequence.finish_reason == "cancelled"
        running = model.astream([1], **GREEDY)
        await anext(running)
        model.close()
        for stream in (running, model.astream([1])):
            with pytest.raises(tsrun.RequestError, match="closed"):
                _ = [piece async for piece in stream]

    asyncio.run(asyncio.wait_for(scenario(), 30))


def test_a_request_that_is_alone_starts_on_the_event_loop(checkpoint, load):
    model = load(checkpoint("qwen3"))
    model.engine.device.depth = 2  # as on a GPU

    async def tokens(length, count):
        reply = model.request(tiny.tokens(length), {"max_tokens": count, **GREEDY})
        return [token async for piece in model.apieces(reply, alone=True) for token in piece.token_ids]

    for length, count in ((5, 1), (5, 6), (1100, 3)):
        generated = asyncio.run(asyncio.wait_for(tokens(length, count), 30))
        assert len(generated) == count
        assert_greedy(model, tiny.tokens(length), generated)
    assert model.engine.pool.held == 0


def test_too_little_memory_is_refused(checkpoint, artifact):
    with pytest.raises(tsrun.RequestError, match="no room for a KV cache"):
        tsrun.load(artifact(checkpoint("qwen3")), max_memory=1000)
