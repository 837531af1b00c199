"""`tscompile inspect`."""

import json
import sys
from typing import Annotated

from typer import Option

from tscompile import summary
from tscompile.commands.options import ArtifactPath, AsJson
from tsrun.artifact import Artifact


def inspect(
    artifact: ArtifactPath,
    check: Annotated[bool, Option("--check", help="First check every member, weights too, against its hash.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show an artifact's model, targets, memory and kernels."""
    if check:
        with Artifact(artifact) as opened:
            opened.check()
            print(f"All {len(opened.manifest['sha256'])} members match their hashes.", file=sys.stderr)
    about = summary.summarise(artifact)
    print(json.dumps(about, indent=2) if as_json else summary.as_text(about))
