"""What a build and its dry run share: the options, checked before any download, and each target's compilation."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tscompile import provenance
from tscompile import targets as catalogue
from tscompile.compilation import Compilation
from tscompile.drafts import NO_DRAFT, Draft, read_draft, serving, with_draft
from tscompile.errors import BuildError
from tscompile.frontend import PathLike, Source, read_source
from tscompile.ir.types import DEFAULT_SEQUENCES
from tscompile.parallel import Parallel
from tscompile.passes.half import refusal
from tscompile.passes.sparse import check_budget
from tscompile.quant.options import Lossy, Prepared
from tscompile.quant.store import Store
from tscompile.targets import Gpu, Provider, Target

SEQUENCE_LIMITS = (64, 128, 256)


def _choose_targets(names: Sequence[str]) -> list[Target]:
    """In the catalogue's order, fastest first."""
    found = {catalogue.find(name).name for name in ([names] if isinstance(names, str) else names or ["host"])}
    return [target for target in catalogue.every().values() if target.name in found]


@dataclass
class Planner:
    """The fields are the options of `build`."""

    targets: Sequence[str]
    lossy: Lossy
    draft: PathLike | None = None
    sparse_attention: int | None = None
    tp: int = 1
    expert_loads: PathLike | None = None
    max_context: int | None = None
    fusion_depth: int | None = None
    schedules: PathLike | None = None
    max_sequences: int = DEFAULT_SEQUENCES

    def __post_init__(self) -> None:
        for option, least in (("max_context", 2), ("fusion_depth", 0)):
            if (value := getattr(self, option)) is not None and not (isinstance(value, int) and value >= least):
                raise BuildError(f"{option} is {value!r}; give a whole number of at least {least}.")
        if self.max_sequences not in SEQUENCE_LIMITS or not isinstance(self.max_sequences, int):
            raise BuildError(f"max_sequences is {self.max_sequences!r}. Choose from {SEQUENCE_LIMITS}.")
        self.chosen = [replace(target, max_sequences=self.max_sequences) for target in _choose_targets(self.targets)]
        lossy = self.lossy
        self.parallel = Parallel(self.chosen, self.tp, self.expert_loads)
        for target in (target for target in self.chosen if isinstance(target, Provider)):
            if lossy.quant or lossy.kv_dtype:
                raise refusal(target, "dequantization", f"Leave out {'--quant' if lossy.quant else '--kv-dtype'}.")
            if self.draft not in (None, NO_DRAFT):
                raise refusal(target, "a draft model", "Leave out --draft.")
            self.draft = NO_DRAFT
        if self.sparse_attention is not None:
            others: dict[str, object] = {"--kv-dtype": lossy.kv_dtype, "--tp": self.parallel.ranks}
            check_budget(self.sparse_attention, self.chosen, others)
        self.measured = catalogue.read_schedules(Path(self.schedules)) if self.schedules else {}

    def read(
        self,
        model: PathLike,
        random_weights: bool,
        revision: str | None,
        lora: PathLike | None = None,
        head: bool = True,
    ) -> tuple[Source, Source | None]:
        """The model and its draft, which with `head` may be the checkpoint's own."""
        source = read_source(model, self.max_context, random_weights, revision, lora, head and self.draft is None)
        return source, read_draft(self.draft, source)

    @contextmanager
    def prepare(
        self, source: Source, drafter: Source | None, folder: Path | None, progress: bool
    ) -> Iterator[tuple[Prepared, Draft | None]]:
        """Calibrated weights wait in `folder`, and can be read until the context ends."""
        with closing(Store(folder)) as store, closing(Store(folder)) as draft_store:
            model, draft = self.parallel.apply(self.lossy.apply(serving(source, drafter), store, progress)), None
            if drafter:
                model, draft = with_draft(model, drafter, self.lossy, draft_store, progress)
            yield replace(model, attention_budget=self.sparse_attention), draft

    def compilations(
        self, source: Source, model: Prepared, draft: Draft | None, dump_ir: PathLike | None = None
    ) -> Iterator[Compilation]:
        """They have no buckets yet."""
        for target in self.chosen:
            if isinstance(target, Gpu):
                target = replace(target, schedules=target.schedules | self.measured)
            dump = Path(dump_ir, target.name) if dump_ir else None
            yield Compilation(source, model, target, self.fusion_depth, dump, draft)

    def record(self, source: Source, model: Prepared, draft: Draft | None) -> dict[str, object]:
        """The manifest's options."""
        lossy = self.lossy
        options: dict[str, object] = {"quant": lossy.quant, "bits": lossy.bits, "kv_dtype": lossy.kv_dtype}
        options["fusion_depth"] = self.fusion_depth
        if draft:
            options["draft"] = draft.source.info["name"]
        if self.max_sequences != DEFAULT_SEQUENCES:
            options["max_sequences"] = self.max_sequences
        if self.sparse_attention:
            options["sparse_attention"] = self.sparse_attention
        options |= {"calibrated": model.calibrated, "max_context": self.max_context}
        options |= provenance.file_options(calibration=lossy.calibration, schedules=self.schedules)
        if self.parallel.ranks:
            options |= {"tp": self.tp} | provenance.file_options(expert_loads=self.expert_loads)
        if source.tensors and (model.calibrated or lossy.kv_dtype):
            options["calibrated_on"] = provenance.arithmetic(lossy.quant)
        return options
