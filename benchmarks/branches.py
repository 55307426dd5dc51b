"""The time to list and fetch branches over HTTP, as the number of branches in a project grows.

Each branch has its own commit, and the server's refs are packed. The times include the simulator's.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from benchmarks import harness
from kit_core.git import Remote, Repository
from kit_simulator.gitlab import GitLab


async def measure_call_ms(function: Callable[[], Awaitable[object]]) -> float:
    start_time = time.perf_counter()
    await function()
    return 1000 * (time.perf_counter() - start_time)


async def measure_project(branch_count: int, round_count: int) -> list[harness.Sample]:
    with harness.create_temporary_directory() as directory, GitLab(directory / "gitlab") as gitlab:
        user = gitlab.add_user("maintainer")
        project = gitlab.add_project("bench/branches", {"README.md": "A project.\n"}, {user: 40})
        commit = "commit refs/heads/topic/{0}\ncommitter A <a@example.com> {0} +0000\ndata 0\nfrom refs/heads/main^0\n"
        project.repository.run_git("fast-import", stdin="".join(map(commit.format, range(1, branch_count))).encode())
        project.repository.run_git("pack-refs", "--all")
        project.repository.reload_refs()
        repository = await Repository.open_bare(
            directory / "own.git", Remote(f"{gitlab.url}/{project.path}.git", user.token)
        )
        await repository.fetch_branches("main")
        assert len(await repository.list_remote_branches()) == branch_count
        samples: list[harness.Sample] = []
        for index in range(round_count):
            gitlab.commit(project, user, "main", {"counter": str(index)})
            samples.append(
                {
                    "Fetch a new commit, ms": await measure_call_ms(lambda: repository.fetch_branches("main")),
                    "Fetch an unchanged branch, ms": await measure_call_ms(lambda: repository.fetch_branches("main")),
                    "List all branches, ms": await measure_call_ms(repository.list_remote_branches),
                }
            )
        return samples


def main(round_count: int = 11) -> None:
    results = {
        f"{branch_count:,}": asyncio.run(measure_project(branch_count, round_count))
        for branch_count in (10, 1000, 5000, 20_000)
    }
    print(harness.format_table("Branches", results))
