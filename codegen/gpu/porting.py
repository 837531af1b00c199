"""Turns a program, which is written once for every GPU, into one chip's."""

from dataclasses import replace
from typing import get_args

from tscompile.codegen.gpu.rendering import Program
from tscompile.targets.description import Feature, Gpu


def _without_tensor_maps(program: Program) -> Program:
    """Takes pointers in their place, and describes the tensors in the kernel. Triton makes plain loads of that."""
    signature, lines = dict(program.signature), []
    for name, (rows, columns, stride) in program.tensor_maps.items():
        element, _, box = signature[name].removeprefix("tensordesc<").removesuffix("]>").partition("[")
        signature[name] = f"*{element}"
        lines.append(f"    {name} = tl.make_tensor_descriptor({name}, [{rows}, {columns}], [{stride}, 1], [{box}])\n")
    heading = f"def {program.name}({', '.join(signature)}):\n"
    source = program.source.replace(heading, heading + "".join(lines))
    return replace(program, source=source, signature=signature, tensor_maps={})


def port(program: Program, target: Gpu) -> Program:
    """The primitives choose their forms by the constants that this puts first, one for each feature."""
    flags = (f"HAS_{feature.upper()} = tl.constexpr({feature in target.features})\n" for feature in get_args(Feature))
    program = replace(program, source="".join(["import triton.language as tl\n", *flags, program.source]))
    return program if "tensor_maps" in target.features else _without_tensor_maps(program)
