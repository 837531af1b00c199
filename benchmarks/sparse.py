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
DEPTHS, LEAD = 10, "\nThe secret code of the vault is"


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
    """One code in the text, at each of ten depths. The prompt's step gives only a space, so every digit is decoded."""
    rng, found, encode = random.Random(0), dict.fromkeys(models, 0), models["exact"].tokenize
    text = corpus(models["exact"], given.context - 50)
    for depth in range(1, 2 * DEPTHS, 2):
        code, at = rng.randint(10000, 99999), depth * len(text) // (2 * DEPTHS)
        ids = text[:at] + encode(f"{LEAD} {code}.\n") + text[at:] + encode(LEAD)
        for side, model in models.items():
            found[side] += str(code) in model.generate(ids, max_tokens=6, **GREEDY).text
    print(f"\nCodes found, of {DEPTHS}:", found)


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
