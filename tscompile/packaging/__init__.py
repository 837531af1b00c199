"""`tscompile package`: an artifact together with everything that it needs to run."""

import os
from pathlib import Path

from tscompile.errors import BuildError
from tscompile.outputs import replacing
from tscompile.packaging import executable, image
from tscompile.packaging.pins import PINS
from tsrun.artifact import Artifact

FORMATS = {"exe": executable, "oci": image}
BACKENDS = ("cpu", "cuda", "hip")  # those that need nothing but a vendor's driver


def choose_machine(artifact: Artifact, asked: str | None) -> str:
    """A CPU target fixes the processor, and a GPU target runs beside any."""
    targets = [target for target in artifact.manifest["targets"] if target["backend"] in BACKENDS]
    if not targets:
        raise BuildError(
            f"{artifact.path} has no CPU or GPU target, and a package cannot hold another vendor's runtime. "
            "Install tsrun with pip beside that runtime."
        )
    named = [target["requires"].get("machine") for target in targets]
    here, cpus = os.uname().machine, list(filter(None, named))
    machine = asked or (here if here in cpus or not cpus else cpus[0])
    if machine not in PINS:
        raise BuildError(f"packages are made for {' and '.join(PINS)}, not {machine}. There, install tsrun with pip.")
    if machine not in named and None not in named:
        raise BuildError(f"{artifact.path} has no code for {machine}. Build it with a --target for that processor.")
    return machine


def _check_output(output: Path, artifact: Artifact) -> None:
    replaceable = not output.exists()
    if output.is_file() and not output.samefile(artifact.path):
        with output.open("rb") as file:
            replaceable = file.read(512).startswith(tuple(format.SIGNATURE for format in FORMATS.values()))
    if not (replaceable and output.parent.is_dir()):
        raise BuildError(f"cannot write to {output}. Name a new file or an earlier package, in a folder that exists.")


def package(
    artifact: str | os.PathLike[str], output: str | os.PathLike[str], *, format: str, machine: str | None = None
) -> Path:
    """Writes an `exe` or an `oci` archive, and returns its path. The options are those of the command."""
    if format not in FORMATS:
        raise BuildError(f"--format is {format!r}. Choose from: {', '.join(FORMATS)}.")
    with Artifact(artifact) as opened:
        if opened.mapping[:2] != b"PK":
            raise BuildError(f"{artifact} is already a package. Give the .tsa file.")
        if "ranks" in opened.manifest:
            raise BuildError(f"{artifact} has ranks, and a package holds no MPI or NCCL. Install tsrun with pip.")
        _check_output(path := Path(output), opened)
        machine = choose_machine(opened, machine)
        opened.check()
        with replacing(path) as file:
            FORMATS[format].write(file, opened, machine)
    return path
