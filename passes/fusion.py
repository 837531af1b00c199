"""Groups nodes into kernels, so that values pass between neighbours in registers."""

from dataclasses import dataclass, field

from tscompile.errors import BuildError
from tscompile.ir import ops
from tscompile.ir.graph import Builder, Graph, Kernel, Node
from tscompile.ir.parallel import Lookup
from tscompile.ir.types import Cache, Ring, State, Tensor

# These need only a tile's own columns, so they can follow whatever computes the tile.
FOLLOWERS = (ops.Elementwise, ops.Unzip, ops.Rotate, ops.CacheWrite)
# These read their operands from memory, so they can only begin a chain.
LEADERS = (ops.Gather, ops.TakeColumns, ops.Norm, ops.Copy, ops.RopeTable, ops.Recall, ops.Mix, Lookup)
MOST_CHAINS = 5  # in one launch, since a CPU's kernel takes only so many arguments


@dataclass(eq=False)
class _Group:
    place: int
    nodes: list[Node] = field(default_factory=list)

    def has(self, kind: type[ops.Op]) -> bool:
        return any(isinstance(node.op, kind) for node in self.nodes)


class _Fuser:
    def __init__(self, graph: Graph, tokens: int, depth: int | None) -> None:
        self.graph, self.tokens = graph, tokens
        self.limit = len(graph.nodes) if depth is None else depth
        self.groups: list[_Group] = []
        self.home: dict[str, _Group] = {}
        self.chain: dict[str, str] = {}  # the value that begins each value's chain in its kernel
        self.depth: dict[str, int] = {}
        self.notes: list[str] = []

    def add(self, node: Node) -> None:
        if not isinstance(node.op, (ops.Anchor, *FOLLOWERS, *LEADERS)):
            raise BuildError(f"no kernel computes {node.op} for {node.outputs[0]}; --dump-ir shows why it remains.")
        latest = max((self.home[name] for name in node.inputs if name in self.home), key=_place, default=None)
        inside = [name for name in node.inputs if latest and self.home.get(name) is latest]
        follows = latest is not None and isinstance(node.op, FOLLOWERS) and self._may_follow(node, latest, inside)
        if latest and (follows or self._takes_prologue(node, latest)):
            group = latest
        elif self._may_share_launch(node, latest):
            group = self.groups[-1]
        else:
            group = _Group(len(self.groups))
            self.groups.append(group)
        group.nodes.append(node)
        for name in node.outputs:
            self.home[name] = group
            self.depth[name] = 1 + max(self.depth[operand] for operand in inside) if follows else 0
            self.chain[name] = self.chain[inside[0]] if follows else name if _is_product(node) else node.outputs[0]

    def _may_follow(self, node: Node, group: _Group, inside: list[str]) -> bool:
        if group.has(ops.Anchor) and not group.has(ops.Product):
            cause = f"{group.nodes[0].op.name} has no epilogue"
        elif len({self.chain[name] for name in inside}) > 1 or (
            isinstance(node.op, ops.Rotate) and node.inputs[1] in inside
        ):
            cause = "its operands are in different tiles"
        elif isinstance(node.op, ops.Rotate | ops.Unzip) and self._has_unzip(inside[0]):
            cause = "its tile has already been halved"
        elif max(self.depth[name] for name in inside) >= self.limit:
            cause = f"the fusion depth is {self.limit}"
        else:
            return True
        self.notes.append(f"left {node.op.name} unfused: {cause}")
        return False

    def _has_unzip(self, name: str) -> bool:
        nodes = self.home[name].nodes
        return any(isinstance(node.op, ops.Unzip) and self.chain[node.outputs[0]] == self.chain[name] for node in nodes)

    def _takes_prologue(self, node: Node, group: _Group) -> bool:
        """Every tile of the matmul repeats the norm, which beats a launch only for a single token."""
        norm = group.nodes[0]
        if not (_is_product(node) and len(group.nodes) == 1 and isinstance(norm.op, ops.Norm)):
            return False
        if self.tokens > 1:
            cause = "every tile would repeat it for many rows"
        elif len(self.graph.readers[norm.outputs[0]]) > 1:
            cause = "its result has other readers"
        elif norm.op.span != self.graph.type(norm.outputs[0], Tensor).width:
            cause = "it covers only part of a row"
        elif self.limit == 0:
            cause = "the fusion depth is 0"
        else:
            return True
        self.notes.append(f"left norm unfused: {cause}")
        return False

    def _may_share_launch(self, node: Node, latest: _Group | None) -> bool:
        """Independent chains over the same rows, with no anchor, run side by side."""
        if not (self.limit and self.groups and isinstance(node.op, LEADERS)) or latest is self.groups[-1]:
            return False
        if (
            self.tokens == 1
            and isinstance(node.op, ops.Norm)
            and all(map(_is_product, self.graph.readers[node.outputs[0]]))
        ):
            return False  # it is better as a prologue
        first = self.groups[-1].nodes[0]
        if not isinstance(first.op, LEADERS) or self.groups[-1].has(ops.Product):
            return False
        if sum(isinstance(member.op, LEADERS) for member in self.groups[-1].nodes) == MOST_CHAINS:
            return False
        return len({self.graph.type(member.outputs[0], Tensor).rows for member in (first, node)}) == 1


def _place(group: _Group) -> int:
    return group.place


def _is_product(node: Node) -> bool:
    return isinstance(node.op, ops.Product)


def fuse(graph: Graph, tokens: int, depth: int | None) -> Graph:
    """`depth` limits how many operations in a row may follow the first of a kernel; 0 gives each its own."""
    fuser = _Fuser(graph, tokens, depth)
    for node in graph.nodes:
        fuser.add(node)
    builder = Builder(graph)
    builder.notes = fuser.notes
    for group in fuser.groups:
        read = dict.fromkeys(name for node in group.nodes for name in node.inputs if fuser.home.get(name) is not group)
        written = (
            name
            for node in group.nodes
            for name in node.outputs
            if name == graph.result
            or isinstance(graph.types[name], State | Ring | Cache)
            or any(fuser.home[reader.outputs[0]] is not group for reader in graph.readers[name])
        )
        builder.nodes.append(Node(Kernel(tuple(group.nodes)), tuple(read), tuple(written)))
    return builder.finish(graph.result)
