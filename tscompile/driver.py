"""A build from end to end: checkpoint, graph, passes, kernels, artifact."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tscompile.assembly import write_artifact
from tscompile.checkpoint.files import brief
from tscompile.compilation import Compilation
from tscompile.errors import BuildError
from tscompile.expectation import expect_logits
from tscompile.frontend import PathLike
from tscompile.ir.types import DEFAULT_SEQUENCES
from tscompile.outputs import check_output
from tscompile.planning import Planner
from tscompile.progress import bar
from tscompile.quant.options import Lossy
from tsrun.text.template import ADD_TEMPLATE

log = logging.getLogger("tscompile")


def _lower(compilation: Compilation, max_context: int, schedules: PathLike | None, progress: bool) -> Compilation:
    try:
        for tokens in compilation.target.buckets:
            compilation.add_bucket(tokens)
            if tokens >= max_context:
                break
        compilation.fit(progress)
    except Exception as error:  # an edited schedule can fail anywhere in a template or in Triton
        if not schedules or isinstance(error, BuildError | OSError):
            raise
        raise BuildError(
            f"the kernels do not compile with {schedules} ({brief(error)}). Write it again with `tscompile tune`."
        ) from error
    return compilation


def build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    targets: Sequence[str] = ("host",),
    revision: str | None = None,
    lora: PathLike | None = None,
    quant: str | None = None,
    bits: float | None = None,
    kv_dtype: str | None = None,
    calibration: PathLike | None = None,
    calibrate: bool = True,
    draft: PathLike | None = None,
    sparse_attention: int | None = None,
    tp: int = 1,
    expert_loads: PathLike | None = None,
    max_context: int | None = None,
    max_sequences: int = DEFAULT_SEQUENCES,
    fusion_depth: int | None = None,
    random_weights: bool = False,
    reference: bool = True,
    schedules: PathLike | None = None,
    name: str | None = None,
    dump_ir: PathLike | None = None,
    progress: bool = False,
) -> Path:
    """Compiles `model`, a Hub id or a folder, and returns the artifact's path. The options are those of the command."""
    lossy = Lossy(quant, bits, kv_dtype, calibration, calibrate)
    planner = Planner(
        targets, lossy, draft, sparse_attention, tp, expert_loads, max_context, fusion_depth, schedules, max_sequences
    )
    path = check_output(Path(output), ".tsa") if output else None
    source, drafter = planner.read(model, random_weights, revision, lora, head=not random_weights)
    source.info["name"] = name or source.info["name"]
    path = path or check_output(Path(f"{source.info['name'].rpartition('/')[2]}.tsa"), ".tsa")
    if source.tokenizer and source.info["chat"]["template"] is None:
        log.warning(f"The checkpoint has no chat template, so the artifact takes only plain prompts. {ADD_TEMPLATE}")
    try:
        with planner.prepare(source, drafter, path.parent, progress) as (prepared, second):
            compilations = [
                _lower(compilation, source.info["max_context"], schedules, progress)
                for compilation in planner.compilations(source, prepared, second, dump_ir)
            ]
            problems = {choice["problem"] for c in compilations for bucket in c.buckets for choice in bucket["choices"]}
            if schedules and problems.isdisjoint(planner.measured):
                log.warning(f"{schedules} has no schedule for these kernels. Tune with this model and these options.")
            expected = None
            if reference and source.tensors:
                with bar("Computing reference logits", progress) as report:
                    expected = expect_logits(source, prepared, report)
            options, ranks = planner.record(source, prepared, second), planner.parallel.ranks
            write_artifact(path, source, prepared.read, compilations, options, progress, expected, ranks)
    except OSError as error:
        raise BuildError(f"cannot build {path}: {error}. Check the free space and permissions there.") from error
    return path
