"""A checkpoint whose tensors go by other names than those that a family asks for."""

import re

from tscompile.checkpoint.tensors import Tensors
from tscompile.errors import CheckpointError
from tscompile.ir.quantized import Data
from tscompile.ir.types import Weight


class Renamed(Tensors):
    def __init__(self, base: Tensors, rules: dict[str, str]) -> None:
        """Each rule is a regular expression with its replacement, and they apply in order."""
        self._base = base
        self._stored: dict[str, str] = {}
        for stored in base.names:
            name = stored
            for pattern, replacement in rules.items():
                name = re.sub(pattern, replacement, name)
            if (other := self._stored.setdefault(name, stored)) != stored:
                raise CheckpointError(f"{other} and {stored} name the same tensor. Save the checkpoint again with one.")

    @property
    def names(self) -> list[str]:
        return list(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def type(self, name: str, shape: tuple[int, ...]) -> Weight:
        return self._base.type(self._stored.get(name, name), shape)

    def read(self, name: str) -> Data:
        return self._base.read(self._stored[name])

    def column_order(self, name: str) -> tuple[int, ...] | None:
        return self._base.column_order(self._stored.get(name, name))
