"""The cores and the memory that this process may use, within its container's limits."""

import math
import mmap
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def _limit(name: str) -> list[int]:
    """The numbers in a file of the control group, or none if it sets no limit."""
    words = (CGROUP / name).read_bytes().split() if (CGROUP / name).exists() else [b"max"]
    return [] if b"max" in words else list(map(int, words))


def default_threads() -> int:
    """One for each physical core."""
    cpus = os.sched_getaffinity(0)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus]
    cores = len({path.read_bytes() if path.exists() else path for path in siblings})
    quota, period = _limit("cpu.max") or (cores, 1)
    return min(cores, math.ceil(quota / period))


def memory_bytes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *_limit("memory.max")])
