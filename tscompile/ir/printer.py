"""A graph as text, for `--dump-ir`, tests and cache keys."""

from collections.abc import Iterator

from tscompile.ir.graph import Graph, Kernel, Node


def _lines(graph: Graph, node: Node) -> Iterator[str]:
    arguments = ", ".join(node.inputs)
    if isinstance(node.op, Kernel):
        schedule = f"<{node.op.schedule}>" if node.op.schedule else ""
        yield f"{', '.join(node.outputs)} = kernel{schedule}({arguments}) {{"
        yield from (f"  {line}" for inner in node.op.body for line in _lines(graph, inner))
        yield "}"
    else:
        results = (f"{name}: {graph.types[name]} {graph.placements.get(name, '')}".rstrip() for name in node.outputs)
        yield f"{', '.join(results)} = {node.op}({arguments})"


def show(graph: Graph) -> str:
    lines, declared = [f"# {note}" for note in dict.fromkeys(graph.notes)], set()
    for node in graph.nodes:
        for name in node.inputs:
            if name in graph.constants and name not in declared:
                declared.add(name)
                lines.append(f"{name}: {graph.types[name]} = {graph.constants[name]}")
        lines += _lines(graph, node)
    lines.append(f"return {graph.result}")
    if plan := graph.memory:
        for title, size, offsets in (("arena", plan.arena_bytes, plan.arena), ("page", plan.page_bytes, plan.page)):
            lines += ["", f"{title}: {size} bytes", *(f"  {name} at {offset}" for name, offset in offsets.items())]
    return "\n".join(lines) + "\n"
