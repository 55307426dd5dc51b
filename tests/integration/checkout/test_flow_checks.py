"""Flows with no agent stage, in real sandboxes and with no GitLab or database."""

from contextlib import asynccontextmanager

import pytest

from kit_core.clock import get_current_time
from kit_core.domain.config import Config
from kit_core.domain.flow import Flow
from kit_core.domain.status import Status
from kit_core.formats.loader import load_definitions
from kit_core.git import Remote, Repository
from kit_core.settings import BudgetSettings
from kit_worker.agent.interface import TimeBudgetExceededError
from kit_worker.agent.transcript import InMemoryTranscriptWriter
from kit_worker.agent.usage_limits import InMemoryUsageLimiter
from kit_worker.flows.context import FlowContext, InMemoryStepLog
from kit_worker.flows.engine import run_flow
from kit_worker.flows.models import AgentReport, FlowInput, StepResult

TEST_STAGE = {"name": "test", "action": {"builtin": "test"}}
PASSING_STAGE = {"name": "passing", "action": {"exec": ["true"]}}
FAILING_STAGE = {"name": "failing", "action": {"exec": ["false"]}}
PROOF_STAGES = [{"name": "prove", "action": "agent"}, {"name": "evidence", "action": {"builtin": "evidence"}}]
NOTES_PATH = ".slopkit/specs/a/notes.md"
ONE_SECOND_BUDGET = {"budget": {"job": {"minutes": 1 / 60}}}


@asynccontextmanager
async def open_flow_context(checkout_harness, config, step_log, **input_fields):
    definitions = load_definitions({}).model_copy(update={"config": Config.model_validate(config)})
    repo = await Repository.open_bare(
        checkout_harness.directory / "worker.git", Remote(str(checkout_harness.origin.path))
    )
    heads = await repo.fetch_branches("main", "work")
    branches = {"branch": "work", "target_branch": "main"}
    shas = {"start_sha": heads["work"], "target_sha": heads["main"], "default_sha": heads["main"]}
    async with checkout_harness.checkouts.open_checkout(
        repo, 1, "!1", config=definitions.config, job_key="job", **branches, **shas
    ) as checkout:
        fields = {
            "requires_verdict": True,
            "allowed_statuses": (Status.APPROVED, Status.CHANGES_REQUESTED),
            **input_fields,
        }
        base = await repo.find_merge_base(heads["main"], heads["work"])
        yield FlowContext(
            run_key="job",
            flow_input=FlowInput(role="tester", title="", task="", base=base, head=heads["work"], **branches, **fields),
            definitions=definitions,
            default_model=None,
            repo=repo,
            checkout=checkout,
            step_log=step_log or InMemoryStepLog(),
            transcript_writer=InMemoryTranscriptWriter(lambda entry: None, ()),
            usage_limiter=InMemoryUsageLimiter(BudgetSettings(), definitions.config.budget, get_current_time),
        )


async def run_stages(checkout_harness, stages, config, step_log=None, **input_fields):
    async with open_flow_context(checkout_harness, config, step_log, **input_fields) as context:
        return await run_flow(Flow.model_validate({"stages": stages}), context)


def create_step_log_with_proof(command):
    report = AgentReport(status=Status.APPROVED, proofs=[{"criterion": "A", "test": "a", "command": command}])
    return InMemoryStepLog({"prove.1": ("done", StepResult(stage="prove", report=report).model_dump(mode="json"))})


async def test_change_in_one_directory_runs_the_tests_of_the_others(checkout_harness):
    checkout_harness.push_files("work", {"lib/broken": "", "app/a": ""})
    checkout_harness.origin.run_git("branch", "-f", "main")
    checkout_harness.push_files("work", {"lib/a": ""})
    config = {"test": {"lib": "true", "app": "test ! -e ../lib/broken"}}
    assert (await run_stages(checkout_harness, [TEST_STAGE], config)).verdict is Status.CHANGES_REQUESTED
    result = await run_stages(checkout_harness, [TEST_STAGE], config | {"testDependencies": {"app": []}})
    assert result.verdict is Status.APPROVED
    assert result.last_check.skipped_directories == ["app"]
    result_without_dependencies = await run_stages(checkout_harness, [TEST_STAGE], config, last_check=result.last_check)
    assert result_without_dependencies.verdict is Status.CHANGES_REQUESTED


