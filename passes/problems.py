"""Kernels reduced to the shapes and formats that their cost and their schedule depend on."""

from dataclasses import dataclass, replace

from tscompile.ir.compressed import Compressed
from tscompile.ir.graph import Graph, Kernel, Node
from tscompile.ir.ops import Arithmetic, Banked, LatentAttention, Product, Route, StepAttention, expect
from tscompile.ir.parallel import AllReduce
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.sparse import BudgetedAttention
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import ITEM_BYTES, Cache, DType, State, Tensor, Weight, ceil_div
from tscompile.targets import SMALL_STEP, Gpu, Target


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()


def thread_columns(weight: Weight) -> int:
    """The columns of a row that a GPU thread reads at once: 16 bytes, within one group."""
    format = weight.quantization
    return min(128 // format.bits, format.group or 32) if format else 16 // ITEM_BYTES[weight.dtype]


@dataclass(frozen=True)
class Matmul:
    title: str
    rows: int
    sections: tuple[int, ...]
    weight: Weight
    activation: DType
    arithmetic: Arithmetic
    outputs: bool  # whether the rows are those whose logits are wanted

    @property
    def depth(self) -> int:
        return self.weight.shape[1]

    @property
    def passes(self) -> tuple[float, float]:
        """The share of the weight that a step reads, and the rows that multiply each value read."""
        return 1, self.rows

    @property
    def decodes(self) -> bool:
        """Whether the inner loop turns codes into floats."""
        return self.weight.quantization is not None and self.arithmetic == "float"

    @property
    def bits(self) -> int:
        return self.weight.quantization.bits if self.weight.quantization else 8 * ITEM_BYTES[self.weight.dtype]

    @property
    def item(self) -> int:
        """Bytes of each value that the tensor cores take."""
        return max(ITEM_BYTES[self.activation], 1 if self.weight.quantization else ITEM_BYTES[self.weight.dtype])

    def __str__(self) -> str:
        format = f"{self.weight.quantization} by {self.arithmetic}" if self.weight.quantization else self.weight.dtype
        return f"{self.title} {self.rows}x{'+'.join(map(str, self.sections))}x{self.depth} {format}"

    def can_be_skinny(self, target: Target) -> bool:
        """Whether a kernel can take the weight straight to the registers of the tensor cores."""
        fits = self.activation == "bf16" and self.arithmetic == "float" and self.depth % 32 == 0 and self.rows > 1
        return (
            fits
            and (self.decodes or self.weight.dtype == "bf16")
            and isinstance(target, Gpu)
            and "ptx" in target.features
        )

    def is_skinny(self, target: Target) -> bool:
        """A narrow matrix has too few tiles to hide the decoding of any other kernel."""
        most = SMALL_STEP if self.decodes and min(self.weight.shape) < 2048 and not self.outputs else 16
        return self.arithmetic == "blocks" or (self.can_be_skinny(target) and self.rows <= most)

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(self.rows, m) * sum(ceil_div(width, n) for width in self.sections)

    def unquantized(self) -> "Matmul":
        """What is left once the weight is expanded."""
        return replace(self, weight=Weight(self.weight.shape, self.activation), arithmetic="float")


@dataclass(frozen=True)
class BankedMatmul(Matmul):
    banks: int
    slots: int
    mixed: bool
    ranks: int = 1  # among which the picks are spread

    @property
    def height(self) -> int:
        return self.weight.shape[0] // self.banks

    @property
    def depth(self) -> int:
        return self.weight.shape[1] * (self.slots if self.mixed else 1)

    @property
    def passes(self) -> tuple[float, float]:
        """As if rows chose their matrices at random."""
        chance = self.slots / (self.banks * self.ranks)
        share = 1 - (1 - chance) ** self.rows
        return share, self.rows * chance / share

    def is_skinny(self, target: Target) -> bool:
        """Tensor maps stream plain experts as fast."""
        unrouted = self.slots == self.banks and self.rows <= (SMALL_STEP if self.decodes else 16)
        return self.can_be_skinny(target) and (unrouted or (self.decodes and self.passes[1] <= 8))

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.slots} of {self.banks}" + f" on each of {self.ranks}" * (self.ranks > 1)


@dataclass(frozen=True)
class Attend:
    rows: int
    kv_heads: int
    group: int
    depth: int
    dtype: DType
    operand: DType
    budgeted: bool = False

    def __str__(self) -> str:
        return f"attention {self.rows} rows, {self.kv_heads}x{self.group} heads of {self.depth} {self.dtype}"


