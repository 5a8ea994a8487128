"""Errors that a user can act on. The command line prints their message alone, with no traceback."""


class EveryflopError(Exception):
    """Its message names the cause, the numbers and the way out."""

    exit_status = 1


class InputError(EveryflopError, ValueError):
    """A file, option or value that the user gave is wrong."""

    exit_status = 2


class RequestError(InputError):
    """One request is wrong, and the others go on. `field` names the part at fault."""

    # Which one, if the request had several prompts.
    prompt_index: int | None = None

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    """A prompt does not fit. Each protocol has its own words for this, on which its clients shorten the history."""

    def __init__(self, prompt_tokens: int, limit: int, exact: bool = True) -> None:
        super().__init__(
            f"The prompt has {'' if exact else 'about '}{prompt_tokens:,} tokens, and the maximum context length is "
            f"{limit:,}, answer included. Shorten it or raise --max-model-len.",
            "prompt",
        )
        self.prompt_tokens, self.limit, self.exact = prompt_tokens, limit, exact


class UnavailableError(EveryflopError):
    """The engine is starting, stopping or dead. The request was not at fault."""


class OverloadedError(EveryflopError):
    """A queue is full. The same request may work shortly."""


class ModelError(EveryflopError):
    """A model cannot be fetched, understood, or fitted on the device."""
