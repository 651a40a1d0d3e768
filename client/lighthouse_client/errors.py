"""The client's one tree of errors."""


class LighthouseError(Exception):
    """The root of every error that this package raises."""


class ConfigurationError(LighthouseError, ValueError):
    """A setting or an argument cannot work. The message names it."""


class UnavailableError(LighthouseError):
    """No instance of the lighthouse answered within the retry budget."""


class QuorumTimeoutError(LighthouseError, TimeoutError):
    """No quorum formed in time. `code` says what the lighthouse was waiting for."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class RefusedError(LighthouseError):
    """The lighthouse refused the call, and would refuse it again."""

    def __init__(self, detail: str, code: str = "", status: int = 0) -> None:
        super().__init__(detail)
        self.code = code
        self.status = status


class AuthenticationError(RefusedError):
    """The token is missing, wrong, or not valid for this job or action."""


class SupersededError(RefusedError):
    """A newer process has taken over this replica id."""


class JobFinishedError(RefusedError):
    """The job ended before this replica arrived."""
