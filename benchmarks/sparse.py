"""Sparse attention against exact, for two builds of one model.

    python benchmarks/sparse.py EXACT.tsa SPARSE.tsa speed kl retrieval --context 7000

`speed` uses token ids and suits random weights. The other two need real ones, and read the calibration corpus.
"""

import argparse
import random
import time
from functools import partial
from importlib.resources import files

import numpy as np
from measure import interleaved, prompt, report

import tsrun

GREEDY = {"temperature": 0, "ignore_eos": True}
NAMES = ["Alice", "Bob", "Carol", "David", "Erin", "Frank", "Grace", "Henry", "Irene", "Jack"]


def corpus(model, length):
    text = files("tscompile.quant").joinpath("calibration.txt").read_text("utf-8")
    return model.tokenizer.encode(text, add_special_tokens=False)[:length]


def speed(models, given):
    def seconds(model, ids):
        stamps = [time.perf_counter() for _ in model.stream(ids, max_tokens=65, **GREEDY)]
        return (stamps[64] - stamps[0]) / 64

    ids = prompt(given.context - 65)
    cases = {name: partial(seconds, model, ids) for name, model in models.items()}
    report(f"Decode at {given.context} tokens of context, ms", interleaved(cases, given.rounds), 1e3)


def kl(models, given):
    ids, positions = corpus(models["exact"], given.context), range(given.context - 128, given.context)
    exact, sparse = (model.logits(ids, positions, stepwise=True).astype(np.float64) for model in models.values())
    exact, sparse = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (exact, sparse))
    same = (exact.argmax(1) == sparse.argmax(1)).mean()
    divergence = (np.exp(exact) * (exact - sparse)).sum(1).mean()
    print(f"\nMean KL over the last 128 tokens: {divergence:.4f}; same top token {same:.0%}")


def retrieval(models, given):
    """Ten codes at even depths of one text. The prompt gives only the space, so every digit is decoded."""
    rng, found, encode = random.Random(0), dict.fromkeys(models, 0), models["exact"].tokenize
    for _ in range(given.rounds):
        ids, codes = corpus(models["exact"], given.context - 200), {name: rng.randint(10000, 99999) for name in NAMES}
        for depth, name in enumerate(rng.sample(NAMES, len(NAMES))):
            at = (2 * depth + 1) * len(ids) // (2 * len(NAMES) + 1)
            ids[at:at] = encode(f"\nThe secret code of {name} is {codes[name]}.\n")
        for name, code in codes.items():
            for side, model in models.items():
                reply = model.generate(ids + encode(f"\nThe secret code of {name} is"), max_tokens=6, **GREEDY)
                found[side] += str(code) in reply.text
    print(f"\nCodes found, of {len(NAMES) * given.rounds}:", found)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (speed, kl, retrieval)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exact")
    parser.add_argument("sparse")
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--context", type=int, default=7000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--threads", type=int, help="for a CPU target; default: one a core")
    arguments = parser.parse_args()
    load = partial(tsrun.load, threads=arguments.threads, speculate=False)
    with load(arguments.exact) as exact, load(arguments.sparse) as sparse:
        for name in arguments.cases:
            cases[name]({"exact": exact, "sparse": sparse}, arguments)
