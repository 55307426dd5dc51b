"""Runs the checks that do not rely on an agent's report: the project's `test`, commands, and stages' `result_check`."""

import shlex
from collections.abc import Mapping, Sequence

from kit_core.domain.flow import BuiltinCheck, Exec, Stage, ToolAction
from kit_core.domain.merge_request_state import CheckResult
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.status import Status
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.loader import load_work_items
from kit_core.policy import affected_tests
from kit_core.policy.flow_execution import TEST_GATE_STAGE, has_verdict_check
from kit_core.text.markdown import format_code, format_code_list, truncate_middle
from kit_worker.checkout.protected_paths import read_symlinks
from kit_worker.checkout.setup_plan import build_strict_script, list_directory_commands
from kit_worker.flows.context import FlowContext
from kit_worker.flows.models import FlowProgress, StepResult
from kit_worker.sandbox.interface import CHECKOUT_DIRECTORY, CommandResult, Sandbox
from kit_worker.verification import junit
from kit_worker.verification.command_results import MAX_COMMAND_OUTPUT_LENGTH, format_command_result, get_setup_failure
from kit_worker.verification.configuration import compute_config_digest, get_missing_test_reason

_REGULAR_FILE_MODE = "100644"
_MAX_LISTED_TEST_COUNT = 20


async def run_logged_command(
    sandbox: Sandbox, command: str | Sequence[str], context: FlowContext, step_key: str, *, directory: str = ""
) -> CommandResult:
    """Run `command`, a shell script or an argv, in the checkout's `directory`. Write its output to the transcript."""
    timeout_seconds = context.definitions.config.sandbox.timeout_minutes * 60
    script = build_strict_script(command) if isinstance(command, str) else command
    result = await sandbox.run_command(script, cwd=f"{CHECKOUT_DIRECTORY}/{directory}", timeout=timeout_seconds)
    command_line = command if isinstance(command, str) else shlex.join(command)
    await context.transcript_writer.write_entry(
        step_key, "output", result.output, {"command": command_line, "exit_code": result.exit_code}
    )
    return result


async def run_test_stage(progress: FlowProgress, context: FlowContext, step_key: str) -> StepResult:
    """Run the project's `test` on a clean checkout of `progress.head`, or return a result that says why it did not.

    A passed check of the same commit and commands is reused.
    """
    config, head = context.definitions.config, progress.head
    result = StepResult(config_digest=compute_config_digest(config))
    if skip_reason := _get_test_skip_reason(progress, context, step_key):
        result.skipped = True
        result.unverified = [skip_reason]
        return result
    commands = dict(list_directory_commands(config.test))
    skipped_directories = await _find_skipped_directories(list(commands), head, context)
    commands = {directory: command for directory, command in commands.items() if directory not in skipped_directories}
    check = CheckResult(
        sha=head, command="; ".join(commands.values()), passed=True, skipped_directories=skipped_directories
    )
    last_check = progress.last_check
    if last_check and last_check.passed and _is_same_check(last_check, check):
        check = last_check
    elif commands:
        check.output, check.counts = await _run_tests(commands, head, context, step_key)
        check.passed = not check.output
    result.check = check
    result.skipped = not commands
    if skipped_directories:
        subject = f"the tests of {format_code_list(skipped_directories)} were skipped" if commands else "no test ran"
        result.unverified = [f"{subject}, since no path that the tests depend on changed"]
    return result if check.passed else result.copy_with_failure(check.output, is_patch_fault=True)


def _is_same_check(first: CheckResult, second: CheckResult) -> bool:
    return (
        first.sha == second.sha
        and first.command == second.command
        and first.skipped_directories == second.skipped_directories
    )


def _get_test_skip_reason(progress: FlowProgress, context: FlowContext, step_key: str) -> str | None:
    """Return a clause that says why the step `step_key` runs no test, or None if it must run them."""
    flow_input = context.flow_input
    if reason := get_missing_test_reason(context.definitions.config):
        return reason
    is_planning = flow_input.allowed_statuses[:1] == (Status.DEVELOPING,)
    has_nothing_to_verify = progress.head == flow_input.head and (not progress.should_advance_status or is_planning)
    is_required = flow_input.should_always_test and not step_key.startswith(f"{TEST_GATE_STAGE}.")
    return "no test ran, since the run made no commit" if has_nothing_to_verify and not is_required else None


async def _find_skipped_directories(directories: list[str], head: str, context: FlowContext) -> list[str]:
    """Return those of the test `directories` that the changes from `flow_input.base` to `head` cannot affect."""
    repo, config, base = context.repo, context.definitions.config, context.flow_input.base
    changes = await repo.list_changes(base, head)
    changed_paths = {path for change in changes for path in (change.path, change.old_path) if path}
    planning_paths = set(filter(affected_tests.is_planning_file, changed_paths))
    if not changed_paths or (planning_paths != changed_paths and not config.test_dependencies):
        return []
    entries = await repo.list_tree_entries(head)
    if planning_paths:
        base_entries = await repo.list_tree_entries(base, SLOPKIT_DIRECTORY)
        modes = {tree[path].mode for tree in (entries, base_entries) for path in planning_paths if path in tree}
        symlinks = await read_symlinks(repo, entries)
        if modes == {_REGULAR_FILE_MODE} and not affected_tests.can_reach_planning_files(config, symlinks.targets):
            changed_paths -= planning_paths
    if not changed_paths:
        return directories
    return affected_tests.find_unaffected_directories(directories, config.test_dependencies, changed_paths, entries)


