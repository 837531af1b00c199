"""Failures of a build that a user can act on."""

from tsrun.errors import Error


class BuildError(Error):
    """An option is invalid, or the model cannot be compiled as asked."""


class CheckpointError(BuildError):
    """The checkpoint is missing, damaged or uses something that is not implemented."""
