"""Runs an artifact that was built with `--tp`. One engine gives every rank the same steps."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tsrun.artifact import Artifact
from tsrun.devices import report_unused_gpus
from tsrun.errors import HardwareError
from tsrun.schema import TargetEntry

if TYPE_CHECKING:
    from tsrun.devices.base import Device

LAUNCHER_VARIABLES = ("PMI_RANK", "PMIX_RANK")  # of MPICH and its relatives, and of Open MPI


def under_mpirun() -> bool:
    return any(name in os.environ for name in LAUNCHER_VARIABLES)


def follow_unless_first(path: str | os.PathLike[str]) -> None:
    """Under `mpirun`, the other ranks work for the first from here on, and exit when it does."""
    if under_mpirun():
        with Artifact(path) as artifact:
            ranks = artifact.manifest.get("ranks")
        if ranks:
            from tsrun.ranks.mpi import world

            world(ranks)


def open_ranks(
    artifact: Artifact, targets: list[TargetEntry], device: str | None, threads: int | None, host_cache: int | None
) -> tuple[TargetEntry, Device]:
    """Tries each back end of the targets in turn."""
    from tsrun.ranks.device import Ranks, Team
    from tsrun.ranks.processes import Processes

    ranks, (kind, _, first) = artifact.manifest["ranks"], (device or "").partition(":")
    failures: list[tuple[str, str]] = []
    for backend in dict.fromkeys(target["backend"] for target in targets):
        try:
            if under_mpirun():
                from tsrun.ranks.mpi import world

                team: Team = world(ranks).claim()
            else:
                team = Processes(ranks, by_mpi=backend == "cpu")
            opened = Ranks.open(artifact, team, kind or backend, int(first or 0), threads, host_cache)
        except HardwareError as error:
            failures.append((backend, str(error)))
        else:
            report_unused_gpus(opened.target, failures)
            return opened.target, opened
    raise HardwareError(" ".join(cause for _, cause in failures))
