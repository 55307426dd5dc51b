"""Runs a working tree's `setup`, `services` and `test` in a clean sandbox, as a worker's first check does."""

from dataclasses import dataclass, field

from kit_console.local_run.repository import LocalRepository
from kit_console.terminal.progress import ProgressTerminal
from kit_core.errors import KitError
from kit_core.text.redaction import redact_secrets
from kit_worker.checkout.setup_plan import build_strict_script, list_directory_commands
from kit_worker.sandbox.interface import CHECKOUT_DIRECTORY
from kit_worker.verification import junit
from kit_worker.verification.command_results import format_command_result
from kit_worker.verification.configuration import get_missing_test_reason

_MAX_LISTED_FAILURE_COUNT = 20


@dataclass
class WorkingTreeCheckResult:
    """The output of `kit try --check`. Its field names are the keys of `--json`."""

    passed: bool = False
    skipped: bool = False  # `setup` and the services succeeded, and there is no test command to run
    summary: str = ""
    failure: str = ""
    tests: list[dict[str, object]] = field(default_factory=list)


async def check_working_tree(source: LocalRepository, terminal: ProgressTerminal) -> WorkingTreeCheckResult:
    """Run every test command on the head of `source`. Raise KitError if the configuration has nothing to run."""
    config = source.definitions.config
    commands = [] if config.test == "pipeline" else list_directory_commands(config.test)
    if not (commands or config.setup or config.services):
        raise KitError("There is nothing to check: .slopkit/config.ts has no `setup`, `services` or `test` command.")

    async def print_progress(text: str) -> None:
        terminal.print_progress("kit", redact_secrets(text, source.secrets).partition("\n")[0])

    result, failures = WorkingTreeCheckResult(), []
    async with source.open_clean_checkout(print_progress) as clean_checkout:
        if clean_checkout.setup_result and not clean_checkout.setup_result.is_success:
            failure = redact_secrets(
                format_command_result("`setup` or a service", clean_checkout.setup_result), source.secrets
            )
            return WorkingTreeCheckResult(summary="Failed before any test ran.", failure=failure)
        for name in config.services:
            await print_progress(f"The service {name} is ready.")
        if reason := get_missing_test_reason(config):
            return WorkingTreeCheckResult(
                skipped=True, summary=f"Skipped: {reason}. The sandbox was set up without errors."
            )
        await junit.delete_junit_reports(clean_checkout.sandbox, config.junit)
        for directory, command in commands:
            name = "`test`" if directory == "." else f"`test` in {directory}"
            await print_progress(f"Running {name}: {command}")
            timeout_seconds = config.sandbox.timeout_minutes * 60
            command_result = await clean_checkout.sandbox.run_command(
                build_strict_script(command), cwd=f"{CHECKOUT_DIRECTORY}/{directory}", timeout=timeout_seconds
            )
            outcome = "passed" if command_result.is_success else "failed"
            await print_progress(f"{name} {outcome} after {command_result.duration_seconds:.1f} s.")
            output = redact_secrets(command_result.output, source.secrets)
            result.tests.append(
                {"folder": directory, "command": command, "exit_code": command_result.exit_code, "output": output}
            )
            if not command_result.is_success:
                failures.append(format_command_result(name, command_result))
        cases = await junit.read_junit_reports(clean_checkout.sandbox, config.junit)
    if not failures and (failed_names := [case.name for case in cases if case.outcome == "failed"]):
        listed_names = ", ".join(failed_names[:_MAX_LISTED_FAILURE_COUNT])
        failures.append(f"`test` exited with 0, but its JUnit report has failures: {listed_names}")
    result.passed = not failures
    result.failure = redact_secrets("\n\n".join(failures), source.secrets)
    counts = f" ({junit.format_case_counts(cases)})" if cases else ""
    result.summary = f"{'Failed' if failures else 'Passed'}{counts}."
    if config.junit and not cases:
        result.summary += f" No JUnit report was found at {config.junit}."
    return result
