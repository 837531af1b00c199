"""`--sparse-attention`: gives each layer that attends to its whole history a budget of tokens."""

from tscompile.errors import BuildError
from tscompile.ir.graph import Builder, Graph
from tscompile.ir.ops import PagedAttention
from tscompile.ir.sparse import BudgetedAttention
from tscompile.passes.half import refusal
from tscompile.targets import Provider, Target

LEAST_BUDGET, MOST_BUDGET = 512, 65536
RECENT_TOKENS = 128  # that are always read


def check_budget(budget: object, targets: list[Target], others: dict[str, object]) -> None:
    """`others` are the options that it cannot go with."""
    if not (isinstance(budget, int) and LEAST_BUDGET <= budget <= MOST_BUDGET):
        raise BuildError(f"--sparse-attention is {budget!r}; give from {LEAST_BUDGET} to {MOST_BUDGET} tokens.")
    for name in (name for name, value in others.items() if value):
        raise BuildError(f"--sparse-attention cannot go with {name}. Leave one out.")
    for target in targets:
        if isinstance(target, Provider):
            raise refusal(target, "sparse attention", "Leave out --sparse-attention.")


def sparsify(graph: Graph, target: Target, budget: int) -> Graph:
    builder, recent = Builder(graph), RECENT_TOKENS // target.page_tokens + 1
    for node in graph.nodes:
        if isinstance(node.op, PagedAttention) and not node.op.window:
            op = BudgetedAttention(node.op.scale, groups=budget // target.page_tokens - 1 - recent, recent=recent)
            sketches = builder.fresh("sketches", op.infer(tuple(graph.types[name] for name in node.inputs))[1])
            builder.emit(op, *node.inputs, outputs=(*node.outputs, sketches))
        else:
            builder.nodes.append(node)
    if builder.nodes == list(graph.nodes):
        raise BuildError(
            "--sparse-attention serves layers with ordinary attention and no window, and this model has none. "
            "Leave it out."
        )
    return builder.finish(graph.result)
