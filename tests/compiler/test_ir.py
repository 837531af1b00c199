import random
from dataclasses import replace

import pytest
import torch
from graphs import Sketch

from tscompile.ir.ops import Add, InvalidGraph
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import Panels, Tensor, Weight
from tscompile.ir.verifier import verify
from tscompile.ir.weights import pack


def test_the_verifier_names_the_node_and_the_rule():
    s = Sketch()
    graph = s.finish(s(Add(), s.x, s.linear(s.x, 16)))
    verify(graph)
    broken = {
        "add0 = add: an input is not defined": replace(graph, nodes=graph.nodes[::-1]),
        "linear0 = linear: the results should be": replace(graph, types=graph.types | {"linear0": Tensor("tokens", 8)}),
        "gather0 = gather: a value is defined twice": replace(graph, nodes=graph.nodes * 2),
        "the result is not computed": replace(graph, nodes=graph.nodes[:-1]),
    }
    for message, invalid in broken.items():
        with pytest.raises(InvalidGraph, match=message):
            verify(invalid)


def test_offsets_invert_packing():
    rng = random.Random(0)
    for _ in range(50):
        rows, columns = rng.randint(1, 70), rng.randint(1, 70)
        kind = Weight((rows, columns), "f32", Panels(rng.choice([1, 16, 32]), rng.choice([1, 2, 16])))
        matrix = torch.arange(1.0, rows * columns + 1).view(rows, columns)
        packed = pack(matrix, kind)
        assert packed.nbytes == kind.bytes
        assert torch.equal(
            packed[kind.layout.offset(torch.arange(rows)[:, None], torch.arange(columns), columns)], matrix
        )


def test_a_schedule_survives_its_text():
    schedule = Schedule("gemm", 128, 256, 64, warps=8, stages=3, resident=1)
    assert Schedule.parse(str(schedule)) == schedule
