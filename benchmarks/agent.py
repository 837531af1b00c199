"""Agent workloads with speculation on and off. Run it on an idle machine.

    python benchmarks/agent.py ARTIFACT tools edit extract chat streams verify turns

`verify` and `turns` use token ids and depend on no acceptance, so they suit random weights. The rest need real ones.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product

import agent_workloads
from agent_workloads import WORDS, user
from measure import interleaved, report

import tsrun
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

PLAIN = {"temperature": 0, "ignore_eos": True, "speculate": False}


def timed(model, messages, options):
    """The reply, seconds to its first token, and seconds for each later token."""
    start, pieces, stamps = time.perf_counter(), [], []
    for piece in model.stream(messages, **{"temperature": 0} | options):
        pieces.append(piece)
        stamps.append(time.perf_counter())
    return tsrun.reply.join(pieces), stamps[0] - start, stamps[-1] - stamps[0]


def replies(name, given):
    """Both sides get the same requests in turn. Each round loads them afresh, so that no reply is remembered."""
    for language in given.languages:
        rates, drafted, accepted, same, count = {"on": [], "off": []}, 0, 0, 0, 0
        for seed in range(given.rounds):
            with tsrun.load(given.artifact) as on, tsrun.load(given.artifact, speculate=False) as off:
                workload, runs, reply = getattr(agent_workloads, name)(WORDS[language], off, seed), [], None
                with suppress(StopIteration):
                    while request := workload.send(reply):
                        runs.append([timed(model, *request) for model in (on, off)])
                        reply = runs[-1][1][0]
                totals = on.engine.scheduler.totals
            for side, results in zip(rates.values(), zip(*runs, strict=True), strict=True):
                side.append(sum(len(r.token_ids) - 1 for r, _, _ in results) / sum(rest for _, _, rest in results))
            drafted, accepted = drafted + totals.drafted_tokens, accepted + totals.accepted_tokens
            same, count = same + sum(a[0].token_ids == b[0].token_ids for a, b in runs), count + totals.generated_tokens
        report(f"{name}, {language}: tokens a second after the first", rates)
        print(f"  {count} tokens, {drafted} drafted, {accepted} accepted; {same} replies were the same on both sides")


def streams(given):
    def rate(speculate, words):
        with tsrun.load(given.artifact, speculate=speculate) as model:
            options = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}
            sequences = [model.request([user(question)], options).sequence for question in words["chats"]]
            start = time.perf_counter()
            for sequence in sequences:
                model.engine.add(sequence)
            return sum(len(list(model.engine.tokens(s))) for s in sequences) / (time.perf_counter() - start)

    for language in given.languages:
        cases = {name: partial(rate, name == "on", WORDS[language]) for name in ("on", "off")}
        report(f"8 streams of free chat, {language}: tokens a second", interleaved(cases, given.rounds))


def traces(given):
    """Prints transcripts for `tscompile draft`, from other seeds than the timed ones and with a short context."""

    def record(model, workload):
        reply, finished = None, {}
        with suppress(StopIteration):
            while request := workload.send(reply):
                messages, options = request
                reply = model.generate(messages, **{"temperature": 0} | options)
                line = {"messages": [*messages, reply.message], "tools": options.get("tools")}
                finished[messages[0]["content"]] = json.dumps(line, ensure_ascii=False)
        return finished.values()

    kinds = (partial(agent_workloads.tools, context=400), agent_workloads.extract)
    with tsrun.load(given.artifact, threads=given.threads) as model, ThreadPoolExecutor(12) as pool:
        cases = product(range(100, 100 + given.rounds), given.languages, kinds)
        for lines in pool.map(partial(record, model), (kind(WORDS[name], model, seed) for seed, name, kind in cases)):
            print(*lines, sep="\n", flush=True)


def verify(given):
    """Steps on the device, each waited for."""
    with tsrun.load(given.artifact) as model:
        device, page = model.engine.device, model.engine.pool.page_tokens
        model.generate([1] * (given.context + 64), max_tokens=1)

        def seconds(count):
            step = Step(page)
            step.add([1] * count, given.context, list(range((given.context + 64) // page + 1)))
            step.outputs = [Output(row, 0, Sampling(), 0) for row in range(count)]
            start = time.perf_counter()
            device.submit(step)()
            return time.perf_counter() - start

        cases = {f"{count} tokens": partial(seconds, count) for count in (8, 1, 2, 4, 6, 12, 16)}
        report(f"A step after {given.context} tokens, ms", interleaved(cases, 10 * given.rounds), 1e3)


def turns(given):
    with tsrun.load(given.artifact) as model:
        fresh = partial(random.choices, range(model.info["sampled_vocabulary"]))

        def seconds(warm):
            history = fresh(k=4096)
            if warm:
                model.generate(history, max_tokens=1)
            start = time.perf_counter()
            for _ in range(10):
                history += fresh(k=64)
                history += model.generate(history, max_tokens=32, **PLAIN).token_ids
            return time.perf_counter() - start

        cases = {"context cached": partial(seconds, True), "with its prefill": partial(seconds, False)}
        report("Ten turns of 64 new and 32 generated tokens on 4,096, s", interleaved(cases, given.rounds))


if __name__ == "__main__":
    cases = {name: partial(replies, name) for name in ("tools", "edit", "extract", "chat")}
    cases |= {case.__name__: case for case in (streams, traces, verify, turns)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--languages", nargs="+", choices=WORDS, default=list(WORDS))
    parser.add_argument("--context", type=int, default=1024, help="for `verify`; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--threads", type=int, help="for `traces`; default: one a core")
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name](arguments)
