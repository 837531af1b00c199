"""Compiles a language model ahead of time into one artifact for `tsrun`."""

from typing import TYPE_CHECKING, Any

from tscompile.errors import BuildError, CheckpointError

if TYPE_CHECKING:
    from tscompile.driver import build
    from tscompile.packaging import package

__all__ = ["BuildError", "CheckpointError", "build", "package"]


def __getattr__(name: str) -> Any:
    """The driver imports torch, which `tscompile targets` and the compile workers do without."""
    if name == "build":
        from tscompile.driver import build

        return build
    if name == "package":
        from tscompile.packaging import package

        return package
    raise AttributeError(name)