async def _run_tests(commands: Mapping[str, str], head: str, context: FlowContext, step_key: str) -> tuple[str, str]:
    """Run `commands`, keyed by directory, until one fails. Return the failure, empty if none, and the JUnit counts."""
    report_pattern = context.definitions.config.junit
    async with context.checkout.open_clean_checkout(head) as clean_checkout:
        if failure := get_setup_failure(clean_checkout):
            return failure, ""
        await junit.delete_junit_reports(clean_checkout.sandbox, report_pattern)
        for directory, command in commands.items():
            result = await run_logged_command(clean_checkout.sandbox, command, context, step_key, directory=directory)
            if not result.is_success:
                location = "" if directory == "." else f" of {format_code(directory)}"
                subject = f"On a clean checkout{location}, the project's test `{command}`"
                failure = format_command_result(subject, result)
                break
        cases = await junit.read_junit_reports(clean_checkout.sandbox, report_pattern)
    if not failure and (failed_names := [case.name for case in cases if case.outcome == "failed"]):
        listed_names = ", ".join(failed_names[:_MAX_LISTED_TEST_COUNT])
        failure = f"The project's test exited with 0, but its JUnit report has failures.\n{listed_names}"
    counts = "no JUnit report was read" if report_pattern and not cases else junit.format_case_counts(cases)
    return failure or "", counts


def is_mutating_stage(stage: Stage) -> bool:
    """Return True if `stage` runs in the agent's checkout and may change it.

    A command with no `result_check` is itself a check, and runs on a clean checkout instead.
    """
    return (
        stage.action == "agent"
        or isinstance(stage.action, ToolAction)
        or (isinstance(stage.action, Exec) and stage.result_check != "none")
    )


async def run_command_stage(
    stage: Stage, action: Exec, progress: FlowProgress, context: FlowContext, step_key: str
) -> StepResult:
    return await _run_exec(
        action, StepResult(), progress.head, context, step_key, should_use_clean_checkout=not is_mutating_stage(stage)
    )


async def _run_exec(
    action: Exec, result: StepResult, head: str, context: FlowContext, step_key: str, *, should_use_clean_checkout: bool
) -> StepResult:
    """Run `action` in the agent's checkout or in a clean checkout of `head`, and return `result` with the outcome."""
    if should_use_clean_checkout:
        async with context.checkout.open_clean_checkout(head) as clean_checkout:
            if failure := get_setup_failure(clean_checkout):
                return result.copy_with_failure(failure, is_patch_fault=True)
            command_result = await run_logged_command(clean_checkout.sandbox, action.exec, context, step_key)
    else:
        await context.checkout.wait_until_ready()
        command_result = await run_logged_command(context.checkout.sandbox, action.exec, context, step_key)
    result.text = result.text or truncate_middle(command_result.output, MAX_COMMAND_OUTPUT_LENGTH)
    result.skipped = False
    if command_result.is_success:
        return result
    failure = format_command_result(f"`{shlex.join(action.exec)}`", command_result)
    return result.copy_with_failure(failure, is_patch_fault=True)


async def run_result_check(
    stage: Stage, result: StepResult, progress: FlowProgress, context: FlowContext, step_key: str
) -> StepResult:
    """Apply `stage.result_check` to the passed `result` of the stage's action. Return `result`, or a failed copy."""
    check, flow_input = stage.result_check, context.flow_input
    new_progress = progress.copy_with_step(result)
    if isinstance(check, Exec):
        is_author_stage = flow_input.should_keep_commits and stage.action == "agent"
        return await _run_exec(
            check, result, new_progress.head, context, step_key, should_use_clean_checkout=is_author_stage
        )
    if has_verdict_check(stage) and not flow_input.allowed_statuses and stage.role in (None, flow_input.role):
        result.unverified = [f"the stage `{stage.name}` gave no verdict, since the run has no status to change"]
    if not isinstance(check, BuiltinCheck) or check.builtin == "verdict":
        return result
    if check.builtin == "work-items" and (problems := await _list_work_item_problems(new_progress.head, context)):
        return result.copy_with_failure("The work items are not valid.\n" + "\n".join(problems))
    if (
        new_progress.should_advance_status
        and flow_input.allowed_statuses
        and not flow_input.has_unreviewed_work
        and not await context.repo.list_changes(flow_input.head, new_progress.head)
    ):
        next_status = flow_input.allowed_statuses[0]
        return result.copy_with_failure(
            f"The {flow_input.role} asked for {next_status}, but no commit in this round changes anything."
        )
    return result


async def _list_work_item_problems(head: str, context: FlowContext) -> list[str]:
    files = await context.repo.read_files(head, ".slopkit/")
    try:
        load_work_items(files, context.definitions, known_ids=context.flow_input.known_work_item_ids)
    except InvalidFilesError as error:
        return [str(diagnostic) for diagnostic in error.diagnostics]
    return await context.validate_work_items(head) if context.validate_work_items else []
