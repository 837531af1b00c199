"""`tscompile profile`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from tscompile.commands.options import ModelName, Revision
from tscompile.outputs import check_output, replacing


def profile(
    model: ModelName,
    output: Annotated[Path, Option("--output", "-o", help="The file for `build --expert-loads`.")] = Path("loads.json"),
    text: Annotated[Path | None, Option(help="UTF-8 text like your traffic. Default: the calibration text.")] = None,
    revision: Revision = None,
) -> None:
    """Count how often each expert is picked, for `build --tp`."""
    from tscompile.parallel import measure_loads

    check_output(output, ".json")
    loads = measure_loads(model, text, revision)
    with replacing(output) as file:
        file.write(json.dumps({"loads": loads}).encode())
    print(output)
