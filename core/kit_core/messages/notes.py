"""Markdown fragments that all of the bot's notes share."""

from kit_core.domain.jobs import Job
from kit_core.domain.reasons import Reason
from kit_core.messages.reasons import format_reason_markdown
from kit_core.text.markdown import format_code_block, join_paragraphs, truncate_middle

MAX_FAILURE_OUTPUT_LENGTH = 4000


def sign_as_role(role: str, text: str) -> str:
    name = "Barbara, the documenter" if role == "documenter" else role.capitalize()
    return f"**{name}**\n\n{text}"


def prefix_mention(username: str | None, text: str) -> str:
    """Address `text`, which starts in lower case, to `username`. With no user, capitalize it."""
    return f"@{username} {text}" if username else text[:1].upper() + text[1:]


def format_failure(failure: str) -> str:
    """Format `failure`, whose first line is a sentence and whose other lines are a command's output."""
    sentence, _, output = failure.partition("\n")
    output = output.strip()
    return join_paragraphs(sentence, output and format_code_block(truncate_middle(output, MAX_FAILURE_OUTPUT_LENGTH)))


def format_wait(reason: Reason) -> str:
    """Return the object of "waits for", with no final period."""
    return format_reason_markdown(reason).rstrip(".")


def format_wait_note(username: str | None, subject: str, reason: Reason) -> str:
    return prefix_mention(username, f"{subject} waits for {format_wait(reason)}.")


def format_final_failure(job: Job) -> str:
    return join_paragraphs(
        format_failure(f"The `{job.flow}` job failed {job.failures} times and was given up.\n{job.error}"),
        f"`kit show {job.id}` has the details, and `kit retry {job.id}` runs it again.",
    )