@pytest.mark.parametrize(
    ("files", "symlink", "is_skipped"),
    [
        ({NOTES_PATH: "text"}, None, True),
        ({".slopkit/test.sh": "text"}, None, False),
        ({NOTES_PATH: "one\n", "app.txt": None}, None, False),
        ({NOTES_PATH: "text"}, ".slopkit/specs", False),
    ],
)
async def test_only_unreferenced_planning_files_skip_the_tests(checkout_harness, files, symlink, is_skipped):
    if symlink:
        (checkout_harness.origin.path / "link").symlink_to(symlink)
        checkout_harness.origin.run_git("branch", "-f", "work", checkout_harness.push_files("main", {}))
    checkout_harness.push_files("work", files)
    result = await run_stages(checkout_harness, [TEST_STAGE], {"test": "false"})
    assert result.is_skipped is is_skipped
    assert (result.verdict is Status.APPROVED) is is_skipped


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (FAILING_STAGE | {"fail_action": "continue"}, Status.APPROVED),
        ({"name": "panel", "action": {"quorum": 1, "parallel": [PASSING_STAGE, FAILING_STAGE]}}, Status.APPROVED),
        ({"name": "panel", "action": {"quorum": 1, "parallel": [TEST_STAGE, FAILING_STAGE]}}, Status.CHANGES_REQUESTED),
    ],
    ids=["continue", "outvoted", "skipped stage has no vote"],
)
async def test_ignored_failure_is_reported(checkout_harness, stage, expected):
    result = await run_stages(checkout_harness, [stage], {})
    assert result.verdict is expected
    assert ("`failing` failed" in result.report.summary) is (expected is Status.APPROVED)


async def test_resumed_flow_repeats_a_test_whose_command_changed(checkout_harness):
    step_log = InMemoryStepLog()
    assert (await run_stages(checkout_harness, [TEST_STAGE], {"test": "true"}, step_log)).verdict is Status.APPROVED
    assert (
        await run_stages(checkout_harness, [TEST_STAGE], {"test": "false"}, step_log)
    ).verdict is Status.CHANGES_REQUESTED


async def test_timeout_on_the_base_is_not_a_failing_test(checkout_harness):
    checkout_harness.push_files("work", {"new": ""})
    step_log = create_step_log_with_proof("test -e new || sleep 600")
    [proof] = (
        await run_stages(checkout_harness, PROOF_STAGES, {"sandbox": {"timeoutMinutes": 2 / 60}}, step_log)
    ).proofs
    assert proof.before == "not run"
    assert not proof.is_proven


@pytest.mark.parametrize(
    ("stage", "config"),
    [
        (TEST_STAGE, {"test": "sleep 600"}),
        (TEST_STAGE, {"test": "true", "setup": "sleep 600"}),
        ({"name": "a", "action": {"exec": ["sleep", "600"]}}, {}),
        (PASSING_STAGE | {"result_check": {"exec": ["sleep", "600"]}}, {}),
        ({"name": "a", "action": {"tool": "a"}}, {"tools": {"a": {"description": "A", "command": ["sleep", "600"]}}}),
    ],
    ids=["test", "setup", "exec", "result check", "tool"],
)
async def test_time_budget_interrupts_every_kind_of_command(checkout_harness, stage, config):
    result = await run_stages(checkout_harness, [stage], config | ONE_SECOND_BUDGET, should_keep_commits=True)
    assert type(result.stop_error) is TimeBudgetExceededError
    assert result.verdict is None
    assert result.failure == ""
