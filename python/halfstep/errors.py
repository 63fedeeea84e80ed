class Error(Exception):
    """Whatever this package raises of its own. `code` names the gRPC status, if there was one."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Invalid(Error, ValueError):
    """The job, the path or the name is wrong."""


class Unreachable(Error, ConnectionError):
    """The coordinator did not answer."""


class NotAllowed(Error):
    """The token is missing, unknown, or of another role."""


class JobFailed(Error):
    """The job ended without its model."""
