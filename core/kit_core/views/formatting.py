"""Formats values of views as text, for explanations and for the terminal."""

from datetime import datetime

from kit_core.views.types import JobRow, JobView, Timestamp

_RUNNING_PHRASES = frozendict({None: "is running", "pause": "is being paused", "cancel": "is being stopped"})
_FINISHED_PHRASES = frozendict(done="ended", failed="failed", cancelled="was stopped")


def format_sentence(text: str) -> str:
    """Capitalize `text` and end it with exactly one period."""
    return text[:1].upper() + text[1:].rstrip(". \n") + "."


def format_timestamp(timestamp: Timestamp) -> str:
    return f"{datetime.fromisoformat(timestamp):%Y-%m-%d %H:%M:%S} UTC"


def format_job_name(job: JobRow) -> str:
    return f"job {job['id']} ({job['role'] or job['flow']})"


def summarize_job_reason(job: JobRow) -> str:
    """Return the first line of the reason of `job`, or of its last error if it has no reason."""
    return (job["reason"] or job["error"]).partition("\n")[0]


def describe_job_state(job: JobView) -> str:
    """Return a verb phrase for the state of `job`, to follow its name in a sentence."""
    match job["state"]:
        case "running":
            return _RUNNING_PHRASES[job["stop"]]
        case "parked":
            return f"waits for {job['waits_for']}"
        case "waiting" | "paused":
            return f"is {job['state']}: {job['waits_for']}"
    phrase = _FINISHED_PHRASES[job["state"]]
    if reason := summarize_job_reason(job):
        phrase += f": {reason}"
    if job["retried_as"]:
        phrase += f"; job {job['retried_as']} is its retry"
    return phrase


def format_job_sentence(job: JobView) -> str:
    """Return a sentence with the name and the state of `job`."""
    return format_sentence(f"{format_job_name(job)} {describe_job_state(job)}")
