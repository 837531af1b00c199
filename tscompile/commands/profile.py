"""`tscompile profile`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from tscompile.commands.options import ModelName, Revision
from tscompile.errors import BuildError


def profile(
    model: ModelName,
    output: Annotated[Path, Option("--output", "-o", help="The file for `build --expert-loads`.")] = Path("loads.json"),
    text: Annotated[Path | None, Option(help="UTF-8 text like your traffic. Default: the calibration text.")] = None,
    revision: Revision = None,
) -> None:
    """Count how often each expert is picked, for `build --tp`."""
    from tscompile.codegen.cache import replacing
    from tscompile.parallel import measure_loads

    if output.suffix != ".json" or output.is_dir() or not output.parent.is_dir():
        raise BuildError(f"cannot write to {output}. Name a .json file in a folder that exists.")
    loads = measure_loads(model, text, revision)
    with replacing(output) as file:
        file.write(json.dumps({"loads": loads}).encode())
    print(output)
