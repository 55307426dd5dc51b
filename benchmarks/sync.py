"""Measures the sync of a small and a large backlog against the simulator.

A tenth of the work items are tasks with an open merge request. The simulator runs in this process, so the times
include its work. The request counts are exact.
"""

import asyncio
import time
from contextlib import closing
from pathlib import Path

from benchmarks import harness
from kit_core.domain.config import Config
from kit_core.git import Repository
from kit_core.gitlab.client import GitLabClient
from kit_core.settings import GitLabSettings
from kit_simulator import gitlab as simulator
from kit_sync import SyncContext, sync_branches

ROUND_COUNT = 3
BODY = "Customers can do one more thing.\n\n## Acceptance criteria\n\n- It works.\n- It is quick.\n"


def build_backlog_files(item_count: int) -> dict[str, str]:
    task_count = item_count // 10
    files = {
        f".slopkit/plans/epics/e{index}/EPIC.md": f"# Epic {index}\n\n{BODY}"
        for index in range(item_count - task_count)
    }
    return files | {
        f".slopkit/plans/epics/e{index}/tasks/t{index}/TASK.md": f"# Task {index}\n\n{BODY}"
        for index in range(task_count)
    }


async def measure_backlog(item_count: int, directory: Path) -> harness.Results:
    with simulator.GitLab(directory / "gitlab") as server:
        maintainer = server.add_user("maintainer")
        hosted_project = server.add_project(
            "bench/backlog", files=build_backlog_files(item_count), members={maintainer: 40}
        )
        with closing(GitLabClient(GitLabSettings(gitlab_url=server.url, gitlab_token=maintainer.token))) as gitlab:
            project = await gitlab.find_project(hosted_project.id)
            context = SyncContext(
                gitlab,
                project,
                await Repository.open_bare(directory / "repo", gitlab.build_git_remote(project)),
                Config(),
            )

            async def measure_sync() -> harness.Sample:
                initial_request_count, start_time = len(server.requests), time.perf_counter()
                await sync_branches(context, ["main"])
                seconds, methods = (
                    time.perf_counter() - start_time,
                    [request.method for request in list(server.requests)[initial_request_count:]],
                )
                return {
                    "seconds": seconds,
                    "reads": methods.count("GET"),
                    "writes": len(methods) - methods.count("GET"),
                }

            first, unchanged, edited = [await measure_sync()], [], []
            assert len(hosted_project.issues) == item_count
            for index in range(ROUND_COUNT):
                unchanged.append(await measure_sync())
                server.commit(
                    hosted_project, maintainer, "main", {".slopkit/plans/epics/e0/EPIC.md": f"# Edit {index}\n\n{BODY}"}
                )
                edited.append(await measure_sync())
    return {
        f"{item_count:,}, first sync": first,
        f"{item_count:,}, nothing changed": unchanged,
        f"{item_count:,}, one edit": edited,
    }


def main(*item_counts: int) -> None:
    results: harness.Results = {}
    for item_count in item_counts or (10, 5000):
        with harness.create_temporary_directory() as directory:
            results |= asyncio.run(measure_backlog(item_count, directory))
    print(harness.format_table("Work items", results))
