"""Runs the tester's proofs in clean checkouts: on the head, and on the base, where new behaviour must fail."""

import re
from collections.abc import Sequence

from kit_core.domain.merge_request_state import Proof, TestOutcome
from kit_core.text.diffs import is_test_path
from kit_worker.checkout import CleanCheckout
from kit_worker.flows.context import FlowContext
from kit_worker.flows.models import FlowProgress, StepResult
from kit_worker.flows.stages import checks
from kit_worker.flows.step_results import get_recorded_step_result, record_step_result
from kit_worker.sandbox.interface import Sandbox
from kit_worker.verification import junit
from kit_worker.verification.command_results import format_command_result, get_setup_failure
from kit_worker.verification.configuration import compute_config_digest

_START_FAILURE_EXIT_CODES = (126, 127)  # the shell's codes for a command that is not executable or not found
# Some runners exit with 0 when a filter matches nothing. Cargo and Go report on every binary or package separately.
_NO_TESTS_RAN_PATTERN = re.compile(
    r"^running 0 tests|\[no tests to run\]|^Ran 0 tests|^0 examples|^ +0 passing", re.MULTILINE
)
_SOME_TESTS_RAN_PATTERN = re.compile(r"^running [1-9]|^ok\s(?!.*\[no tests to run\])", re.MULTILINE)


async def run_evidence_stage(progress: FlowProgress, context: FlowContext, step_key: str) -> StepResult:
    """Run the project's `test`, then each proof. Every result is recorded, so that a resumed job does not repeat it."""
    # The project's own test runs first and in its own checkout, which a proof's untrusted command could modify.
    if (result := get_recorded_step_result(context, f"{step_key}/test")) is None:
        result = await checks.run_test_stage(progress, context, step_key)
        await record_step_result(context, f"{step_key}/test", result, kind="fact")
    if not result.passed:
        return result
    if not progress.should_advance_status:
        result.unverified.append("no proof ran, since the run has no status to change")
        return result
    proofs = [proof.model_copy() for proof in progress.report.proofs]
    failures = []
    head_results = await _run_proofs(proofs, progress.head, context, step_key)
    for proof, (outcome, output) in zip(proofs, head_results, strict=True):
        proof.after = outcome
        if outcome in ("failed", "not run"):
            failures.append(f"The proof `{proof.test}` does not pass on a clean checkout.\n{output}")
    if proofs and not failures:
        base_results = await _run_proofs(proofs, progress.head, context, step_key, is_base_run=True)
        for proof, (outcome, _) in zip(proofs, base_results, strict=True):
            proof.before = outcome
    result.proofs = _match_proofs_to_criteria(proofs, context.flow_input.criteria)
    result.skipped &= not proofs
    if not result.proofs:
        result.unverified.append("no proof ran, since none was recorded")
    elif unproven_count := sum(not proof.is_proven for proof in result.proofs):
        result.unverified.append(f"{unproven_count} of {len(result.proofs)} criteria have no proof")
    return result.copy_with_failure("\n\n".join(failures), is_patch_fault=True) if failures else result


def _match_proofs_to_criteria(proofs: Sequence[Proof], criteria: Sequence[str]) -> list[Proof]:
    """Return the proof of every criterion in order, which is empty if it has none, followed by the other `proofs`."""
    unmatched_proofs = {proof.criterion: proof for proof in proofs}
    matched_proofs = [unmatched_proofs.pop(criterion, Proof(criterion=criterion)) for criterion in criteria]
    return [*matched_proofs, *unmatched_proofs.values()]


async def _run_proofs(
    proofs: Sequence[Proof], head: str, context: FlowContext, step_key: str, *, is_base_run: bool = False
) -> list[tuple[TestOutcome, str]]:
    """Return the outcome and output of every proof on `head`, or if `is_base_run` on the base with `head`'s tests."""
    config_digest = compute_config_digest(context.definitions.config)
    keys = [f"{step_key}/{'base' if is_base_run else 'head'}-{index}-{config_digest}" for index in range(len(proofs))]
    results: dict[str, tuple[TestOutcome, str]] = {}
    for key in keys:
        if recorded_step := context.step_log.get_step(key):
            _, (outcome, output) = recorded_step
            results[key] = (outcome, output)
    if pending_proofs := {key: proof for key, proof in zip(keys, proofs, strict=True) if key not in results}:
        sha = context.flow_input.base if is_base_run else head
        async with context.checkout.open_clean_checkout(sha) as clean_checkout:
            failure = get_setup_failure(clean_checkout)
            if is_base_run and not failure:
                failure = await _copy_test_files(proofs, head, clean_checkout, context)
            for key, proof in pending_proofs.items():
                if failure:
                    results[key] = ("not run", failure)
                else:
                    results[key] = await _run_proof(proof, clean_checkout.sandbox, context, step_key)
                await context.step_log.record_step(key, "done", results[key], kind="fact")
                context.usage_limiter.record_progress()
    return [results[key] for key in keys]


async def _copy_test_files(proofs: Sequence[Proof], head: str, base: CleanCheckout, context: FlowContext) -> str | None:
    """Write the test files of `head` into `base`, and return the failure if one cannot be written.

    A test that the base merely lacks would fail there whatever it asserts.
    """
    changed_paths = (change.path for change in await context.repo.list_changes(context.flow_input.base, head))
    proof_paths = (path for proof in proofs for path in proof.files)
    for path in dict.fromkeys([*filter(is_test_path, changed_paths), *proof_paths]):
        if (data := await context.repo.read_file(head, path)) is not None:
            try:
                await base.sandbox.write_file(path, data, is_executable=data.startswith(b"#!"))
            except OSError as error:
                return f"{path} cannot be written to the base: {error.strerror}"
    return None


async def _run_proof(proof: Proof, sandbox: Sandbox, context: FlowContext, step_key: str) -> tuple[TestOutcome, str]:
    report_pattern = context.definitions.config.junit
    await junit.delete_junit_reports(sandbox, report_pattern)
    result = await checks.run_logged_command(sandbox, proof.command, context, step_key)
    output = format_command_result(f"`{proof.command}`", result)
    # A command that was killed on the base, as by a timeout, is no evidence of a failing test.
    if result.exit_code in _START_FAILURE_EXIT_CODES or result.kill_reason:
        return "not run", output
    if not result.is_success:
        return "failed", output
    if _NO_TESTS_RAN_PATTERN.search(result.output) and not _SOME_TESTS_RAN_PATTERN.search(result.output):
        return "not run", f"It matched no test. {output}"
    cases = await junit.read_junit_reports(sandbox, report_pattern)
    # Runners also exit with 0 when they skip a test or find none, so a report takes precedence over the exit code.
    return (junit.get_test_outcome(proof.test, cases) or "skipped") if cases else "passed", output
