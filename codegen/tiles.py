"""Prologues, epilogues and row kernels: each operation's arithmetic, written once for both back ends."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

from tscompile.codegen.spec import Chain, Spec
from tscompile.ir import ops
from tscompile.ir.graph import Node
from tscompile.ir.parallel import Lookup
from tscompile.ir.types import Tensor, Weight

Tile = Any  # f32 values with Python's arithmetic operators: TVM vectors, or Triton source
Function = Literal["exp2", "erf", "cos", "sin", "relu", "round_byte"]
LOG2_E = math.log2(math.e)


class Tiles(ABC):
    """One tile of a chain. After an unzip a value has half the columns, which `shrink` = 2 says."""

    def __init__(self, spec: Spec, chain: Chain) -> None:
        self.spec, self.chain = spec, chain

    @abstractmethod
    def read(self, name: str, shrink: int = 1, period: int | None = None, offset: int = 0) -> Tile:
        """Of an activation or a vector: the tile's columns, modulo `period`, plus `offset`."""

    @abstractmethod
    def scalar(self, name: str, column: int) -> Tile:
        """One value of an activation, for each row."""

    @abstractmethod
    def write(self, name: str, tile: Tile, shrink: int) -> None: ...

    @abstractmethod
    def gather(self, table: str, index: str) -> Tile: ...

    @abstractmethod
    def take_columns(self, name: str, order: str) -> Tile: ...

    @abstractmethod
    def look_up(self, table: str, places: str, turns: int, length: int) -> Tile: ...

    @abstractmethod
    def unless_negative(self, guard: Tile, tile: Tile) -> Tile:
        """Zero where the guard is negative, even if the tile is NaN there."""

    @abstractmethod
    def position(self, index: str) -> Tile: ...

    @abstractmethod
    def write_cache(self, cache: str, slots: str, tile: Tile, shrink: int) -> None: ...

    @abstractmethod
    def read_cache(self, cache: str, slots: str) -> Tile:
        """Of a cache whose rows are contiguous."""

    @abstractmethod
    def standardise(self, x: Tile, norm: ops.Norm) -> Tile: ...

    @abstractmethod
    def unzip(self, tile: Tile) -> tuple[Tile, Tile]: ...

    @abstractmethod
    def zip(self, even: Tile, odd: Tile) -> Tile: ...

    @abstractmethod
    def call(self, function: Function, tile: Tile) -> Tile: ...

    @abstractmethod
    def clamp(self, tile: Tile, op: ops.Clamp) -> Tile:
        """NaN stays NaN."""

    @abstractmethod
    def bind(self, tile: Tile) -> Tile:
        """Names a value that is used more than once."""

    def run(self, product: Tile = None) -> None:
        """Computes the chain, from the anchor's `product` if it has one, and stores what leaves the kernel."""
        values = {}
        if self.chain.root:
            for bias in self.spec.anchor.inputs[2:] if isinstance(self.spec.anchor.op, ops.Linear) else ():
                product = product + self.read(bias, offset=self.chain.offset)
            values[self.chain.root] = self.bind(product)
        for node in self.chain.nodes:
            values.update(zip(node.outputs, map(self.bind, self.apply(node, values)), strict=False))
        for name, tile in values.items():
            if name in self.spec.parameters:
                self.write(name, tile, self._shrink(name))

    def _shrink(self, name: str) -> int:
        return self.chain.width // self.spec.type(name, Tensor).width

    def apply(self, node: Node, values: dict[str, Tile]) -> tuple[Tile, ...]:
        def operand(index: int) -> Tile:
            name = node.inputs[index]
            return values[name] if name in values else self.read(name, self._shrink(name))

        match op := node.op:
            case ops.Gather():
                return (self.gather(*node.inputs),)
            case ops.Norm(span):
                result = self.standardise(operand(0), op) * self.read(node.inputs[1], period=span)
                return (sum((self.read(bias, period=span) for bias in node.inputs[2:]), result),)
            case ops.TakeColumns():
                return (self.unless_negative(self.read(node.inputs[1]), self.take_columns(*node.inputs)),)
            case Lookup(turns):
                x, table = node.inputs
                return (self.look_up(table, x, turns, self.spec.type(table, Weight).shape[0] // turns),)
            case ops.Mix():
                slots = range(self.spec.type(node.inputs[1], Tensor).width)
                first, *rest = (self._term(slot, *node.inputs) for slot in slots)
                return (sum(rest, first),)
            case ops.Copy():
                return (operand(0),)
            case ops.Add():
                return (operand(0) + operand(1),)
            case ops.Multiply():
                return (operand(0) * operand(1),)
            case ops.Scale(factor):
                return (operand(0) * float(factor),)
            case ops.Clamp():
                return (self.clamp(self.bind(operand(0)), op),)
            case ops.Activation(kind):
                return (self._activate(kind, operand(0)),)
            case ops.Unzip():
                return self.unzip(operand(0))
            case ops.RopeTable(lag):
                positions, frequencies, gains = node.inputs
                position = self.position(positions)
                angle, _ = self.unzip(self.read(frequencies) * (position - float(lag) if lag else position))
                return (self.zip(self.call("cos", angle), self.call("sin", angle)) * self.read(gains),)
            case ops.Rotate():
                table = node.inputs[1]
                cos, sin = self.unzip(self.read(table, period=self.spec.type(table, Tensor).width))
                real, imaginary = self.unzip(operand(0))
                return (self.zip(real * cos - imaginary * sin, real * sin + imaginary * cos),)
            case ops.Recall():
                return (self.read_cache(node.outputs[1], node.inputs[0]),)
            case ops.CacheWrite():
                x, shrink = operand(0), self._shrink(node.inputs[0])
                for steps in node.inputs[2:]:
                    x = self.call("round_byte", x / self.read(steps, shrink))
                self.write_cache(node.outputs[0], node.inputs[1], x, shrink)
                return ()
        raise ops.InvalidGraph(f"{op.name} cannot be computed on a tile")

    def _term(self, slot: int, x: str, shares: str, choices: str | None = None) -> Tile:
        term = self.read(x, offset=slot * self.chain.width) * self.scalar(shares, slot)
        return self.unless_negative(self.scalar(choices, slot), term) if choices else term

    def _activate(self, kind: ops.ActivationKind, x: Tile) -> Tile:
        """Tanh is written as a sigmoid, which saturates where a ratio of exponentials would give NaN."""
        match kind:
            case "relu":
                return self.call("relu", x)
            case "gelu":
                return x * (self.call("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)
            case "sigmoid":
                return 1.0 / (self.call("exp2", x * -LOG2_E) + 1.0)
            case "silu":
                exponent = x * -LOG2_E
            case "gelu_tanh":
                exponent = x * (x * x * 0.044715 + 1.0) * (-2 * math.sqrt(2 / math.pi) * LOG2_E)
        return x / (self.call("exp2", exponent) + 1.0)