@dataclass(frozen=True)
class Recur:
    rows: int
    state: State
    activation: DType

    def __str__(self) -> str:
        return f"delta rule {self.rows} rows, {self.state} {self.activation}"


@dataclass(frozen=True)
class AttendLatent:
    rows: int
    heads: int
    latent: int
    rotary: int
    dtype: DType
    operand: DType
    earlier: bool

    def __str__(self) -> str:
        return f"latent attention {self.rows} rows, {self.heads} heads of {self.latent}+{self.rotary} {self.dtype}"


@dataclass(frozen=True)
class AttendStep:
    rows: int
    heads: int
    depth: int  # of a key's two parts and a value together
    operand: DType

    def __str__(self) -> str:
        return f"step attention {self.rows} rows, {self.heads} heads of {self.depth} {self.operand}"


@dataclass(frozen=True)
class Operation:
    """A kernel that its operation and its first input describe. `operations.py` plans these."""

    op: Compressed | HyperConnection
    rows: int
    width: int
    dtype: DType

    def __str__(self) -> str:
        return f"{self.op} {self.rows}x{self.width} {self.dtype}"


@dataclass(frozen=True)
class RowWalk:
    title: str
    rows: int
    span: int  # the most columns that must be in one tile

    def __str__(self) -> str:
        return f"{self.title} {self.rows}x{self.span}"


class Routing(RowWalk):
    pass


@dataclass(frozen=True)
class Reduce:
    rows: int
    terms: Tensor
    ranks: int

    def __str__(self) -> str:
        return f"all-reduce {self.rows}x{self.terms.width} {self.terms.dtype} over {self.ranks}"


Problem = Reduce | Matmul | Attend | AttendLatent | AttendStep | Recur | Operation | RowWalk


def matmul_of(graph: Graph, node: Node, tokens: int, title: str = "linear") -> Matmul:
    op, x, weight = expect(node.op, Product), graph.type(node.inputs[0], Tensor), graph.type(node.inputs[1], Weight)
    common = (title, graph.row_limit(x.rows, tokens), op.sections, weight, x.dtype, op.arithmetic, x.rows == "outputs")
    if isinstance(op, Banked):
        return BankedMatmul(*common, op.banks, op.slots, len(node.inputs) > 3, op.ranks or 1)
    return Matmul(*common)


def problem_of(graph: Graph, node: Node, tokens: int) -> Problem:
    kernel = expect(node.op, Kernel)
    anchor = kernel.anchor
    if anchor is None:
        kinds = (graph.types[name] for inner in kernel.body for name in inner.inputs + inner.outputs)
        last = [kind for kind in kinds if isinstance(kind, Tensor)][-1]
        span = max(getattr(inner.op, "span", 0) for inner in kernel.body) or min(last.width, 1024)
        return RowWalk(kernel.title, graph.row_limit(last.rows, tokens), span)
    if isinstance(anchor.op, Product):
        return matmul_of(graph, anchor, tokens, kernel.title)
    if isinstance(anchor.op, AllReduce):
        terms = graph.type(anchor.inputs[0], Tensor)
        return Reduce(graph.row_limit(terms.rows, tokens), terms, anchor.op.ranks)
    if isinstance(anchor.op, GatedDelta):
        return Recur(tokens, anchor.op.state, graph.type(anchor.inputs[0], Tensor).dtype)
    if isinstance(anchor.op, Compressed | HyperConnection):
        x = graph.type(anchor.inputs[0], Tensor)
        return Operation(anchor.op, tokens, x.width, x.dtype)
    if isinstance(anchor.op, Route):
        return Routing(kernel.title, tokens, anchor.op.experts)
    if isinstance(anchor.op, StepAttention):
        q, rotated, _, _, v = (graph.type(name, Tensor) for name in anchor.inputs[:5])
        return AttendStep(tokens, anchor.op.heads, (q.width + rotated.width + v.width) // anchor.op.heads, q.dtype)
    if isinstance(anchor.op, LatentAttention):
        latent, rotary = (graph.type(name, Cache) for name in anchor.inputs[2:])
        heads = graph.type(anchor.inputs[0], Tensor).width // latent.head_dim
        return AttendLatent(
            tokens, heads, latent.head_dim, rotary.head_dim, latent.dtype, latent.arithmetic, anchor.op.earlier
        )
    q, cache = graph.type(anchor.inputs[0], Tensor), graph.type(anchor.inputs[1], Cache)
    group = q.width // (cache.heads * cache.head_dim)
    return Attend(
        tokens, cache.heads, group, cache.depth, cache.dtype, cache.arithmetic, isinstance(anchor.op, BudgetedAttention)
    )
