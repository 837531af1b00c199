"""`tscompile build --recipe`."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from tscompile.errors import BuildError
from tscompile.recipe import outcome

RECIPE_OPTIONS = ("recipe", "locked", "update", "as_json")

Recipe = Annotated[Path | None, Option(help="A TOML file of builds. -o is then a folder; default: dist beside it.")]
Locked = Annotated[bool, Option("--locked", help="With --recipe: fail if a Hub model has no pin.")]
Update = Annotated[bool, Option("--update", help="With --recipe: move the pins to the latest commits.")]


def refuse(context: Context, names: Collection[str], cause: str) -> None:
    for parameter in context.command.params:
        if parameter.name in names and context.params[parameter.name] not in (parameter.default, ()):
            raise BuildError(f"{parameter.opts[0]} {cause}.")


def build_recipe(recipe: Path, output: Path | None, locked: bool, update: bool, as_json: bool) -> None:
    from tscompile.recipe.run import run_recipe

    folder = output or recipe.parent / "dist"
    outcome.clear(folder)
    outcome.write(result := run_recipe(recipe, folder, locked, update), folder)
    print(json.dumps(result, indent=2) if as_json else outcome.as_markdown(result).rstrip())
    if not result["passed"]:
        causes = (f"{build['name']}: {cause}" for build in result["builds"] for cause in outcome.causes(build))
        raise BuildError("\n".join(["not every build passed.", *causes]))
