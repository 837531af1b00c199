"""Replicas on a local Ray cluster: how soon a new one answers, or the cache's hit rate. Needs bubblewrap."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import cluster, converse, deploy, enter_sandbox, hit_rate, post, replicas, wait_until

REPLICAS, CONVERSATIONS, TURNS, CLIENTS = 4, 16, 6, 4
WORDS = Path(__file__).with_name("texts").joinpath("english.txt").read_text("utf-8").split()


def start(model):
    """With no replica running, so it includes the autoscaler's decision."""
    deploy(**model, min_replicas=0, idle_seconds=1)
    seconds = []
    for _ in range(3):
        wait_until(lambda: not replicas())
        begun = time.perf_counter()
        assert post({"model": "m", "prompt": "Hello", "max_tokens": 1}, "/v1/completions").status == 200
        seconds.append(time.perf_counter() - begun)
    print(f"a new replica answers in {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


def hits(model):
    def talk(seed):
        rng = random.Random(seed)
        questions = [" ".join(rng.choices(WORDS, k=80)) for _ in range(TURNS)]
        return list(converse("m", " ".join(WORDS[:100]), questions, 16))

    for routing in ("prefix", "round_robin"):
        deploy(**model, min_replicas=REPLICAS, routing=routing)
        with ThreadPoolExecutor(CLIENTS) as pool:
            talks = list(pool.map(talk, range(CONVERSATIONS)))
        usages = [usage for turns in talks for usage in turns]
        computed = sum(usage["prompt_tokens"] for usage in usages) * (1 - hit_rate(usages))
        print(f"{routing}: {hit_rate(usages):.1%} of prompt tokens cached, {computed:,.0f} computed")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("artifact")
parser.add_argument("name", choices=["start", "hits"])
given = parser.parse_args()
enter_sandbox()
with cluster(cpus=REPLICAS):
    {"start": start, "hits": hits}[given.name]({"artifact": given.artifact, "model_name": "m"})
