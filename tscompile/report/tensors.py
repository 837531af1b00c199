"""Bits for each value of each matrix, as a grid of roles by layers."""

import math
import re
from collections import Counter
from typing import Any

from tscompile.report.facts import LAYER
from tsrun.schema import Plan

QUOTED = re.compile(r"""(['"])(.*?)(?: \(w\d+\) \w+)?\1""")  # a checkpoint's name, less what quantizing appends
TYPE = re.compile(r"(.*?)\[([\d, ]+)\]")


def short_name(label: str) -> str:
    """The tensors behind a weight, without their layer, and with their module named once."""
    names = [LAYER.split(name, 1)[-1].partition(".weight")[0] for _, name in QUOTED.findall(label)]
    first, *rest = [*dict.fromkeys(LAYER.sub(".*.", name) for name in names)] or [""]
    return " + ".join([first, *(name.removeprefix(first.rpartition(".")[0] + ".") for name in rest)])


def grid(plan: Plan) -> dict[str, Any]:
    """Bits count scales and padding too."""
    sizes = Counter[str]()
    for region, weight in plan["weights"].items():
        sizes[region.partition("_")[0]] += weight["bytes"]
    rows: dict[str, dict[int | None, dict[str, Any]]] = {}
    for region, size in sizes.items():
        weight = plan["weights"][region]
        if (kind := TYPE.match(weight["type"])) and len(shape := kind[2].split(",")) > 1:
            found, values = LAYER.search(weight["name"]), math.prod(map(int, shape))
            layer, role = int(found[1]) if found else None, short_name(weight["name"]) or region
            role = "draft: " * region.startswith("draft.") + role.removeprefix("draft.")
            while layer in rows.setdefault(role, {}):  # the same tensor in a second form
                role += "′"
            cell = {"bits": 8 * size / values, "bytes": size, "values": values}
            rows[role][layer] = cell | {"name": weight["name"], "type": weight["type"], "format": kind[1]}
    cells = [cell for row in rows.values() for cell in row.values()]
    stored = sum(cell["bytes"] for cell in cells)
    return {
        "rows": dict(sorted(rows.items(), key=lambda row: (None not in row[1], row[0]))),
        "layers": sorted({layer for row in rows.values() for layer in row if layer is not None}),
        "mean": 8 * stored / max(1, sum(cell["values"] for cell in cells)),
        "bytes": stored,
        "vector_bytes": sizes.total() - stored,
    }
