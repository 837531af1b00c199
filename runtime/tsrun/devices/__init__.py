"""Matches an artifact's targets with this machine, and opens the best one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tsrun.artifact import Artifact
from tsrun.devices import processor
from tsrun.errors import HardwareError, RequestError
from tsrun.schema import Requirements, TargetEntry

if TYPE_CHECKING:
    from tsrun.devices.base import Device


def cpu_shortfall(requires: Requirements) -> str | None:
    """What this processor lacks, or None."""
    return processor.identify().shortfall(requires)


def _open_target(
    artifact: Artifact, target: TargetEntry, threads: int | None, ordinal: int, host_cache: int | None
) -> Device:
    if target["backend"] == "cpu":
        if shortfall := cpu_shortfall(target["requires"]):
            raise HardwareError(shortfall)
        from tsrun.devices.cpu import CpuDevice

        return CpuDevice(artifact, target, threads)
    if target["backend"] == "onnx":
        from tsrun.devices.onnx import OnnxDevice

        return OnnxDevice(artifact, target, threads, ordinal)

    from tsrun.devices.cuda import CudaDriver

    driver = CudaDriver(ordinal, target["requires"])  # the context starts while numpy is imported
    from tsrun.devices.gpu import GpuDevice

    return GpuDevice(artifact, target, driver, host_cache)


def select_targets(artifact: Artifact, device: str | None) -> list[TargetEntry]:
    """Those that `device` names: a back end such as `cpu` or `cuda`, or a target, with `:N` for one GPU of several."""
    targets = artifact.manifest["targets"]
    kind, _, ordinal = (device or "").partition(":")
    chosen = [target for target in targets if kind in ("", target["backend"], target["name"])]
    if not chosen or not (ordinal or "0").isdecimal():
        names = ", ".join(target["name"] for target in targets)
        raise RequestError(f"{artifact.path} has no code for device {device!r}. It was built for: {names}.")
    return chosen


def open_device(
    artifact: Artifact, device: str | None, threads: int | None, host_cache: int | None
) -> tuple[TargetEntry, Device]:
    """Opens the first target that runs here, of those that `device` names."""
    chosen, ordinal = select_targets(artifact, device), (device or "").partition(":")[2]
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise RequestError(f"threads is {threads!r}; give a whole number from 1 to 1024.")
    causes = []
    for target in chosen:
        try:
            return target, _open_target(artifact, target, threads, int(ordinal or 0), host_cache)
        except HardwareError as error:
            causes.append(f"target {target['name']} {error}")
    raise HardwareError(
        f"{artifact.path} cannot run on this machine: {'; '.join(causes)}. "
        "Run it on that hardware, or build for this machine with `tscompile build --target host`."
    )
