"""Graph passes, and the order in which they run."""

from collections.abc import Callable
from functools import partial

from tscompile.ir.graph import Graph
from tscompile.ir.verifier import verify
from tscompile.passes.arithmetic import choose_arithmetic
from tscompile.passes.compressed import page_compressed
from tscompile.passes.dtypes import assign_dtypes
from tscompile.passes.fusion import fuse
from tscompile.passes.half import halve_weights
from tscompile.passes.kv_layout import Ranges, page_kv
from tscompile.passes.latents import absorb_latents, page_latents
from tscompile.passes.memory import plan_memory
from tscompile.passes.merge import merge_linears
from tscompile.passes.outputs import narrow_to_outputs
from tscompile.passes.rope import pair_rope, tabulate_rope
from tscompile.passes.schedule import choose_schedules
from tscompile.passes.single import mix_in_products, repeat_norms
from tscompile.passes.sparse import sparsify
from tscompile.passes.states import page_states
from tscompile.passes.weight_layout import lay_out_weights
from tscompile.targets import Provider, Target

Pass = Callable[[Graph], Graph]
Observer = Callable[[str, Graph], None]


def target_passes(
    target: Target, kv_ranges: Ranges | None = None, sharding: Pass | None = None, budget: int | None = None
) -> list[Pass]:
    """These fix the weights and the KV cache, which all buckets share."""
    return [
        *[partial(halve_weights, target=target)] * isinstance(target, Provider),
        pair_rope,
        *([sharding] if sharding else []),
        tabulate_rope,
        partial(page_latents, target=target, quantized_cache=kv_ranges is not None),
        merge_linears,
        partial(page_kv, target=target, ranges=kv_ranges),
        *([partial(sparsify, target=target, budget=budget)] if budget else []),
        page_states,
        partial(page_compressed, target=target, quantized_cache=kv_ranges is not None),
        partial(lay_out_weights, target=target),
    ]


def bucket_passes(target: Target, tokens: int, fusion_depth: int | None) -> list[Pass]:
    """These specialise the step for at most `tokens` tokens."""
    return [
        partial(absorb_latents, tokens=tokens),
        partial(narrow_to_outputs, tokens=tokens, sequences=target.max_sequences),
        partial(mix_in_products, target=target, tokens=tokens),
        partial(repeat_norms, tokens=tokens),
        partial(choose_arithmetic, target=target, tokens=tokens),
        partial(fuse, tokens=tokens, depth=fusion_depth),
        partial(assign_dtypes, target=target),
        partial(choose_schedules, target=target, tokens=tokens),
        partial(plan_memory, tokens=tokens),
    ]


def run(graph: Graph, passes: list[Pass], observe: Observer | None = None) -> Graph:
    for rewrite in passes:
        graph = rewrite(graph)
        verify(graph)
        if observe:
            observe(getattr(rewrite, "func", rewrite).__name__, graph)
    return graph
