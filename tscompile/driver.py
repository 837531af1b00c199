"""A build from end to end: checkpoint, graph, passes, kernels, artifact."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tscompile import provenance
from tscompile import targets as catalogue
from tscompile.assembly import write_artifact
from tscompile.compilation import Compilation
from tscompile.drafts import NO_DRAFT, read_draft, serving, with_draft
from tscompile.errors import BuildError
from tscompile.expectation import expect_logits
from tscompile.frontend import PathLike, read_source
from tscompile.outputs import check_output
from tscompile.parallel import Parallel
from tscompile.passes.half import refusal
from tscompile.passes.sparse import check_budget
from tscompile.progress import bar
from tscompile.quant.options import Lossy
from tscompile.quant.store import Store
from tscompile.targets import Gpu, Provider, Target


def choose_targets(names: Sequence[str]) -> list[Target]:
    """In the catalogue's order, fastest first."""
    found = {catalogue.find(name).name for name in ([names] if isinstance(names, str) else names or ["host"])}
    return [target for target in catalogue.every().values() if target.name in found]


def build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    targets: Sequence[str] = ("host",),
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
    fusion_depth: int | None = None,
    random_weights: bool = False,
    reference: bool = True,
    schedules: PathLike | None = None,
    name: str | None = None,
    dump_ir: PathLike | None = None,
    progress: bool = False,
    **reading: Any,
) -> Path:
    """Compiles `model`, a Hub id or a folder, and returns the artifact's path. The options are those of the command."""
    for option, value, least in (("max_context", max_context, 2), ("fusion_depth", fusion_depth, 0)):
        if value is not None and not (isinstance(value, int) and value >= least):
            raise BuildError(f"{option} is {value!r}; give a whole number of at least {least}.")
    chosen = choose_targets(targets)
    lossy, parallel = Lossy(quant, bits, kv_dtype, calibration, calibrate), Parallel(chosen, tp, expert_loads)
    for target in chosen:
        if isinstance(target, Provider) and (quant or kv_dtype):
            raise refusal(target, "dequantization", f"Leave out {'--quant' if quant else '--kv-dtype'}.")
        if isinstance(target, Provider):
            if draft not in (None, NO_DRAFT):
                raise refusal(target, "a draft model", "Leave out --draft.")
            draft = NO_DRAFT
    if sparse_attention is not None:
        check_budget(sparse_attention, chosen, {"--kv-dtype": kv_dtype, "--tp": parallel.ranks})
    measured = catalogue.read_schedules(Path(schedules)) if schedules else {}
    path = check_output(Path(output), ".tsa") if output else None
    source = read_source(model, max_context, random_weights, head=draft is None, **reading)
    drafter = read_draft(draft, source)
    source.info["name"] = name or source.info["name"]
    path = path or check_output(Path(f"{source.info['name'].rpartition('/')[2]}.tsa"), ".tsa")
    options: dict[str, object] = {"quant": quant, "bits": bits, "kv_dtype": kv_dtype, "fusion_depth": fusion_depth}
    try:
        with closing(Store(path.parent)) as store, closing(Store(path.parent)) as draft_store:
            prepared, compilations, second = lossy.apply(serving(source, drafter), store, progress), [], None
            prepared = parallel.apply(prepared)
            if drafter:
                prepared, second = with_draft(prepared, drafter, lossy, draft_store, progress)
                options["draft"] = drafter.info["name"]
            if sparse_attention:
                prepared = replace(prepared, attention_budget=sparse_attention)
                options["sparse_attention"] = sparse_attention
            for target in chosen:
                if isinstance(target, Gpu):
                    target = replace(target, schedules=target.schedules | measured)
                dump = Path(dump_ir, target.name) if dump_ir else None
                compilations.append(compilation := Compilation(source, prepared, target, fusion_depth, dump, second))
                for tokens in target.buckets:
                    compilation.add_bucket(tokens)
                    if tokens >= source.info["max_context"]:
                        break
                compilation.fit(progress)
            options |= {"calibrated": prepared.calibrated, "max_context": max_context}
            options |= provenance.file_options(calibration=calibration, schedules=schedules)
            if parallel.ranks:
                options |= {"tp": tp} | provenance.file_options(expert_loads=expert_loads)
            if source.tensors and (prepared.calibrated or kv_dtype):
                options["calibrated_on"] = provenance.arithmetic(quant)
            expected = None
            if reference and source.tensors:
                with bar("Computing reference logits", progress) as report:
                    expected = expect_logits(source, prepared, report)
            write_artifact(path, source, prepared.read, compilations, options, progress, expected, parallel.ranks)
    except OSError as error:
        raise BuildError(f"cannot build {path}: {error}. Check the free space and permissions there.") from error
    return path
