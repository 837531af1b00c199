"""`tscompile build`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import tscompile
from tscompile.commands.options import MODEL, AsJson, Lora, Revision
from tscompile.commands.recipe import RECIPE_OPTIONS, Locked, Recipe, Update, build_recipe, refuse
from tscompile.ir.types import DEFAULT_SEQUENCES


def build(
    context: Context,
    model: Annotated[str | None, MODEL] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: the model's name, with .tsa.")] = None,
    target: Annotated[list[str] | None, Option(help="See `tscompile targets`. Repeatable. Default: host.")] = None,
    revision: Revision = None,
    lora: Lora = None,
    quant: Annotated[str | None, Option(help="Quantize the weights: int8, int4 or fp8.")] = None,
    kv_dtype: Annotated[str | None, Option(help="Quantize the KV cache: int8.")] = None,
    bits: Annotated[float | None, Option(help="With --quant: the mean bits a weight to aim for.")] = None,
    calibration: Annotated[Path | None, Option(help="With --quant: a UTF-8 text file to calibrate on.")] = None,
    no_calibration: Annotated[bool, Option("--no-calibration", help="With --quant: plain rounding.")] = False,
    draft: Annotated[str | None, Option(help="A small model or trained head that guesses tokens, or none.")] = None,
    tp: Annotated[int, Option(help="Split the model among this many GPUs, or CPU processes.")] = 1,
    expert_loads: Annotated[Path | None, Option(help="With --tp: a file from `tscompile profile`.")] = None,
    sparse_attention: Annotated[
        int | None, Option(help="Lossy: the most tokens of history that decoding reads.")
    ] = None,
    max_context: Annotated[int | None, Option(help="The most tokens in a sequence. Default: the model's.")] = None,
    max_sequences: Annotated[
        int, Option(help="The most requests that run at once: 64, 128 or 256.")
    ] = DEFAULT_SEQUENCES,
    fusion_depth: Annotated[int | None, Option(help="The most operations to fuse in a row; 0 is none.")] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="For benchmarks; needs only config.json.")] = False,
    no_reference: Annotated[bool, Option("--no-reference", help="Store no logits for `tsrun check`.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only report memory and predicted speed; needs no weights.")
    ] = False,
    schedules: Annotated[Path | None, Option(help="A file from `tscompile tune`.")] = None,
    name: Annotated[str | None, Option(help="What clients call the model. Default: its Hub id or folder.")] = None,
    dump_ir: Annotated[Path | None, Option(help="Write the graph after each pass into this folder.")] = None,
    recipe: Recipe = None,
    locked: Locked = False,
    update: Update = False,
    as_json: AsJson = False,
) -> None:
    """Compile a model into an artifact, or build all that a recipe lists."""
    if recipe:
        refuse(context, {*context.params} - {*RECIPE_OPTIONS, "output"}, "cannot go with --recipe. Leave it out")
        build_recipe(recipe, output, locked, update, as_json)
        return
    refuse(context, RECIPE_OPTIONS, "needs --recipe. Leave it out")
    if model is None:
        raise tscompile.BuildError("there is nothing to build. Give a model, or --recipe FILE.")
    options: dict[str, Any] = {"quant": quant, "bits": bits, "kv_dtype": kv_dtype, "calibration": calibration}
    options |= {"calibrate": not no_calibration, "draft": draft, "sparse_attention": sparse_attention}
    options |= {"tp": tp, "expert_loads": expert_loads, "max_context": max_context, "fusion_depth": fusion_depth}
    options |= {"targets": target or ["host"], "revision": revision, "schedules": schedules}
    options["max_sequences"] = max_sequences
    if dry_run:
        from tscompile.forecast import forecast

        print(*forecast(model, **options), sep="\n\n")
        return
    options |= {"lora": lora, "random_weights": random_weights, "reference": not no_reference}
    print(tscompile.build(model, output, name=name, dump_ir=dump_ir, progress=True, **options))
