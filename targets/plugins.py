"""Targets that other packages declare. They are imported at first use, as they import this package themselves."""

import logging
import re
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from tscompile.targets.description import Target

log = logging.getLogger("tscompile")


def _load(entry: EntryPoint, taken: set[str]) -> Target:
    target = entry.load()
    if not isinstance(target, Target):
        raise TypeError(f"it is a {type(target).__name__}, not a Target")
    if target.name != entry.name or not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", target.name):
        raise ValueError(f"its name is {target.name!r}, and must be the entry point's, in a-z, 0-9, '-', '_' and '.'")
    if target.name in taken:
        raise ValueError("that name is taken")
    return target


@cache
def installed(reserved: frozenset[str]) -> list[Target]:
    """A broken package costs only its own targets."""
    found: dict[str, Target] = {}
    for entry in sorted(entry_points(group="tscompile.targets"), key=lambda entry: (entry.name, entry.value)):
        try:
            found[entry.name] = _load(entry, {*reserved, *found})
        except Exception as error:
            log.warning(f"Left out target {entry.name} ({entry.value}): {error}. Upgrade or remove its package.")
    return list(found.values())
