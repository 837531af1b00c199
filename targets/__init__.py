"""Each chip as data. Passes ask about these properties, never about a name or the attached hardware."""

from tscompile.errors import BuildError
from tscompile.targets.cpus import CPUS
from tscompile.targets.description import SMALL_STEP, Cpu, Gpu, Provider, Rates, Target, read_schedules
from tscompile.targets.gpus import GPUS
from tscompile.targets.plugins import installed
from tscompile.targets.providers import ANY_PROVIDER, ASCEND
from tsrun.devices import processor

__all__ = [
    "SMALL_STEP",
    "TARGETS",
    "Cpu",
    "Gpu",
    "Provider",
    "Rates",
    "Target",
    "every",
    "find",
    "host",
    "read_schedules",
]

# Fastest first: this is the order in which `host` and `tsrun` try them.
TARGETS: dict[str, Target] = {target.name: target for target in (*GPUS, ASCEND, *CPUS, ANY_PROVIDER)}


def every() -> dict[str, Target]:
    """With those of other packages, each ahead of our own for its back end."""
    backends = [target.backend for target in TARGETS.values()]
    targets = [*installed(frozenset({"host", *TARGETS, *backends})), *TARGETS.values()]
    targets.sort(key=lambda target: backends.index(target.backend) if target.backend in backends else -1)
    return {target.name: target for target in targets}


def host() -> Target | None:
    """The fastest CPU target that this machine runs."""
    here = processor.identify()
    cpus = (target for target in every().values() if isinstance(target, Cpu) and target.vendor in ("", here.vendor))
    return next((target for target in cpus if not here.shortfall(target.requires)), None)


def find(name: str) -> Target:
    if target := host() if name == "host" else every().get(name):
        return target
    cause = "this machine's processor has no target" if name == "host" else f"there is no target named {name!r}"
    raise BuildError(f"{cause}. Choose from: {', '.join(every())}.")
