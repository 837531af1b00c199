"""Times prefill and decode: whole tokens through the engine, sampling included."""

import random
import statistics
import time
from typing import Any

from tsrun.errors import RequestError
from tsrun.model import Model
from tsrun.request import Options


def _once(model: Model, prompts: list[list[int]], options: Options) -> tuple[float, float, int]:
    """Seconds until every sequence has a token, seconds from then to the end, and the tokens made in those."""
    start = time.perf_counter()
    sequences = [model.request(prompt, options).sequence for prompt in prompts]
    for sequence in sequences:
        model.engine.add(sequence)
    streams = [model.engine.tokens(sequence) for sequence in sequences]
    for stream in streams:
        next(stream)
    first, early = time.perf_counter(), sum(len(sequence.generated) for sequence in sequences)
    for stream in streams:
        for _ in stream:
            pass
    return first - start, time.perf_counter() - first, sum(len(sequence.generated) for sequence in sequences) - early


def _in_waves(model: Model, prompts: list[list[int]], options: Options) -> list[float]:
    """A batch that is larger than a step runs a part at a time."""
    most = model.engine.device.plan["max_sequences"]
    waves = [_once(model, prompts[start : start + most], options) for start in range(0, len(prompts), most)]
    return [sum(figures) for figures in zip(*waves, strict=True)]


def bench(model: Model, prompt_tokens: int, gen_tokens: int, batch: int, repeats: int) -> dict[str, Any]:
    """Medians of `repeats` runs on random prompts, after one run that warms the caches."""
    if min(prompt_tokens, gen_tokens, batch, repeats) < 1:
        raise RequestError("the numbers of tokens, the batch and the repeats must each be 1 or more.")
    if prompt_tokens + gen_tokens >= model.info["max_context"]:
        raise RequestError(f"the context holds {model.info['max_context']} tokens. Ask for fewer.")
    rng, ids = random.Random(0), range(model.info["sampled_vocabulary"])
    options = Options(max_tokens=gen_tokens + 1, temperature=0, ignore_eos=True, prefix_cache=False, speculate=False)
    runs = [
        _in_waves(model, [rng.choices(ids, k=prompt_tokens) for _ in range(batch)], options) for _ in range(repeats + 1)
    ][1:]
    prefill = statistics.median(seconds for seconds, _, _ in runs)
    rate = statistics.median(tokens / seconds for _, seconds, tokens in runs)
    return {
        "target": model.target,
        "batch": batch,
        "prompt_tokens": prompt_tokens,
        "gen_tokens": gen_tokens,
        "prefill_ms": prefill * 1e3,
        "prefill_tokens_per_s": batch * prompt_tokens / prefill,
        "decode_ms_per_token": batch / rate * 1e3,
        "decode_tokens_per_s": rate,
    }
