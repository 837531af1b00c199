"""`tscompile package`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import tscompile
from tscompile.commands.options import ArtifactPath


def package(
    artifact: ArtifactPath,
    format: Annotated[str, Option(help="exe: one executable file. oci: a container image, as an archive.")],
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    machine: Annotated[str | None, Option(help="x86_64 or aarch64. Default: the CPU target's, or this one.")] = None,
) -> None:
    """Bundle an artifact with tsrun, for a host that has no Python."""
    print(tscompile.package(artifact, output, format=format, machine=machine))
