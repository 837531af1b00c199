"""`tscompile tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tscompile.commands.options import ModelName

SCHEDULES = Path("schedules.json")


def tune(
    model: ModelName,
    target: Annotated[str, Option(help="A GPU target that this machine has.")],
    output: Annotated[Path, Option("--output", "-o", help="Schedules are added to this file.")] = SCHEDULES,
    quant: Annotated[str | None, Option(help="Tune for this weight format: int8, int4 or fp8.")] = None,
    kv_dtype: Annotated[str | None, Option(help="Tune for an int8 KV cache.")] = None,
    bucket: Annotated[list[int] | None, Option(help="Tune only this token bucket. Repeatable.")] = None,
    seconds: Annotated[float, Option(min=0, help="Stop measuring after this long.")] = 600,
) -> None:
    """Measure schedules on the GPU, for `build --schedules`."""
    from tscompile.tune import tune as run

    run(model, target, output, bucket or [], seconds, quant=quant, kv_dtype=kv_dtype)
    print(output)
