"""Runs flows and commands on the default branch, for work that has no merge request yet."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from kit_core.domain.causes import Cause, CommitPayload
from kit_core.domain.waits import WaitCondition
from kit_core.store.job_queries import list_earlier_starts
from kit_core.store.keys import BASELINE_KEY
from kit_worker.agent.interface import BudgetExceededError
from kit_worker.flows.context import FlowContext, UncertainEffectError
from kit_worker.flows.engine import run_flow
from kit_worker.flows.git_input import read_git_flow_input
from kit_worker.flows.models import FlowInput, FlowResult
from kit_worker.jobs.admission import build_uncertain_effect_wait, record_budget_stop
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.flow_runner import load_job_flow, open_flow_context


def _build_base_input(context: JobContext, head: str) -> FlowInput:
    return FlowInput(
        role="",
        title="",
        task="",
        branch=f"{context.config.branch_prefix}{context.job.flow}",
        target_branch=context.project.default_branch,
        base=head,
        head=head,
    )


def open_command_context(context: JobContext, head: str) -> AbstractAsyncContextManager[FlowContext]:
    """Open a checkout of `head` for a job that runs commands and no flow."""
    return open_flow_context(context, replace(_build_base_input(context, head), requires_verdict=True), target_sha=head)


async def build_default_branch_input(context: JobContext, head: str, *, title: str, task: str) -> FlowInput:
    """Return the input for the job's role to work on `task`, starting at `head`."""
    project = context.project
    role = (await project.refresh_definitions()).roles.get(context.job.role)
    git_input = await read_git_flow_input(
        project.repo, default_sha=await project.get_default_sha(), target_sha=head, head=head
    )
    return replace(
        _build_base_input(context, head),
        **git_input,
        role=context.job.role,
        title=title,
        task=task,
        should_keep_commits=role is not None and role.should_commit,
        has_merge_request=False,
    )


async def run_default_branch_flow(
    context: JobContext,
    flow_input: FlowInput,
    *,
    session_scope: str,
    spec_id: str | None = None,
    validate_work_items: Callable[[str], Awaitable[list[str]]] | None = None,
) -> FlowResult | WaitCondition:
    """Run the job's flow. The caller has checked admission and recorded the start step."""
    flow = await load_job_flow(context, context.job.flow)
    async with open_flow_context(context, flow_input, target_sha=flow_input.head, spec_id=spec_id) as flow_context:
        try:
            result = await run_flow(
                flow, replace(flow_context, validate_work_items=validate_work_items, session_scope=session_scope)
            )
        except UncertainEffectError as error:
            return build_uncertain_effect_wait(context, error)
    if isinstance(result.stop_error, BudgetExceededError):
        return await record_budget_stop(context, result.stop_error)
    return replace(result, failure=str(result.stop_error)) if result.stop_error else result


async def list_predecessor_starts(context: JobContext) -> list[Any]:
    """Return the start step of each earlier open job of this flow, or None for one that has not started.

    A job must not take over their work, since it would bring a second budget. A started job has no predecessors.
    """
    if context.steps.has_started:
        return []
    async with context.begin_read() as conn:
        return await list_earlier_starts(conn, context.job)


async def get_baseline_sha(context: JobContext, causes: Sequence[Cause[Any]]) -> str:
    """Return the default branch's head when the project was connected. Nothing in it is split or documented.

    The first call stores it: the commit before that of the first of `causes`, else the current head.
    """
    stored_sha = await context.get_value(BASELINE_KEY)
    head = await context.project.get_default_sha()  # first, since a new repository has no commit before a fetch
    if stored_sha and await context.repo.has_commit(stored_sha):
        return stored_sha
    revision = head
    if not stored_sha and causes and isinstance(commit := causes[0].payload, CommitPayload):
        revision = commit.before_sha or f"{commit.sha}^"
    sha = await context.repo.resolve_commit(revision) or head
    await context.put_value(BASELINE_KEY, sha)
    return sha
