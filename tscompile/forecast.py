"""`--dry-run`: plans a build from its configuration alone, and says what the artifact would need."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tscompile.compilation import Compilation
from tscompile.driver import choose_targets
from tscompile.frontend import PathLike, read_source
from tscompile.ir.types import Weight
from tscompile.parallel import Parallel
from tscompile.passes.cost import CONTEXT
from tscompile.quant.options import Lossy
from tscompile.quant.store import Store
from tscompile.targets import Gpu, Provider
from tsrun.devices.base import KV_SHARE


@dataclass(frozen=True)
class Forecast:
    """Sizes are in bytes. Times are predictions of the cost model."""

    model: str
    parameters: int
    target: str
    ranks: int  # sizes are those of one
    memory: int  # the GPU's, or for a CPU this machine's
    weights: int
    activations: int
    kv_per_token: int
    state_per_sequence: int
    max_context: int
    decode_seconds: float
    prefill_tokens_per_second: float

    @property
    def cached_tokens(self) -> int:
        """That fit beside the model, for one sequence."""
        spare = (self.memory - self.weights - self.activations) * KV_SHARE - self.state_per_sequence
        return max(0, int(spare // self.kv_per_token))

    def __str__(self) -> str:
        fit = f"yes, with room for {self.cached_tokens:,} tokens" if self.cached_tokens else "no"
        rows = {
            "weights": f"{self.weights / 1e9:,.2f} GB",
            "activations": f"{self.activations / 1e9:,.2f} GB",
            "KV cache": f"{self.kv_per_token:,} bytes a token; "
            f"{self.kv_per_token * self.max_context / 1e9:,.2f} GB for the full context of {self.max_context:,}",
            "state": self.state_per_sequence and f"{self.state_per_sequence / 1e6:,.1f} MB a sequence",
            "fits": f"{fit} ({self.memory / 1e9:,.0f} GB of memory)",
            "decode": f"{self.decode_seconds * 1e3:,.2f} ms a token after {CONTEXT:,}, predicted",
            "prefill": f"{self.prefill_tokens_per_second:,.0f} tokens a second, predicted",
        }
        lines = (f"  {title:12} {value}" for title, value in rows.items() if value)
        place = f"{self.ranks} ranks of {self.target}" if self.ranks > 1 else self.target
        title = f"{self.model} on {place}: {self.parameters:,} parameters" + "; sizes are for each rank" * (
            self.ranks > 1
        )
        return "\n".join([title, *lines])


def forecast(
    model: PathLike,
    targets: Sequence[str] = ("host",),
    *,
    max_context: int | None = None,
    revision: str | None = None,
    tp: int = 1,
    expert_loads: PathLike | None = None,
    **lossy: Any,
) -> list[Forecast]:
    """One for each target. The options are those of `build`. No weights are downloaded or read."""
    parallel = Parallel(choose_targets(targets), tp, expert_loads)
    chosen, source = choose_targets(targets), read_source(model, max_context, True, revision)
    with closing(Store()) as store:
        prepared = parallel.apply(Lossy(**lossy).apply(source, store, progress=False))
    forecasts, context = [], source.info["max_context"]
    for target in chosen:
        compilation = Compilation(source, prepared, target)
        for tokens in (1, next((size for size in target.buckets if size >= context), target.buckets[-1])):
            compilation.add_bucket(tokens)
        graph, buckets = compilation.graph, compilation.buckets
        one, many = (sum(c["count"] * c["predicted_us"] for c in bucket["choices"]) / 1e6 for bucket in buckets)
        forecasts.append(
            Forecast(
                model=source.info["name"],
                parameters=source.info["parameters"],
                target=target.name,
                ranks=tp,
                memory=target.memory
                if isinstance(target, Gpu | Provider) and target.memory
                else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // tp,
                weights=sum(graph.type(name, Weight).bytes for name in graph.constants),
                activations=max(bucket["arena_bytes"] for bucket in buckets),
                kv_per_token=compilation.page_bytes // target.page_tokens,
                state_per_sequence=compilation.page_bytes * compilation.state_pages,
                max_context=context,
                decode_seconds=one,
                prefill_tokens_per_second=buckets[-1]["tokens"] / many,
            )
        )
    return forecasts
