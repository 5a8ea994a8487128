"""Errors that a user can act on. The command line prints their message alone, with no traceback."""


class EveryflopError(Exception):
    """Its message names the cause, the numbers and the way out."""

    exit_status = 1


class InputError(EveryflopError, ValueError):
    """A file, option or value that the user gave is wrong."""

    exit_status = 2


class RequestError(InputError):
    """One request is wrong, and the others go on. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ModelError(EveryflopError):
    """A model cannot be fetched, understood, or fitted on the device."""
