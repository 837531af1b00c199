"""A kernel as Triton source, with its grid and arguments."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tscompile.codegen.backend import parameter_dtypes
from tscompile.codegen.cache import digest
from tscompile.codegen.gpu.chains import Code, SourceTiles
from tscompile.codegen.spec import Spec
from tscompile.ir.types import Weight, ceil_div
from tscompile.passes.problems import power_of_two

POINTERS = {"bf16": "*bf16", "f16": "*fp16", "f32": "*fp32", "fp8": "*fp8e4nv", "i8": "*i8", "u8": "*u8", "i32": "*i32"}

# The box, and the rows, columns and stride, of each operand that is read through a tensor map.
Maps = dict[str, tuple[list[int], list[int]]]

_TEMPLATES = Environment(
    loader=PackageLoader("tscompile.codegen.gpu"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


@dataclass(frozen=True)
class Program:
    """One Triton kernel. Only its grid and its tensor maps' rows depend on the bucket."""

    name: str
    source: str
    signature: dict[str, str]
    warps: int
    stages: int
    schedule: str
    grid: list[int]
    tensor_maps: dict[str, list[int]] = field(default_factory=dict)  # rows, columns, stride

    @cached_property
    def symbol(self) -> str:
        return f"{self.name}_{digest(self.source, self.signature, self.warps, self.stages)[:12]}"


def source_of(template: str, name: str, signature: dict[str, str], **values: Any) -> str:
    text = _TEMPLATES.get_template(f"{template}.py.j2").render(name=name, parameters=list(signature), **values)
    return "".join(f"{line}\n" for line in text.splitlines() if line.strip())


def program_of(
    spec: Spec,
    grid: list[int],
    maps: Maps,
    template: str | None = None,
    pointers: dict[str, str] | None = None,
    **values: Any,
) -> Program:
    schedule, dtypes = spec.schedule, parameter_dtypes(spec) | (pointers or {})
    if "tokens" in dtypes:
        dtypes["feed"] = "i32"
    signature = {name: POINTERS[dtype] for name, dtype in dtypes.items()}
    signature |= {name: f"tensordesc<{signature[name][1:]}{box}>" for name, (box, _) in maps.items()}
    quantized = any(isinstance(kind, Weight) and kind.quantization for kind in spec.types.values())
    source = source_of(
        template or schedule.algorithm, spec.kernel.title, signature, schedule=schedule, quantized=quantized, **values
    )
    shapes = {name: shape for name, (_, shape) in maps.items()}
    return Program(
        spec.kernel.title, source, signature, schedule.warps, schedule.stages or 1, str(schedule), grid, shapes
    )


def branches_of(spec: Spec, parts: int = 1) -> tuple[list[dict[str, Any]], int]:
    """Each chain with its run of column tiles, and the number of tiles. A tile is finished in `parts` pieces."""
    branches, tiles, numbers = [], 0, itertools.count()
    for chain in spec.chains:
        step = columns = spec.schedule.n
        if chain.span:
            step, columns = chain.span, power_of_two(chain.span)
        elif not chain.root:
            step = columns = max(16, min(columns, power_of_two(chain.width)))
        code = SourceTiles(spec, chain, columns // parts, step, numbers)
        code.run(Code("product"))
        count = ceil_div(chain.width, step)
        place = {"first_tile": tiles, "tiles": count, "step": step, "offset": chain.offset, "width": chain.width}
        branches.append({**place, "code": code})
        tiles += count
    return branches, tiles
