"""`--dry-run`: plans a build from its configuration alone, and says what the artifact would need."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from tscompile.compilation import Compilation
from tscompile.frontend import PathLike, Source
from tscompile.ir.types import Weight
from tscompile.passes.cost import CONTEXT
from tscompile.planning import Planner
from tscompile.quant.options import Lossy
from tscompile.targets import Gpu, Provider
from tsrun.devices.base import KV_SHARE
from tsrun.devices.quota import memory_bytes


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
        title = f"{self.model} on {place}: {self.parameters:,} parameters"
        return "\n".join([title + "; sizes are for each rank" * (self.ranks > 1), *lines])


def _forecast(source: Source, compilation: Compilation, ranks: int) -> Forecast:
    target, context = compilation.target, source.info["max_context"]
    for tokens in (1, next((size for size in target.buckets if size >= context), target.buckets[-1])):
        compilation.add_bucket(tokens)
    graph, buckets = compilation.weighted, compilation.buckets
    one, many = (sum(c["count"] * c["predicted_us"] for c in bucket["choices"]) / 1e6 for bucket in buckets)
    own_memory = target.memory if isinstance(target, Gpu | Provider) else 0
    return Forecast(
        model=source.info["name"],
        parameters=source.info["parameters"],
        target=target.name,
        ranks=ranks,
        memory=own_memory or memory_bytes() // ranks,
        weights=sum(graph.type(name, Weight).bytes for name in graph.constants),
        activations=max(bucket["arena_bytes"] for bucket in buckets),
        kv_per_token=compilation.page_bytes // target.page_tokens,
        state_per_sequence=compilation.page_bytes * compilation.state_pages,
        max_context=context,
        decode_seconds=one,
        prefill_tokens_per_second=buckets[-1]["tokens"] / many,
    )


def forecast(
    model: PathLike, targets: Sequence[str] = ("host",), *, revision: str | None = None, **options: Any
) -> list[Forecast]:
    """One for each target. The options are those of `build`. No weights are downloaded or read."""
    lossy = Lossy(**{field.name: options.pop(field.name) for field in fields(Lossy) if field.name in options})
    planner = Planner(targets, lossy, **options)
    source, drafter = planner.read(model, True, revision)
    with planner.prepare(source, drafter, None, progress=False) as prepared:
        return [_forecast(source, compilation, planner.tp) for compilation in planner.compilations(source, *prepared)]
