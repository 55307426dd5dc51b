"""Base exceptions: errors that a user must fix, transient errors that are retried, and the loss of a lease."""


class KitError(Exception):
    """An expected failure. Its message is shown to users, so it names the cause and the remedy."""


class TransientError(KitError):
    """GitLab, a model or the network is temporarily unavailable. The job backs off without using an attempt.

    `retry_after` is the delay in seconds that the server requested, if any.
    """

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class DiskFullError(TransientError):
    """A disk is full. This is transient, because the job that detected it is not at fault."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"The worker's disk is full ({detail})")


class LeaseLostError(Exception):
    """The job's lease was lost. Another worker may own the job, so this worker must not write for it again."""
