"""Determines, with no model, whether the default branch is broken and whether that is being handled already."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from kit_core.domain.gitlab import MergeRequest, PipelineJob
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.gitlab.errors import NotFoundError
from kit_core.policy.healing import TEST_CHECK_NAME, Breakage, HealingState, get_triage_refusal, parse_reported_checks
from kit_core.policy.merge_gate import list_required_jobs
from kit_core.store.keys import HEALING_KEY
from kit_worker.flows.models import FlowProgress
from kit_worker.flows.stages.checks import run_test_stage
from kit_worker.flows.time_budget import carry_over_time, enforce_deadline
from kit_worker.jobs.ci_logs import read_failure_excerpt
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import open_command_context
from kit_worker.jobs.escalation import list_open_topics
from kit_worker.verification.configuration import get_missing_test_reason

MAX_CI_LOG_COUNT = 5
MAX_EXAMINED_COMMIT_COUNT = 10


@dataclass(frozen=True, slots=True)
class Assessment:
    breakage: Breakage
    triage_refusal: Reason | None  # set if the breakage is escalated without a triage


@dataclass(frozen=True, slots=True)
class BreakageDetector:
    """Reads the CI results of the default branch, and runs the project's `test` if they show no failure."""

    context: JobContext
    state: HealingState

    async def assess_default_branch(self, reported_shas: Sequence[str]) -> Assessment | Reason:
        """Return an unhandled breakage, or why there is nothing to do. `reported_shas` had failures, newest first."""
        context, project = self.context, self.context.project
        fix = await self._get_last_fix()
        if fix and fix.state in ("opened", "locked"):
            return Reason(ReasonCode.FIX_OPEN, reference=fix.reference)
        await project.fetch_branches()  # after the fix was read, so that the head is no older than its merge
        await project.try_refresh_definitions()
        if not project.config.healing.enabled:
            return Reason(ReasonCode.HEALING_DISABLED)
        breakage = await self._find_breakage(reported_shas, fix.merged_sha if fix else None)
        if isinstance(breakage, Reason):
            return breakage
        has_fix_failed = bool(fix and fix.merged_sha and await self._has_same_failure(fix.merged_sha, breakage))
        return Assessment(
            breakage, get_triage_refusal(self.state, breakage, fix, context.now, has_fix_failed=has_fix_failed)
        )

    async def _get_last_fix(self) -> MergeRequest | None:
        with suppress(NotFoundError):
            return await self.context.gitlab.get_merge_request(self.state.fix_iid) if self.state.fix_iid else None
        return None

    async def _find_breakage(self, reported_shas: Sequence[str], fix_sha: str | None) -> Breakage | Reason:
        """Return the failed checks that no open issue reports, or why there are none."""
        context, handled = self.context, Reason(ReasonCode.BREAKAGE_HANDLED)
        if (head := await context.project.get_default_sha()) == self.state.handled_sha:
            return handled
        reported_checks = parse_reported_checks(await list_open_topics(context))
        # CI runs the same tests, under a job name that is not known here.
        if TEST_CHECK_NAME in reported_checks and await self._get_test_failure(head):
            return handled
        sha, failed_jobs = await self._find_failed_jobs(head, reported_shas, fix_sha)
        if new_jobs := [job for job in failed_jobs if job.name not in reported_checks]:
            logs = {
                job.name: await read_failure_excerpt(context, job) if index < MAX_CI_LOG_COUNT else ""
                for index, job in enumerate(new_jobs)
            }
            return Breakage(sha, logs)
        if failed_jobs:
            return handled
        if failure := await self._get_test_failure(head):
            return Breakage(head, {TEST_CHECK_NAME: failure})
        if context.project.row.config_error:
            return Reason(ReasonCode.BREAKAGE_UNKNOWN, reason="no test ran, since the configuration is invalid")
        if missing_test_reason := get_missing_test_reason(context.config):
            return Reason(ReasonCode.BREAKAGE_UNKNOWN, reason=missing_test_reason)
        return Reason(ReasonCode.NOT_BROKEN)

    async def _find_failed_jobs(
        self, head: str, reported_shas: Sequence[str], fix_sha: str | None
    ) -> tuple[str, list[PipelineJob]]:
        """Return the newest commit with CI jobs that failed and have not passed since, and those jobs.

        On a busy branch, the pipeline of `head` has not finished when that of an earlier commit fails.
        """
        repo, passed_names = self.context.repo, set[str]()
        for sha in dict.fromkeys([head, *reported_shas[:MAX_EXAMINED_COMMIT_COUNT]]):
            if not (await repo.has_commit(sha) and await repo.is_ancestor(sha, head)):
                continue
            if fix_sha and await repo.has_commit(fix_sha) and not await repo.is_ancestor(fix_sha, sha):
                continue  # the last fix was merged later
            jobs = list_required_jobs(await self.context.gitlab.list_commit_statuses(sha))
            if failed_jobs := [job for job in jobs if job.status == "failed" and job.name not in passed_names]:
                return sha, failed_jobs
            passed_names |= {job.name for job in jobs if job.status == "success"}
        return head, []

    async def _get_test_failure(self, sha: str) -> str:
        """Return how the project's `test` fails on `sha`, or "". The result for the head is stored and reused."""
        context, state = self.context, self.state
        if state.test_result and state.test_result[0] == sha:
            return state.test_result[1]
        if context.project.row.config_error or context.config.test in (None, "pipeline"):
            return ""
        async with (
            open_command_context(context, sha) as flow_context,
            carry_over_time(flow_context),
            enforce_deadline(flow_context.usage_limiter),
        ):
            result = await run_test_stage(FlowProgress(flow_context.flow_input), flow_context, "test")
            failure = flow_context.transcript_writer.redact_secrets(result.failure)
        if sha == context.project.default_sha:
            state.test_result = sha, failure
            await context.put_value(HEALING_KEY, state)
        return failure

    async def _has_same_failure(self, sha: str, breakage: Breakage) -> bool:
        """Return whether a check of `breakage` also fails on `sha`."""
        if sha == breakage.sha:
            return True
        if not await self.context.repo.has_commit(sha):
            return False
        if TEST_CHECK_NAME in breakage.logs:
            return bool(await self._get_test_failure(sha))
        jobs = await self.context.gitlab.list_commit_statuses(sha)
        return any(job.status == "failed" and job.name in breakage.logs for job in jobs)
