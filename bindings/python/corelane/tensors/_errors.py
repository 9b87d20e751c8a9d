"""The exceptions that only tensors have."""

from .._errors import Error, InvalidInputError


class MismatchError(InvalidInputError):
    """The names, shapes or dtypes to fill are not those that are published. Nothing was written."""


class VersionLostError(Error):
    """The version was withdrawn or changed before the pull had all of it. Pull again."""
