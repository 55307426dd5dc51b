"""The issues and descriptions that the bot writes for work that no user started."""

from collections.abc import Collection, Sequence

from kit_core.domain.causes import FlowRunPayload
from kit_core.domain.jobs import Job
from kit_core.domain.reasons import Reason
from kit_core.messages.notes import format_failure, format_wait_note, sign_as_role
from kit_core.messages.reasons import format_reason
from kit_core.policy.healing import Triage
from kit_core.text.markdown import (
    format_code,
    format_code_block,
    format_code_list,
    format_details,
    format_quote,
    join_paragraphs,
)


def format_wait_issue(username: str | None, job_id: int, reason: Reason) -> str:
    return join_paragraphs(
        format_wait_note(username, f"job {job_id}", reason),
        "While this issue is open, no other is opened for runs of this flow. The console lists all that wait.",
    )


def format_docs_description(role: str, summary: str, failure: str, commit_list: str) -> str:
    return join_paragraphs(
        sign_as_role(role, summary),
        failure and f"**The pass did not finish.** {format_failure(failure)}",
        f"It follows:\n\n{commit_list}",
    )


def format_breakage_issue(reason: Reason, diagnosis: str, evidence: str) -> str:
    return join_paragraphs(
        f"This needs a person. {format_failure(format_reason(reason))}",
        diagnosis and sign_as_role("triage", format_quote(diagnosis)),
        evidence,
        "Add the label `kit::task` to have agents fix it. Close this issue once it is fixed: while it is open, "
        "further failures of these checks are not triaged.",
    )


def format_fix_task(
    triage: Triage, check_names: Collection[str], diagnosis: str, evidence: str, max_line_count: int
) -> str:
    return join_paragraphs(
        evidence,
        f"## Triage: {triage.kind}",
        format_quote(diagnosis),
        "## Bound",
        f"Change only {format_code_list(triage.files, 1000)}, and add and remove {max_line_count} lines at most, "
        "counted together. The worker checks this. Do not skip, delete or loosen a check to make it pass. If the cause "
        "lies elsewhere, ask for `blocked`.",
        "## Acceptance criteria",
        f"- What failed in {format_code_list(check_names)} passes",
    )


def format_watch_failure_issue(error: str) -> str:
    return join_paragraphs(
        format_failure(error),
        "Its cursor is kept, and it is polled again at each interval. `kit watch list` shows its state.",
    )


def format_run_failure_issue(watch_id: str, job_id: int, failure: str) -> str:
    return join_paragraphs(
        f"The watch `{watch_id}` started it. {format_failure(failure)}",
        f"`kit show {job_id}` has the details, and `kit retry {job_id}` runs it again with the same event.",
    )


def format_run_description(
    job: Job,
    payload: FlowRunPayload,
    *,
    task: str,
    summary: str,
    failure: str,
    unverified_reasons: Sequence[str],
    input_json: str,
) -> str:
    initiator = f"The watch `{payload.watch_id}`" if payload.watch_id else format_code(payload.username)
    return join_paragraphs(
        task,
        f"{initiator} started the flow `{job.flow}` as job {job.id}.",
        failure and f"**The run failed**, and these are its commits. {format_failure(failure)}",
        f"**Not verified:** {'; '.join(unverified_reasons)}." if unverified_reasons else None,
        format_quote(summary),
        None if payload.input is None else format_details("Input", format_code_block(input_json, "json")),
    )
