"""What this machine's processor is and can do, as Linux reports it."""

import os
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tsrun.schema import Requirements

CPUINFO = Path("/proc/cpuinfo")
T_HEAD = "0x5b7"


class Processor(NamedTuple):
    machine: str
    vendor: str
    features: set[str]

    def shortfall(self, requires: Requirements) -> str | None:
        """What it lacks, or None."""
        if self.machine != requires["machine"]:
            return f"needs a processor of type {requires['machine']}, and this one is {self.machine}"
        missing = [feature for feature in requires["features"] if feature not in self.features]
        names = ", ".join("RVV 1.0" if feature == "v" else feature for feature in missing)
        return f"needs {names}, which this processor lacks" if missing else None


def _riscv_features(fields: dict[str, str]) -> set[str]:
    """Vendors' kernels also write `v` for the 0.7.1 draft of the first XuanTie cores, which is another encoding."""
    letters, *named = fields.get("isa", "").removeprefix("rv64").split("_")
    draft = "0.7.1" in fields.values() or (fields.get("mvendorid"), fields.get("marchid")) == (T_HEAD, "0x0")
    return {*letters, *named} - ({"v"} if draft else set())


def identify() -> Processor:
    """Reads only as far as the first core's description, as the file is slow to make on a large machine."""
    with CPUINFO.open(encoding="utf-8", errors="replace") as info:
        lines = (line.lower().partition(":") for line in info)
        first = takewhile(lambda line: (line[0].strip(), line[2].strip()) != ("processor", "1"), lines)
        fields = {name.strip(): value.strip() for name, _, value in first}
    machine, listed = os.uname().machine, fields.get("flags") or fields.get("features", "")
    features = _riscv_features(fields) if machine == "riscv64" else set(listed.split())
    return Processor(machine, fields.get("vendor_id") or fields.get("cpu implementer", ""), features)
