"""Measures an agent's start latency in a repository of 30,000 files, after a mention and after a role's verdict.

The baseline is the best case of a bot in a CI job: without waiting for a runner or an image, it makes a shallow clone
from the same GitLab and starts an agent program. Kit Agency's first model request does not wait for the checkout, so
the second column is the time until the model receives the result of its first command, which does.
"""

import itertools
import subprocess
import time
from collections.abc import Sequence
from functools import partial

from benchmarks import harness, programs
from benchmarks.installation import Installation, build_large_project_files, respond_with_approval, run_installation
from kit_simulator.gitlab.model import MergeRequest, Project
from kit_simulator.model import Conversation, RecordedRequest, Reply

FILE_COUNT = 30_000
FIRST_REQUEST_COLUMN, FIRST_RESULT_COLUMN = "First request ms", "First command's result ms"
USED_LANE_CONTENDER, NEW_LANE_CONTENDER = "Kit Agency, a lane used before", "Kit Agency, a new lane"


def generate_reply(conversation: Conversation) -> Reply:
    return (respond_with_approval if conversation.role else programs.generate_reply)(conversation)


def compute_latencies(start_time: float, requests: Sequence[RecordedRequest]) -> harness.Sample:
    result_request = next(request for request in requests if request.conversation.tool_calls)
    assert "A project." in result_request.conversation.tool_calls[0].result, result_request.conversation.tool_calls
    return {
        FIRST_REQUEST_COLUMN: 1000 * (requests[0].received_at - start_time),
        FIRST_RESULT_COLUMN: 1000 * (result_request.received_at - start_time),
    }


def measure_mention(installation: Installation, merge_request: MergeRequest) -> harness.Sample:
    installation.drain_queue()
    harness.wait_until_idle()
    start_time = time.monotonic()
    installation.gitlab.add_note(merge_request, installation.maintainer, f"@kit-reviewer {programs.PROMPT}")
    installation.drain_queue()
    return compute_latencies(start_time, installation.list_model_requests(start_time))


def measure_mention_after_push(installation: Installation, merge_request: MergeRequest) -> harness.Sample:
    """Push a commit before the mention, so that the worker must fetch, as it must in a new lane."""
    installation.gitlab.commit(
        merge_request.project, installation.maintainer, merge_request.source_branch, {"version": str(time.time())}
    )
    return measure_mention(installation, merge_request)


def measure_role_transitions(installation: Installation, project: Project) -> dict[str, harness.Sample]:
    """Measure each role's start latency from the previous role's last model request."""
    merge_request = installation.open_merge_request(project)
    installation.drain_queue()
    harness.wait_until_idle()
    start_time = time.monotonic()
    installation.start_task(merge_request)
    installation.drain_queue()
    turns = [
        (role, list(requests))
        for role, requests in itertools.groupby(
            installation.list_model_requests(start_time), lambda request: request.conversation.role
        )
    ]
    assert [role for role, _ in turns] == ["planner", "developer", "reviewer", "tester"]
    return {
        f"Kit Agency, {previous_role} to {role}": compute_latencies(previous_requests[-1].received_at, requests)
        for (previous_role, previous_requests), (role, requests) in itertools.pairwise(turns)
    }


def measure_ci_job(installation: Installation, merge_request: MergeRequest, program: str) -> harness.Sample:
    checkout, url = (
        installation.directory / f"clone-{time.time_ns()}",
        installation.gitlab.clone_url(merge_request.project, installation.bot),
    )
    harness.wait_until_idle()
    start_time = time.monotonic()
    subprocess.run(["git", "clone", "-q", "--depth=1", "-b", merge_request.source_branch, url, checkout], check=True)
    with programs.run_program(program, installation.model, checkout) as process:
        assert process.wait() == 0
    return compute_latencies(start_time, installation.list_model_requests(start_time))


def main(round_count: int = 5) -> None:
    programs.require_programs()
    with run_installation(generate_reply) as installation:
        project = installation.add_project(build_large_project_files(FILE_COUNT))
        reused_merge_request = installation.open_merge_request(project)
        results = {"Kit Agency, a project's first job": [measure_mention(installation, reused_merge_request)]}
        contenders = {
            USED_LANE_CONTENDER: partial(measure_mention_after_push, installation, reused_merge_request),
            NEW_LANE_CONTENDER: lambda: measure_mention(installation, installation.open_merge_request(project)),
        }
        contenders |= {
            f"A shallow clone and {name}": partial(measure_ci_job, installation, reused_merge_request, name)
            for name in programs.PROGRAM_NAMES
        }
        for _ in range(round_count):
            for name, sample in measure_role_transitions(installation, project).items():
                results.setdefault(name, []).append(sample)
            for name, samples in harness.run_interleaved(contenders, 1).items():
                results.setdefault(name, []).extend(samples)
    print(harness.format_table(f"{FILE_COUNT:,} files", results))
    goals = {USED_LANE_CONTENDER: 5, NEW_LANE_CONTENDER: 2} | {name: 5 for name in results if " to " in name}
    for (name, goal), column in itertools.product(goals.items(), (FIRST_REQUEST_COLUMN, FIRST_RESULT_COLUMN)):
        print(
            harness.format_comparison(
                results,
                column,
                goal=goal if column == FIRST_REQUEST_COLUMN else 0,
                is_higher_better=False,
                subject=name,
            )
        )
