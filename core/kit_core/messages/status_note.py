"""The status note: the one comment on a merge request that the bot edits as the work proceeds."""

from collections.abc import Sequence
from dataclasses import dataclass

from kit_core.domain.config import Config
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState, Proof
from kit_core.domain.reasons import Reason
from kit_core.domain.status import Kind, Status
from kit_core.domain.usage import UsageTotal
from kit_core.messages.notes import format_wait
from kit_core.messages.reasons import escape_plain_text
from kit_core.text.markdown import (
    format_code,
    format_code_list,
    format_details,
    format_quote,
    format_table_row,
    join_paragraphs,
)

NO_STATUS_ACTIVITY = "No agent works on this merge request, since it has no `status::` label."


@dataclass(frozen=True, slots=True)
class TurnLink:
    """A job whose transcript the status note refers to."""

    job_id: int
    role: str


def format_activity(
    labels: LabelState, state: MergeRequestState, wait_reason: Reason | None, working_role: str | None = None
) -> str:
    """Return the sentences on what the merge request waits for, or on which role works or is next."""
    sentences = [f"Waits for {format_wait(wait_reason)}."] if wait_reason else []
    if working_role:
        sentences.append(f"The {working_role} is working.")
    elif not wait_reason:
        sentences.append(f"The {labels.role} is next.")
    if labels.status is Status.CHANGES_REQUESTED and state.repair_reason:
        sentences.append(state.repair_reason.partition("\n")[0])
    return " ".join(sentences)


def format_status_note(
    labels: LabelState,
    state: MergeRequestState,
    config: Config,
    *,
    activity: str,
    usage: UsageTotal,
    turns: Sequence[TurnLink],
    console_url: str | None,
) -> str:
    def format_link(turn: TurnLink) -> str:
        if console_url:
            return f"[{turn.role}]({console_url.rstrip('/')}/jobs/{turn.job_id})"
        return f"{turn.role} (`kit logs {turn.job_id}`)"

    verdicts = [
        f"**{status.capitalize()}: {'passed' if verdict.passed else 'changes requested'}**\n\n"
        + format_quote(verdict.summary)
        for status, verdict in state.verdicts.items()
        if verdict.patch == state.patch_id
    ]
    return join_paragraphs(
        f"### Kit Agency: {labels.status or 'no status'}",
        f"{activity}\n\nCycle {labels.cycle_count} of {config.cycle_limit} · {usage}",
        format_evidence(state, labels.kind, config.test),
        format_details("Plan", format_quote(state.plan)),
        format_details("Verdicts", join_paragraphs(*verdicts)),
        "Transcripts: " + ", ".join(map(format_link, turns)) if turns else "",
    )


def format_evidence(state: MergeRequestState, kind: Kind, test_setting: object) -> str:
    """Return the results that the worker observed itself. `test_setting` is the project's `test`."""
    paragraphs = _format_test_result(state, kind, test_setting)
    if state.is_basis_changed:
        paragraphs.append("The earlier verdicts are void, since the criteria, the `test` command or a flow changed.")
    if state.ci_state != "none":
        paragraphs.append(f"The project's pipeline: {state.ci_state}.")
    if state.proofs:
        header = "| Criterion | Test | Before | After | |\n|---|---|---|---|---|"
        paragraphs.append("\n".join([header, *map(_format_proof_row, state.proofs)]))
    elif kind is Kind.TASK and state.has_passed(Status.TESTING):
        paragraphs.append("**No proof**: no acceptance criterion was tied to a test.")
    if state.weakened_tests:
        items = (f"- {escape_plain_text(description)}" for description in state.weakened_tests)
        paragraphs.append("\n".join(["**Tests were deleted, skipped or weakened:**", *items]))
    return join_paragraphs(*paragraphs)


def _format_test_result(state: MergeRequestState, kind: Kind, test_setting: object) -> list[str]:
    if test_setting is None and kind is Kind.TASK:
        return [
            "**This project has no `test` command**, so the worker ran no test suite. Set one in `.slopkit/config.ts`."
        ]
    check = state.check
    if check is None or check.sha != state.head:
        is_expected = test_setting not in (None, "pipeline") and state.patch_id
        return ["The worker has not run the tests on the newest commit."] if is_expected else []
    if not check.command:
        return ["**Skipped:** the tests, since no path that they depend on changed."]
    result = ("passed" if check.passed else "**failed**") + (f" ({check.counts})" if check.counts else "")
    paragraphs = [f"The worker ran {format_code(check.command)} on a clean checkout of {check.sha[:8]}: {result}."]
    if check.skipped_directories:
        directories = format_code_list(check.skipped_directories)
        paragraphs.append(f"**Skipped:** the tests of {directories}, since no path that they depend on changed.")
    return paragraphs


def _format_proof_row(proof: Proof) -> str:
    criterion = escape_plain_text(proof.criterion)
    if not proof.test:
        return format_table_row(criterion, "–", "–", "–", "**no proof**")
    match proof.before, proof.after:
        case _ if proof.is_proven:
            conclusion = "proven" if proof.before == "failed" else "still holds (not new behaviour)"
        case "passed", "passed":
            conclusion = "**no proof**: it passes without the change too"
        case "not run", "passed":
            conclusion = "**no proof**: it did not run on the base"
        case _:
            conclusion = "**no proof**: it did not run and pass"
    test = format_code(proof.command if proof.test in proof.command else f"{proof.test} ({proof.command})")
    return format_table_row(criterion, test, proof.before, proof.after, conclusion)
