"""Failures that a user can act on. Each message gives the cause and the remedy."""


class Error(Exception):
    """Base of every error that tscompile and tsrun raise on purpose."""


class ArtifactError(Error):
    """The file is not a whole artifact of a format that this release reads."""


class HardwareError(Error):
    """This machine cannot run the artifact, or its device failed."""


class RequestError(Error, ValueError):
    """A prompt or a setting is invalid."""


class ContextError(RequestError):
    """A prompt does not fit the context. Agent frameworks know this by the first words of the message."""
