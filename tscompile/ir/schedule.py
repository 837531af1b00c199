"""How a kernel is tiled. Passes choose a schedule, and code generators only render it."""

from dataclasses import dataclass, fields
from typing import Literal, cast, get_args

Algorithm = Literal[
    "rows",
    "gemv",
    "gemm",
    "skinny",
    "pipelined_attention",
    "split_attention",
    "flash_attention",
    "latent_attention",
    "step_attention",
    "route",
    "all_reduce",
    "delta_rule",
    "provider",  # left to an execution provider
    "hyper_connection",
    "pool",
    "select",
    "sparse_attention",
]


@dataclass(frozen=True)
class Schedule:
    algorithm: Algorithm
    m: int = 1  # rows of a tile; in attention, a row is one query head of one token
    n: int = 0  # columns of a tile; in attention, keys
    k: int = 0  # depth of one turn of a matmul's inner loop
    warps: int = 0
    stages: int = 0  # software pipeline depth
    splits: int = 0  # the parts that a matmul's depth is cut into, or the most for a context
    resident: int = 0  # programs on each multiprocessor that loop over the tiles; 0 gives each tile its own
    block_scaled: int = 0  # 1 if a matrix unit takes the codes of an MXFP4 weight as they are stored
    few: int = 0  # a step with at most this many rows runs a skinny product instead
    few_stages: int = 0  # of that product; 0 leaves them to its rule
    prefetch: int = 0  # KiB of weights that a thread or a program requests ahead of their use
    piece: int = 0  # heads of an indexer, or columns of streams or a state, that are in registers at once; 0 is by rule

    def __str__(self) -> str:
        numbers = ((item.name, getattr(self, item.name)) for item in fields(self)[1:])
        return " ".join([self.algorithm, *(f"{name}={value}" for name, value in numbers if value)])

    @staticmethod
    def parse(text: str) -> "Schedule":
        """The inverse of `str`."""
        algorithm, *settings = text.split()
        if algorithm not in get_args(Algorithm):
            raise ValueError(f"no algorithm is named {algorithm}")
        pairs = (setting.split("=") for setting in settings)
        return Schedule(cast(Algorithm, algorithm), **{name: int(value) for name, value in pairs})
