"""Combines the results of steps into the result of a parallel stage or of a whole flow. This module does no I/O."""

from collections.abc import Sequence

from kit_core.domain.findings import Finding
from kit_core.domain.status import Status
from kit_core.text.markdown import format_code_block, format_code_list, join_paragraphs
from kit_worker.flows.models import FlowProgress, FlowResult, StepResult, merge_reports


def merge_parallel_results(results: Sequence[StepResult], quorum: int | None) -> StepResult:
    """Return the result of a parallel stage, which passes if `quorum` of its members pass, or by default all."""
    failed_results = [result for result in results if not result.passed]
    # A skipped stage has no vote, and a quorum cannot need more votes than there are.
    voter_count = sum(not result.skipped for result in results)
    has_passed = voter_count - len(failed_results) >= min(quorum or voter_count, voter_count)
    halting_results = [] if has_passed else [result for result in results if result.halts]
    # A later report's verdict overrides an earlier one, so the members that determined the outcome are merged last.
    merge_order = sorted(results, key=lambda result: (result in halting_results, result.passed == has_passed))
    report = merge_reports(result.report for result in merge_order)
    if not halting_results:
        report.summary = "\n\n".join(
            f"**{result.stage}**: {result.report.summary}" for result in results if result.report.summary
        )
    return StepResult(
        passed=has_passed,
        halts=bool(halting_results),
        judged=any(result.judged for result in failed_results),
        failure="" if has_passed else "\n\n".join(f"{result.stage}: {result.failure}" for result in failed_results),
        report=report,
        check=next((result.check for result in results if result.check), None),
        proofs=next((result.proofs for result in results if result.proofs is not None), None),
        text="\n\n".join(result.text for result in results if result.text),
        skipped=not voter_count,
        unverified=[reason for result in results for reason in result.unverified],
        outvoted_stages=[result.stage for result in failed_results] if has_passed else [],
        config_digest=next((result.config_digest for result in results if result.config_digest), ""),
    )


def _decide_verdict(progress: FlowProgress, *, has_passed: bool) -> tuple[Status | None, bool]:
    """Return the status that the flow requests, and whether it requests changes because of a defect in the patch.

    The status that an agent requested counts only if the flow `has_passed`.
    """
    allowed_statuses, last_step = progress.flow_input.allowed_statuses, progress.steps[-1]
    if last_step.halts and last_step.report.question:
        return None, False
    if last_step.halts and last_step.report.status is Status.BLOCKED:
        return Status.BLOCKED, False
    if has_passed:
        has_verdict = allowed_statuses and (progress.should_advance_status or progress.report.status)
        return allowed_statuses[0] if has_verdict else None, False
    if not progress.should_advance_status:
        return None, False
    if last_step.judged and Status.CHANGES_REQUESTED in allowed_statuses:
        return Status.CHANGES_REQUESTED, True
    return Status.BLOCKED, False


def build_flow_result(progress: FlowProgress, *, has_passed: bool) -> FlowResult:
    """Return the result of a flow that ended after `progress.steps`, which must not be empty."""
    report, last_step = progress.report, progress.steps[-1]
    latest_steps = {step.stage: step for step in progress.steps}.values()  # the last run of every stage
    unverified_reasons = [reason for step in latest_steps for reason in step.unverified]
    verdict, is_patch_rejected = _decide_verdict(progress, has_passed=has_passed)
    if is_patch_rejected and last_step.report.status is not Status.CHANGES_REQUESTED:
        # The worker's own check overrules the agent.
        report.summary = ""
        report.findings = [*report.findings, _build_failure_finding(last_step.failure, progress.flow_input.role)]
    if has_passed and verdict:  # a quorum or `fail_action: continue` has overruled any blocking finding
        report.findings = [
            finding.model_copy(update={"severity": "suggestion"}) if finding.severity == "blocking" else finding
            for finding in report.findings
        ]
    ignored_stages = [name for step in latest_steps for name in (step.outvoted_stages if step.passed else [step.stage])]
    if has_passed and ignored_stages:
        reason = f"{format_code_list(ignored_stages)} failed, which the flow allows"
        unverified_reasons.append(reason)
        if verdict in (Status.TESTING, Status.APPROVED):
            report.summary = join_paragraphs(f"**Not every stage passed:** {reason}.", report.summary)
    return FlowResult(
        verdict=verdict,
        head=progress.head,
        report=report,
        failure="" if has_passed or is_patch_rejected else last_step.failure,
        text=next((step.text for step in reversed(progress.steps) if step.text and step.spoken), ""),
        output=progress.output,
        last_check=progress.last_check,
        proofs=next((step.proofs for step in reversed(progress.steps) if step.proofs is not None), None),
        is_skipped=all(step.skipped for step in progress.steps),
        unverified_reasons=tuple(dict.fromkeys(unverified_reasons)),
    )


def _build_failure_finding(failure: str, role: str) -> Finding:
    """Return a blocking finding whose title is the first line of `failure`, and whose body is the rest."""
    title, _, output = failure.partition("\n")
    body = format_code_block(output.strip()) if output.strip() else ""
    return Finding(severity="blocking", title=title[:200], body=body, role=role)
