"""`--tp` and `--expert-loads`, and the measurement behind the second."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tscompile.errors import BuildError
from tscompile.frontend import PathLike, read_source
from tscompile.passes.expert_placement import Loads, find_mixtures
from tscompile.passes.sharding import shard
from tscompile.progress import bar
from tscompile.quant.options import Prepared
from tscompile.quant.samples import Walk, read_sequences
from tscompile.targets import Provider, Target

MOST_RANKS = 64
REMEDY = "Make the file with `tscompile profile`."


def _read_loads(path: Path) -> Loads:
    try:
        loads: Loads = json.loads(path.read_bytes())["loads"]
        if all(type(load) in (int, float) and 0 <= load < math.inf for layer in loads for load in layer):
            return loads
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}. {REMEDY}") from None
    except (ValueError, LookupError, TypeError):
        pass
    raise BuildError(f'{path} is not JSON with "loads": for each layer, a list of counts. {REMEDY}')


class Parallel:
    """The options, checked. One rank is an ordinary build."""

    def __init__(self, targets: Sequence[Target] = (), tp: int = 1, expert_loads: PathLike | None = None) -> None:
        if not (isinstance(tp, int) and 1 <= tp <= MOST_RANKS):
            raise BuildError(f"--tp is {tp!r}; give a whole number from 1 to {MOST_RANKS}.")
        for target in targets:
            if tp > 1 and isinstance(target, Provider):
                raise BuildError(f"--tp is not implemented for {target.name}. Build for a CPU or GPU target.")
        if expert_loads and tp == 1:
            raise BuildError("--expert-loads spreads experts over ranks. Give --tp too, or leave it out.")
        self.ranks, self.loads = tp if tp > 1 else None, _read_loads(Path(expert_loads)) if expert_loads else None

    def apply(self, model: Prepared) -> Prepared:
        if not self.ranks:
            return model
        return replace(model, sharding=partial(shard, ranks=self.ranks, loads=self.loads))


def measure_loads(model: PathLike, text: Path | None = None, revision: str | None = None) -> list[list[int]]:
    """How often the text picks each expert. Only one layer's activations and one expert are in memory at a time."""
    source = read_source(model, None, False, revision)
    if not (mixtures := find_mixtures(source.graph)):
        raise BuildError(f"{model} has no experts to place. Build it with --tp alone.")
    assert source.tensors
    sequences = read_sequences(text, source.tokenizer, source.info["max_context"], source.info["vocabulary"])
    walk, loads = Walk(source.graph, source.tensors.read, sequences), list[list[int]]()
    with bar("Routing the text") as report:
        for node in walk.nodes(report):
            walk.advance(node)
            if (mixture := mixtures[len(loads)]).choices in node.outputs:
                counts = walk.values[mixture.choices].long().flatten().bincount(minlength=mixture.banks)
                loads.append(counts[: mixture.experts].tolist())
            if len(loads) == len(mixtures):
                break
    return loads
