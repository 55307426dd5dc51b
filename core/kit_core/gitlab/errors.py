"""The exceptions for GitLab's error responses. Timeouts, rate limits and 5xx responses raise `TransientError`."""

from kit_core.errors import KitError, TransientError


class RequestRefusedError(KitError):
    """GitLab rejected the request, and a retry would fail too. `reason` is the error text of its response."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class InvalidRequestError(RequestRefusedError):
    """A parameter is invalid, or does not apply to the resource."""


class PermissionDeniedError(RequestRefusedError):
    """The token is valid and its account may not do this, or the project has disabled the feature."""


class ConflictError(RequestRefusedError):
    """The resource exists already, or has changed since the request's parameters were read."""


class NotFoundError(RequestRefusedError):
    """The resource does not exist, or the token has no access to it."""


class AuthenticationError(TransientError):
    """The token or its account is unusable. No job caused that, so jobs are retried instead of failing."""
