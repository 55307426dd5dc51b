"""The bot's notes on work items: tasks from issues, splits and syncs."""

from collections.abc import Sequence

from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.status import Kind
from kit_core.messages.notes import format_failure, prefix_mention
from kit_core.text.markdown import format_code_block, format_quote, join_paragraphs

CONFIDENTIAL_ISSUE_REPLY = (
    "Kit Agency does not work on confidential issues, since the merge request and its commits would not be."
)


def format_work_location(merge_request: MergeRequest) -> str:
    return f"This is being worked on in {merge_request.reference}. Mention a role there."


def format_split_result(username: str | None, changes: Sequence[str], summary: str, failure: str) -> str:
    if failure:
        advice = "Nothing was opened. Edit the file on the default branch to have it split again."
        return join_paragraphs(prefix_mention(username, "the split failed."), format_failure(failure), advice)
    change_list = "\n".join(f"- {change}" for change in changes)
    result = f"This is now split:\n\n{change_list}" if changes else "The edit needs no other change."
    return join_paragraphs(result, format_quote(summary))


def format_closing_proposal(username: str | None, parent_id: str, child_kind: Kind) -> str:
    text = f"after the edit of `{parent_id}`, this {child_kind} seems no longer needed. Close it if you agree."
    return prefix_mention(username, text)


def format_sync_diagnostics(diagnostics: str) -> str:
    return join_paragraphs(
        "Nothing was synced from this branch. `kit validate` checks these files offline.",
        format_code_block(diagnostics),
    )


def format_sync_refusal(error: str, job_id: int) -> str:
    return join_paragraphs(
        format_code_block(error), f"Once that is fixed, `kit retry {job_id}` or the next push syncs again."
    )
