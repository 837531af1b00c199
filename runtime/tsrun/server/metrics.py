"""The server's measurements. prometheus_client is imported at the first scrape, as that would slow the start."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from tsrun.engine import Engine

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Latencies:
    def __init__(self) -> None:
        self.counts, self.seconds = [0] * (len(BOUNDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.first_token, self.inter_token = Latencies(), Latencies()
        self.outcomes: Counter[str] = Counter()

    def collect(self) -> Iterator[Any]:
        from prometheus_client import ProcessCollector
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        engine, pool, totals = self._engine, self._engine.pool, self._engine.scheduler.totals
        for name, meaning, latencies in (
            ("time_to_first_token_seconds", "From a request's arrival to its first token.", self.first_token),
            ("inter_token_seconds", "Between the tokens of a reply.", self.inter_token),
        ):
            buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(latencies.counts), strict=True))
            yield HistogramMetricFamily(f"tsrun_{name}", meaning, buckets, latencies.seconds)
        for name, meaning, value in (
            ("requests_running", "Requests in the batch.", len(engine.scheduler.running)),
            ("requests_waiting", "Requests in the queue.", len(engine.scheduler.waiting) + len(engine.arrived)),
            ("kv_pages_capacity", "KV pages that the device can hold.", pool.capacity),
            ("kv_pages_used", "KV pages that running requests hold.", pool.held),
            ("kv_pages_cached", "KV pages on the device that only the prefix cache holds.", len(pool.idle)),
            ("kv_pages_on_host", "KV pages evicted to host memory.", len(pool.on_host)),
        ):
            yield GaugeMetricFamily(f"tsrun_{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Tokens of the prompts that have started.", totals.prompt_tokens),
            ("cached_tokens", "Prompt tokens that the prefix cache supplied.", totals.cached_tokens),
            ("generated_tokens", "Tokens generated.", totals.generated_tokens),
            ("drafted_tokens", "Guessed tokens that steps verified.", totals.drafted_tokens),
            ("accepted_tokens", "Guessed tokens that were right.", totals.accepted_tokens),
            ("preemptions", "Times that a request gave up its pages, to resume later.", totals.preemptions),
        ):
            yield CounterMetricFamily(f"tsrun_{name}", meaning, value)
        requests = CounterMetricFamily("tsrun_requests", "Requests, by how they ended.", labels=["outcome"])
        for outcome, count in self.outcomes.items():
            requests.add_metric([outcome], count)
        yield requests
        yield from ProcessCollector(registry=None).collect()

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)
