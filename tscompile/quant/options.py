"""The lossy options of a build, checked and then applied to a model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tscompile.errors import BuildError
from tscompile.frontend import PathLike, Source
from tscompile.ir.graph import Graph
from tscompile.ir.types import Tensor
from tscompile.ir.weights import Reader
from tscompile.passes.kv_layout import Ranges
from tscompile.passes.rope import pair_rope
from tscompile.progress import bar
from tscompile.quant.kv import kv_ranges
from tscompile.quant.recipe import QUANTS
from tscompile.quant.samples import read_sequences
from tscompile.quant.store import Store
from tscompile.quant.weights import quantize

log = logging.getLogger("tscompile")

RANDOM_RANGE = 6.0  # of keys and values under random weights, which keep activations near 1


@dataclass(frozen=True)
class Prepared:
    """A graph that is ready for the passes, and the source of its weights' data."""

    graph: Graph
    read: Reader
    kv_ranges: Ranges | None
    calibrated: bool
    sharding: Callable[..., Graph] | None = None
    attention_budget: int | None = None


def _no_data(name: str) -> NoReturn:
    raise AssertionError(f"{name} has no data: the weights are random")


@dataclass(frozen=True)
class Lossy:
    quant: str | None = None
    bits: float | None = None
    kv_dtype: str | None = None
    calibration: PathLike | None = None
    calibrate: bool = True

    def __post_init__(self) -> None:
        if self.quant not in (None, *QUANTS):
            raise BuildError(f"--quant is {self.quant!r}. Choose from: {', '.join(QUANTS)}.")
        if self.kv_dtype not in (None, "int8"):
            raise BuildError(f"--kv-dtype is {self.kv_dtype!r}. Choose int8, or leave it out for the checkpoint's.")
        if self.bits is not None and not (self.quant == "int4" and 4 <= self.bits <= 9):
            raise BuildError(
                "--bits is an average from 4 to 9 for `--quant int4`, which mixes 4 and 8 bits. Give both."
            )
        if self.calibration and not (self.kv_dtype or (self.calibrate and self.quant in ("int4", "int8"))):
            raise BuildError("--calibration has no use here. It serves calibrated int4 and int8, and --kv-dtype.")
        if self.calibration and not Path(self.calibration).is_file():
            raise BuildError(f"cannot read the calibration text {self.calibration}. Give a UTF-8 text file.")

    def apply(self, source: Source, store: Store, progress: bool) -> Prepared:
        graph, tensors = source.graph, source.tensors
        read: Reader = tensors.read if tensors else _no_data
        calibrated = self.calibrate and self.quant in ("int4", "int8") and tensors is not None
        if calibrated and not (source.tokenizer or self.calibration):
            log.warning("With no tokenizer there is no calibration text, so weights are rounded plainly.")
            calibrated = False
        sequences = None
        if tensors and (calibrated or self.kv_dtype):
            path = Path(self.calibration) if self.calibration else None
            sequences = read_sequences(path, source.tokenizer, source.info["max_context"], source.info["vocabulary"])
        ranges: Ranges | None = None
        if self.kv_dtype and sequences:
            with bar("Measuring keys and values", progress) as report:
                ranges = kv_ranges(pair_rope(graph), read, sequences, report).__getitem__
        elif self.kv_dtype:
            ranges = lambda name: (RANDOM_RANGE,) * source.graph.type(name, Tensor).width  # noqa: E731
        if self.quant:
            graph, read = quantize(
                graph, read, self.quant, self.bits, sequences if calibrated else None, store, progress
            )
        return Prepared(graph, read, ranges, calibrated)
