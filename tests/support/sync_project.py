"""Builders for work item files, and a harness that syncs a simulated project as the bot user."""

from dataclasses import replace

import pytest

from kit_core.domain.config import Config
from kit_core.git import Repository
from kit_core.text.markers import parse_marker
from kit_sync import SyncContext, load_work_item_index, sync_branches
from kit_sync.comment_export import commit_notes

SHOP_SPEC_PATH = ".slopkit/specs/shop/SPEC.md"
CART_EPIC_PATH = ".slopkit/plans/epics/cart/EPIC.md"


def build_task_path(name, epic=None):
    return f".slopkit/plans/{f'epics/{epic}/' if epic else ''}tasks/{name}/TASK.md"


def build_work_item_source(title, body="Do it well.", **front_matter):
    yaml_text = "".join(f"{key}: {value}\n" for key, value in front_matter.items())
    return (f"---\n{yaml_text}---\n" if yaml_text else "") + f"# {title}\n\n{body}\n"


def build_task_files(name, *args, **front_matter):
    """Return the file of the task `name` by path. The other arguments go to `build_work_item_source`."""
    return {build_task_path(name): build_work_item_source(*args, **front_matter)}


def build_spec_files(*args, **front_matter):
    """Return the file of the spec "shop" by path. The arguments go to `build_work_item_source`."""
    return {SHOP_SPEC_PATH: build_work_item_source(*args, **front_matter)}


def filter_by_item_marker(issuables_by_iid, item_id):
    return [
        issuable
        for issuable in issuables_by_iid.values()
        if parse_marker(issuable.description or "").get("item") == item_id
    ]


class SyncHarness:
    """Runs syncs against `hosted_project`, to which it delegates all other attributes."""

    def __init__(self, hosted_project, sync_context):
        self.hosted_project, self.sync_context = hosted_project, sync_context

    @classmethod
    async def create(cls, hosted_project, directory):
        project = await hosted_project.gitlab.find_project(hosted_project.project.id)
        repo = await Repository.open_bare(directory / "repo.git", hosted_project.gitlab.build_git_remote(project))
        return cls(hosted_project, SyncContext(hosted_project.gitlab, project, repo, Config()))

    def __getattr__(self, name):
        return getattr(self.hosted_project, name)

    def set_config(self, **config):
        self.sync_context = replace(self.sync_context, config=Config(**config))

    async def run_sync(self, *branches, **options):
        """Sync `branches`, by default `main`. Without `options`, also assert that a second sync writes nothing."""
        branches = branches or ["main"]
        report = await sync_branches(self.sync_context, branches, **options)
        if report.write_summaries and not options:
            assert (await sync_branches(self.sync_context, branches)).write_summaries == []
        return report

    async def push_and_sync(self, branch, files):
        self.push_files(branch, files)
        return await self.run_sync(branch)

    async def commit_item_notes(self, item_id):
        index = await load_work_item_index(self.sync_context)
        return await commit_notes(self.sync_context, index, index.get_entry(item_id))

    async def get_item_states(self):
        return {entry.id: entry.state for entry in await load_work_item_index(self.sync_context)}

    def get_issue(self, item_id):
        [issue] = filter_by_item_marker(self.project.issues, item_id)
        return issue

    def get_merge_request(self, item_id):
        [merge_request] = filter_by_item_marker(self.project.merge_requests, item_id)
        return merge_request

    def update_issuable(self, issuable, user=None, **fields):
        self.send_request("PUT", f"/{issuable.KEY}s/{issuable.iid}", user, **fields)

    def mark_ready_and_merge(self, merge_request, **options):
        self.update_issuable(merge_request, title=merge_request.title.removeprefix("Draft: "))
        self.send_request("PUT", f"/merge_requests/{merge_request.iid}/merge", **options)


@pytest.fixture
async def sync_harness(hosted_project, tmp_path):
    return await SyncHarness.create(hosted_project, tmp_path)
