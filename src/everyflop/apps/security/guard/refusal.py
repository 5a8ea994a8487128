"""How the guard says no."""

from everyflop.core.errors import EveryflopError


class Refusal(EveryflopError):
    """A request that the guard does not pass on, or an answer that it cannot vouch for.

    `code` is a fixed word, safe to log. `status` is the HTTP status that goes with it.
    """

    def __init__(self, message: str, code: str, status: int = 400, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.retry_after_s = retry_after_s


def malformed(message: str) -> Refusal:
    return Refusal(message, "invalid_request")
