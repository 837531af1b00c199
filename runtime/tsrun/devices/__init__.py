"""Matches an artifact's targets with this machine, and opens the best one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING

from tsrun.artifact import Artifact
from tsrun.devices import processor
from tsrun.errors import HardwareError, RequestError
from tsrun.schema import Requirements, TargetEntry

if TYPE_CHECKING:
    from tsrun.devices.base import Device
    from tsrun.devices.vendor import VendorDriver


def cpu_shortfall(requires: Requirements) -> str | None:
    """What this processor lacks, or None."""
    return processor.identify().shortfall(requires)


def driver_class(backend: str) -> type[VendorDriver]:
    if backend == "cuda":
        from tsrun.devices.cuda import CudaDriver

        return CudaDriver
    if backend == "hip":
        from tsrun.devices.hip import HipDriver

        return HipDriver
    from importlib.metadata import entry_points

    for entry in entry_points(group="tsrun.drivers", name=backend):
        driver: type[VendorDriver] = entry.load()
        return driver
    raise HardwareError(f"needs the package that has the driver for {backend}, which is not installed")


def _best_first(targets: list[TargetEntry], ordinal: int) -> Iterator[TargetEntry]:
    """A vendor's GPU targets go by architecture, newest first, then by how near their size is to this GPU's."""
    for backend, group in groupby(targets, lambda target: target["backend"]):
        ranked = list(group)
        if len(ranked) > 1 and all("multiprocessors" in target["requires"] for target in ranked):
            with suppress(HardwareError):  # opening them will say why
                found = driver_class(backend).multiprocessors(ordinal)
                ranked.sort(key=lambda target: abs(target["requires"]["multiprocessors"] - found))
                ranked.sort(key=lambda target: -target["requires"].get("capability", 0))
        yield from ranked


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

    driver = driver_class(target["backend"])(ordinal, target["requires"])  # the context starts while numpy is imported
    from tsrun.devices.gpu import GpuDevice

    return GpuDevice(artifact, target, driver, host_cache)


def _has_gpu(backend: str) -> bool:
    with suppress(HardwareError, AttributeError):  # another package's driver may be missing, or unable to tell
        return backend not in ("cpu", "onnx") and driver_class(backend).present()
    return False


def report_unused_gpus(taken: TargetEntry, failures: list[tuple[str, str]]) -> None:
    """`failures` has the back end of each target that did not open, and the cause."""
    if causes := [cause for backend, cause in failures if backend != taken["backend"] and _has_gpu(backend)]:
        import logging

        notice = "Running on %s. This machine's GPU was passed over: %s."
        logging.getLogger("tsrun").warning(notice, taken["name"], "; ".join(causes).removesuffix("."))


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
    if "ranks" in artifact.manifest and artifact.rank is None:
        from tsrun.ranks import open_ranks

        return open_ranks(artifact, chosen, device, threads, host_cache)
    failures: list[tuple[str, str]] = []
    for target in _best_first(chosen, int(ordinal or 0)):
        try:
            opened = _open_target(artifact, target, threads, int(ordinal or 0), host_cache)
        except HardwareError as error:
            failures.append((target["backend"], f"target {target['name']} {error}"))
        else:
            report_unused_gpus(target, failures)
            return target, opened
    raise HardwareError(
        f"{artifact.path} cannot run on this machine: {'; '.join(cause for _, cause in failures)}. "
        "Run it on that hardware, or build for this machine with `tscompile build --target host`."
    )
