"""Finds schedules whose compiled kernels stay within a GPU's shared memory and registers."""

from collections import defaultdict
from dataclasses import replace

from tscompile.codegen.backend import Progress
from tscompile.codegen.gpu.backend import GpuBackend
from tscompile.ir.schedule import Schedule
from tscompile.passes.fit import lighter
from tscompile.targets import Gpu


class Fitting:
    """Measured schedules are left alone, and so are spills on the chips where the rules were measured."""

    def __init__(self, target: Gpu) -> None:
        self.target = target
        self._excess: dict[str, dict[Schedule, tuple[int, int]]] = defaultdict(dict)  # shared and spilled bytes

    def changes(self, backend: GpuBackend, progress: Progress) -> dict[str, Schedule]:
        """Compiles what the back end has lowered, and gives another schedule for each problem that needs one."""
        target, kernels, changes = self.target, backend.compile(progress)[0], {}
        for (problem, schedule), symbols in backend.users.items():
            own = [kernels[symbol] for symbol in symbols if kernels[symbol]["schedule"]]
            shared = max((kernel["shared"] - target.shared_bytes for kernel in own), default=0)
            spilled = max((kernel["spilled"] for kernel in own if target.tiling), default=0)
            if str(problem) in target.schedules or (shared <= 0 and not spilled):
                continue
            tried = self._excess[str(problem)]
            tried[schedule] = (max(shared, 0), spilled)
            following = lighter(schedule, problem, target, shared > 0)
            worst = Schedule.parse(max(own, key=lambda kernel: kernel["spilled"])["schedule"])
            in_companion = shared <= 0 and worst.algorithm == "skinny" != schedule.algorithm  # see `Schedule.few`
            if in_companion and (companion := lighter(worst, problem, target, shared=False)):
                following = replace(schedule, few_stages=companion.stages)
            if following is None or following in tried:
                following = min(tried, key=tried.__getitem__)
            if following != schedule:
                changes[str(problem)] = following
        return changes
