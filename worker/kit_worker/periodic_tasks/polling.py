"""Finds the merge requests whose stored state differs from GitLab in a way that does not change their `updated_at`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kit_core.domain.config import Config
from kit_core.domain.gitlab import Issue, Project
from kit_core.domain.jobs import JobRequest
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import EXAMINED_STATUSES, Kind, Status
from kit_core.errors import TransientError
from kit_core.gitlab.errors import NotFoundError, RequestRefusedError
from kit_core.gitlab.project import GitLabProject
from kit_core.policy.job_requests import build_halt_request, build_reconcile_request
from kit_core.policy.merge_gate import compute_head_ci_state, is_pipeline_required
from kit_core.store.merge_requests import MergeRequestRow
from kit_worker.jobs.dependencies import WorkerDependencies


@dataclass(frozen=True, slots=True)
class MergeRequestPoller:
    """Polls the active merge requests of `project` during one sweep, whose cause key is `key`."""

    dependencies: WorkerDependencies
    project: Project
    config: Config
    key: str
    updated_issues: Sequence[Issue]
    moved_branches: Collection[str]

    @property
    def _gitlab(self) -> GitLabProject:
        return self.dependencies.gitlab.get_project_api(self.project.id)

    async def poll_merge_request(self, row: MergeRequestRow) -> JobRequest | None:
        """Return the job that brings `row` up to date, or None."""
        state, reference = row.workflow_state, IssuableReference("!", row.iid)
        issue_iids = set(state.issue_iids) - set(state.confidential_issue_iids)
        issues = [issue for issue in self.updated_issues if issue.iid in issue_iids]
        if iid := next((issue.iid for issue in issues if issue.confidential), None):
            return build_halt_request(self.project.id, reference, f"confidential:{iid}", confidential_issue_iid=iid)
        try:
            is_stale = await self._is_stale(row, has_issue_changed=bool(issues))
        except NotFoundError:
            is_stale = False
        except RequestRefusedError, TransientError:  # the sweep continues, and the job reports a lasting error
            is_stale = True
        return build_reconcile_request(self.project.id, reference, self.key) if is_stale else None

    async def _is_stale(self, row: MergeRequestRow, *, has_issue_changed: bool) -> bool:
        state = row.workflow_state
        if state.is_gate_required not in (None, self.project.pipeline_must_succeed):
            return True
        # An issue can hold the criteria. A force-push to the target changes the patch.
        # A push to the default branch has its own job.
        has_target_moved = (
            state.target_branch in self.moved_branches and state.target_branch != self.project.default_branch
        )
        if row.status in EXAMINED_STATUSES and (
            has_issue_changed
            or has_target_moved
            or await self._is_approval_lost(row)
            or await self._has_ci_changed(row)
        ):
            return True
        return await self._is_gate_missing(row)

    async def _is_approval_lost(self, row: MergeRequestRow) -> bool:
        """Return whether GitLab has reset the bot's approval, which it can do with no webhook."""
        state = row.workflow_state
        if (
            row.status != Status.APPROVED
            or state.is_approval_refused
            or not state.has_final_verdict(Kind(row.kind or Kind.TASK))
        ):
            return False
        approver_ids = [user.id for user in await self._gitlab.list_approvers(row.iid)]
        return (await self.dependencies.get_bot_user()).id not in approver_ids

    async def _has_ci_changed(self, row: MergeRequestRow) -> bool:
        state = row.workflow_state
        has_no_ci = state.ci_state == "none" and not is_pipeline_required(self.project, self.config)
        if state.head is None or state.ci_state == "passed" or has_no_ci:
            return False
        report = await self._gitlab.get_head_pipeline(await self._gitlab.get_merge_request(row.iid), state.head)
        return (
            compute_head_ci_state(report, state, self.project, self.config, self.dependencies.clock()) != state.ci_state
        )

    async def _is_gate_missing(self, row: MergeRequestRow) -> bool:
        """Return whether a newer head pipeline lacks the pending gate, so that its success would allow a merge."""
        state = row.workflow_state
        if not self.project.pipeline_must_succeed or state.posted_gate != (state.head, "pending"):
            return False
        pipeline = (await self._gitlab.get_merge_request(row.iid)).pipeline
        return pipeline is not None and pipeline.id != state.gate_pipeline_id
