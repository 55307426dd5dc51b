"""Runs the flow of a split, and validates the work items that its agent wrote."""

import base64
import difflib
from dataclasses import replace

from pydantic import BaseModel

from kit_core.domain.waits import WaitCondition
from kit_core.domain.work_item import get_work_item_kind
from kit_core.formats.work_item import parse_work_item
from kit_core.git import Repository
from kit_core.policy.splits import SplitEdit, validate_split
from kit_core.text.markdown import format_code_block, join_paragraphs
from kit_sync.index import IndexEntry, WorkItemIndex
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import build_default_branch_input, run_default_branch_flow

MAX_CHANGED_FILE_COUNT = 1000


class SplitInput(BaseModel):
    path: str  # of the spec or epic
    default_sha: str
    head: str  # `default_sha`, with the children that are still in merge requests added
    bundle: str  # of `head`, in base64, for a worker that takes the job over
    task: str


class SplitOutput(BaseModel):
    files: dict[str, str | None]  # by path; None for a deleted file
    summary: str
    failure: str


async def build_split_input(
    context: JobContext, index: WorkItemIndex, parent: IndexEntry, last_split_sha: str
) -> SplitInput:
    """Return the start commit and the task for splitting `parent`, with its diff since `last_split_sha`."""
    repo, trees, children = context.repo, index.trees, index.list_children(parent)
    unmerged_files = {
        child.path: trees.get_merged_files(child.branch)[child.path].data
        for child in children
        if child.item and child.branch
    }
    head, bundle = trees.sha, ""
    if unmerged_files:
        head = await repo.commit_files(trees.sha, unmerged_files, "Work items that are still in merge requests")
        bundle = base64.b64encode(await repo.create_bundle(head, [trees.sha])).decode()
    text = trees.files[parent.path].data.decode("utf-8-sig")
    old_text = (await repo.read_file(last_split_sha, parent.path) or b"").decode("utf-8-sig", errors="replace")
    diff = "\n".join(difflib.unified_diff(old_text.splitlines(), text.splitlines(), "before", "after", lineterm=""))
    child_list = "\n".join(f"- `{child.id}`, {child.state}: {child.path}" for child in children)
    task = join_paragraphs(
        f"This is the {parent.kind} `{parent.id}`, in {parent.path}. "
        f"One split opens {context.config.split_limit} items at most.",
        format_code_block(text, "markdown"),
        f"It was split before, and has since been edited:\n\n{format_code_block(diff, 'diff')}"
        if children and old_text
        else None,
        child_list and f"What it has been split into so far:\n\n{child_list}",
    )
    return SplitInput(path=parent.path, default_sha=trees.sha, head=head, bundle=bundle, task=task)


async def run_split_flow(
    context: JobContext, index: WorkItemIndex, parent: IndexEntry, split: SplitInput, spec_id: str | None
) -> SplitOutput | WaitCondition:
    """Run the job's flow, and return the files that its agent changed. A failed or invalid split has no files."""
    if split.bundle and not await context.repo.has_commit(split.head):
        await context.repo.import_bundle(base64.b64decode(split.bundle))

    async def validate_commit(head: str) -> list[str]:
        edits = [
            SplitEdit(
                path,
                parse_work_item(path, data) if data is not None and get_work_item_kind(path) else None,
                data is None,
            )
            for path, data in (await _read_changed_files(context.repo, split.head, head)).items()
        ]
        existing_items = {entry.id.casefold(): (entry.path, entry.state) for entry in index}
        child_paths = {entry.path for entry in index.list_children(parent)}
        return validate_split(
            edits, parent.kind, parent.id, parent.path, child_paths, existing_items, context.config.split_limit
        )

    title = f"Split {parent.item.title if parent.item else parent.id}"
    flow_input = await build_default_branch_input(context, split.head, title=title, task=split.task)
    result = await run_default_branch_flow(
        context,
        replace(flow_input, known_work_item_ids=frozenset(entry.id for entry in index)),
        session_scope=parent.id,
        spec_id=spec_id,
        validate_work_items=validate_commit,
    )
    if isinstance(result, WaitCondition):
        return result
    # A project's own flow may omit the check, and what is opened must still be valid.
    failure = result.failure or "\n".join(await validate_commit(result.head))
    changed_files = {} if failure else await _read_changed_files(context.repo, split.head, result.head)
    files = {path: None if data is None else data.decode("utf-8-sig") for path, data in changed_files.items()}
    return SplitOutput(files=files, summary=result.text, failure=failure)


async def _read_changed_files(repo: Repository, base: str, head: str) -> dict[str, bytes | None]:
    paths = [path for change in await repo.list_changes(base, head) for path in (change.old_path, change.path) if path]
    files = await repo.read_files(head, *paths[:MAX_CHANGED_FILE_COUNT]) if paths else {}
    return {path: files[path].data if path in files else None for path in paths}
