"""Collects the commits that a stage made in the checkout, and fails the stage if they are invalid or incomplete."""

from kit_core.domain.flow import BuiltinCheck, ReturnTo, Stage
from kit_worker.checkout import CollectedCommits, CommitsRejectedError
from kit_worker.flows.context import FlowContext
from kit_worker.flows.models import FlowProgress, StepResult

_MAX_LISTED_PATH_COUNT = 30


async def collect_and_checkpoint_commits(progress: FlowProgress, context: FlowContext) -> CollectedCommits:
    """Import the checkout's commits into the worker's repository, and save a bundle that any host can restore.

    Raises CommitsRejectedError if the commits fail validation.
    """
    commits = await context.checkout.collect_commits()
    if commits.head == progress.head:
        return commits
    # A retry replays the recorded steps, so it also needs those of their heads that an amend has replaced.
    step_heads = {step.head for step in progress.steps if step.head} - {context.flow_input.head}
    replaced_heads = [head for head in step_heads if not await context.repo.is_ancestor(head, commits.head)]
    bundle = commits.bundle
    if replaced_heads:
        bundle = await context.repo.create_bundle(commits.head, [context.flow_input.head], extra_shas=replaced_heads)
    await context.step_log.save_checkpoint(bundle)
    return commits


async def accept_stage_commits(
    stage: Stage, result: StepResult, progress: FlowProgress, context: FlowContext, step_key: str
) -> StepResult:
    """Collect the commits of `stage` and set `result.head`.

    Returns a failed copy of `result` if the commits are rejected, or if required changes are not committed.
    """
    if stage.role not in (None, context.flow_input.role):  # only the role that runs the flow may commit
        await context.checkout.reset_to_commit(progress.head)
        return result
    try:
        commits = await collect_and_checkpoint_commits(progress, context)
    except CommitsRejectedError as rejection:
        return _fail_without_halting(result, f"The worker refused the commits: {rejection}")
    result.head = commits.head
    if commits.head != progress.head:
        diff = await context.repo.get_diff(progress.head, commits.head)
        await context.transcript_writer.write_entry(step_key, "diff", diff, {"head": commits.head})
    if commits.dirty_paths and _requires_clean_working_tree(stage, result, progress, context):
        paths = "\n".join(commits.dirty_paths[:_MAX_LISTED_PATH_COUNT])
        advice = "These changes are not committed, and only commits count. Commit or remove them."
        return _fail_without_halting(result, f"{advice}\n{paths}")
    return result


def _requires_clean_working_tree(
    stage: Stage, result: StepResult, progress: FlowProgress, context: FlowContext
) -> bool:
    """Return True if uncommitted changes fail the run of `stage` that gave `result`."""
    if not isinstance(stage.result_check, BuiltinCheck) or stage.result_check.builtin == "verdict":
        return False
    if result.halts:  # a question or a block is postponed only once, and only if the agent can run again
        is_first_run = all(step.stage != stage.name for step in progress.steps)
        return isinstance(stage.fail_action, ReturnTo) and is_first_run
    is_reply_only = (
        result.head == context.flow_input.head
        and context.flow_input.has_merge_request
        and not progress.copy_with_step(result).should_advance_status
    )
    return result.passed and not is_reply_only


def _fail_without_halting(result: StepResult, failure: str) -> StepResult:
    """Return `result` with `failure`, and without the agent's question or `blocked` verdict.

    The agent must fix its commits before the flow halts, since the next turn would start without that work.
    """
    if result.halts:
        result.halts = False
        result.report.question = None
        result.report.status = None
        failure += "\nThen end your turn again, as you meant to."
    return result.copy_with_failure(failure)
