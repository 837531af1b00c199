"""`tscompile inspect`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tscompile import summary
from tscompile.commands.options import ArtifactPath, AsJson
from tscompile.errors import BuildError
from tsrun.artifact import Artifact


def inspect(
    artifact: ArtifactPath,
    check: Annotated[bool, Option("--check", help="First check every member, weights too, against its hash.")] = False,
    html: Annotated[Path | None, Option(help="Write one page: fusion, memory, bits and the roofline.")] = None,
    profile: Annotated[list[Path] | None, Option(help="With --html: from `tsrun bench --profile`. Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show an artifact's model, targets, memory and kernels."""
    if (html and as_json) or (profile and not html):
        raise BuildError("--profile needs --html, which cannot go with --json. Give --html or --json.")
    if check:
        with Artifact(artifact) as opened:
            opened.check()
            print(f"All {len(opened.manifest['sha256'])} members match their hashes.", file=sys.stderr)
    if html:
        from tscompile.report.page import write_page

        write_page(artifact, html, profile or [])
        print(html)
        return
    about = summary.summarise(artifact)
    print(json.dumps(about, indent=2) if as_json else summary.as_text(about))
