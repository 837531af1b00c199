"""Runs a target that this machine cannot, on a stand-in for its chip."""

from collections.abc import Callable
from contextlib import ExitStack

from tscompile.errors import BuildError
from tscompile.frontend import PathLike
from tsrun.artifact import Artifact
from tsrun.devices import select_targets
from tsrun.devices.base import Device
from tsrun.model import Model
from tsrun.schema import TargetEntry
from tsrun.text.tokenizer import Tokenizer

# Gives a device for the target, and a sentence on exactly what that device executes.
Emulator = Callable[[Artifact, TargetEntry], tuple[Device, str]]


def _interpreter(artifact: Artifact, target: TargetEntry) -> tuple[Device, str]:
    from tscompile.codegen.gpu.emulator import EXECUTED, EmulatedDriver
    from tsrun.devices.gpu import GpuDevice

    if "ranks" in artifact.manifest:
        from tscompile import turns

        return turns.in_turn(artifact, target, EmulatedDriver), f"{EXECUTED}. {turns.EXECUTED}"
    return GpuDevice(artifact, target, EmulatedDriver()), EXECUTED


def _qemu(artifact: Artifact, target: TargetEntry) -> tuple[Device, str]:
    from tscompile.codegen.cpu.emulator import open_emulated

    if "ranks" in artifact.manifest:
        raise BuildError("CPU ranks cannot be emulated. Verify them on their own processor, or build without --tp.")
    return open_emulated(artifact, target)


def _cpu_provider(artifact: Artifact, target: TargetEntry) -> tuple[Device, str]:
    from tsrun.devices.onnx import CPU, OnnxDevice

    executed = (
        "its ONNX graphs, weights and cache binding, on onnxruntime's CPU provider, which may widen f16 to f32. "
        "No other provider, nor its compiler, ran"
    )
    return OnnxDevice(artifact, target, None, 0, CPU), executed


EMULATORS: dict[str, Emulator] = {"cpu": _qemu, "onnx": _cpu_provider}  # by back end; any other is a GPU


def emulate(path: PathLike, device: str | None = None) -> tuple[Model, str]:
    """The first of the artifact's targets that `device` names, and what running it executes."""
    with ExitStack() as undo:
        artifact = undo.enter_context(Artifact(path))
        target = select_targets(artifact, device)[0]
        opened, executed = EMULATORS.get(target["backend"], _interpreter)(artifact, target)
        undo.pop_all()
    return Model(artifact, Tokenizer(artifact), target["name"], opened), executed
