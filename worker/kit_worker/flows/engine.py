"""Runs a flow from its last recorded step to its end, and records the result of every step."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import replace

from kit_core.domain.flow import BuiltinAction, Exec, Flow, Parallel, Stage, ToolAction
from kit_core.errors import KitError, TransientError
from kit_core.policy.flow_execution import FlowEnd, NextStage, RecordedStep, add_test_gate, get_next_step
from kit_worker.agent.interface import AgentError, BudgetExceededError, TimeBudgetExceededError
from kit_worker.checkout import CommitsRejectedError
from kit_worker.flows.commits import accept_stage_commits, collect_and_checkpoint_commits
from kit_worker.flows.context import FlowContext
from kit_worker.flows.models import FlowProgress, FlowResult, StepResult
from kit_worker.flows.results import build_flow_result, merge_parallel_results
from kit_worker.flows.stages import checks
from kit_worker.flows.stages.agent import run_agent_stage
from kit_worker.flows.stages.evidence import run_evidence_stage
from kit_worker.flows.stages.project_tool import run_project_tool_stage
from kit_worker.flows.step_results import get_recorded_step_result, record_step_result
from kit_worker.flows.time_budget import carry_over_time, enforce_deadline
from kit_worker.sandbox.interface import DiskLimitError


async def run_flow(flow: Flow, context: FlowContext) -> FlowResult:
    """Run `flow`, followed by the project's `test`. Steps that `context.step_log` has as done are not repeated.

    An exceeded budget, an AgentError or a full disk gives a result with `stop_error` and no verdict. A TransientError
    is raised. In both cases the commits made so far are checkpointed.
    """
    flow_input = context.flow_input
    flow = add_test_gate(flow, flow_input.role, should_keep_commits=flow_input.should_keep_commits)
    progress = FlowProgress(flow_input)
    try:
        async with carry_over_time(context):
            while isinstance(position := _get_position(flow, progress), NextStage):
                progress = progress.copy_with_step(await _run_step(flow, position, progress, context))
    except (BudgetExceededError, AgentError, DiskLimitError) as error:
        return await _stop_flow(error, progress, context)
    except TransientError:  # the job may be retried on another host, which lacks this checkout
        if flow_input.should_keep_commits:
            with suppress(KitError):
                await collect_and_checkpoint_commits(progress, context)
        raise
    return build_flow_result(progress, has_passed=position.has_passed)


def _get_position(flow: Flow, progress: FlowProgress) -> NextStage | FlowEnd:
    return get_next_step(flow, [RecordedStep(step.passed, step.halts) for step in progress.steps])


async def _stop_flow(error: KitError, progress: FlowProgress, context: FlowContext) -> FlowResult:
    """Checkpoint the commits of the step that `error` interrupted, and return a result with no verdict."""
    interrupted_step = StepResult()
    stop_error = error
    try:
        # Collecting waits for `setup`. Until that has finished, this attempt cannot have made a commit.
        if context.flow_input.should_keep_commits and (
            not isinstance(error, TimeBudgetExceededError) or await _is_checkout_ready(context)
        ):
            interrupted_step.head = (await collect_and_checkpoint_commits(progress, context)).head
    except CommitsRejectedError as rejection:
        # After a grant, the job continues in the same checkout, so its commits are not lost.
        if not isinstance(error, BudgetExceededError):
            stop_error = AgentError(f"{error}\nIts commits were refused too, and are not kept: {rejection}")
    result = build_flow_result(progress.copy_with_step(interrupted_step), has_passed=False)
    return replace(result, verdict=None, stop_error=stop_error)


async def _is_checkout_ready(context: FlowContext) -> bool:
    try:
        async with asyncio.timeout(0):
            await context.checkout.wait_until_ready()
    except TimeoutError:
        return False
    return True


async def _wait_for_checkout(context: FlowContext) -> None:
    async with enforce_deadline(context.usage_limiter):
        await context.checkout.wait_until_ready()


async def _run_step(
    flow: Flow, next_stage: NextStage, progress: FlowProgress, context: FlowContext, *, is_sequential: bool = True
) -> StepResult:
    """Run the action of `next_stage`, accept its commits, run its result check, and record the result.

    `is_sequential` is False for a member of a parallel stage, whose commits are not collected.
    """
    stage, action, step_key = next_stage.stage, next_stage.stage.action, next_stage.key
    if result := get_recorded_step_result(context, step_key):
        return result
    resumed_step = context.step_log.get_step(step_key)
    if resumed_step is None and not isinstance(action, ToolAction):
        await context.step_log.record_step(step_key, "started")

    async def run_member(member: Stage) -> StepResult:
        return await _run_step(flow, replace(next_stage, stage=member), progress, context, is_sequential=False)

    try:
        async with asyncio.timeout(stage.timeout) as stage_timeout:
            if isinstance(action, Parallel):
                result = await _run_parallel_stage(action, run_member)
            elif action == "agent":
                if resumed_step:  # a resumed stage waits for `setup` before its turn starts
                    await _wait_for_checkout(context)
                result = await run_agent_stage(
                    flow, next_stage, progress, context, is_sequential=is_sequential, resumed_step=resumed_step
                )
            else:
                async with enforce_deadline(context.usage_limiter):
                    result = await _run_action(next_stage, action, progress, context)
    except TimeoutError:
        if not stage_timeout.expired():
            raise
        result = StepResult(passed=False, failure=f"The stage `{stage.name}` ran out of its {stage.timeout:g} seconds.")
    if is_sequential and context.flow_input.should_keep_commits and checks.is_mutating_stage(stage):
        if not await _is_checkout_ready(context):
            await _wait_for_checkout(context)
        result = await accept_stage_commits(stage, result, progress, context, step_key)
    if result.passed and not result.halts:
        async with enforce_deadline(context.usage_limiter) if isinstance(stage.result_check, Exec) else nullcontext():
            result = await checks.run_result_check(stage, result, progress, context, step_key)
    result.stage = stage.name
    await record_step_result(context, step_key, result)
    return result


async def _run_action(
    next_stage: NextStage, action: Exec | BuiltinAction | ToolAction, progress: FlowProgress, context: FlowContext
) -> StepResult:
    if isinstance(action, Exec):
        return await checks.run_command_stage(next_stage.stage, action, progress, context, next_stage.key)
    if isinstance(action, ToolAction):
        return await run_project_tool_stage(action.tool, progress, context, next_stage.key)
    if action.builtin == "evidence":
        return await run_evidence_stage(progress, context, next_stage.key)
    return await checks.run_test_stage(progress, context, next_stage.key)


async def _run_parallel_stage(
    action: Parallel, run_member: Callable[[Stage], Coroutine[None, None, StepResult]]
) -> StepResult:
    """Run the members of `action` concurrently. The first exception cancels the other members and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_member(stage)) for stage in action.parallel]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return merge_parallel_results([task.result() for task in tasks], action.quorum)
