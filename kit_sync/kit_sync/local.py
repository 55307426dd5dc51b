"""Implements `kit sync push`, `kit sync pull` and `kit post`. Each public function returns the lines to print.

They run in a user's clone, with that user's token and no database. Fetches and commits happen in a separate bare
repository, so the clone's refs, index and commits are never modified.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from kit_core.domain.config import Config
from kit_core.domain.diagnostics import Diagnostic
from kit_core.domain.paths import DEFINITION_PATHS, SLOPKIT_DIRECTORY
from kit_core.domain.status import Kind
from kit_core.domain.work_item import get_work_item_kind
from kit_core.errors import KitError
from kit_core.formats.diagnostics import InvalidFilesError, collect_diagnostics
from kit_core.formats.files import MAX_FILE_BYTES, FileMapping, get_regular_file_data, read_slopkit_directory
from kit_core.formats.loader import load_definitions
from kit_core.formats.work_item import parse_partial_work_item, parse_work_item, render_work_item
from kit_core.git import Repository
from kit_core.gitlab.client import GitLabClient
from kit_core.settings import GitLabSettings, PathSettings, load_settings
from kit_sync.apply import sync_branches
from kit_sync.comment_export import list_exported_comments
from kit_sync.context import SyncContext
from kit_sync.create import create_work_item
from kit_sync.description import compute_text_digest
from kit_sync.index import IndexEntry
from kit_sync.loader import load_work_item_index
from kit_sync.notes import render_notes_file
from kit_sync.trees import get_notes_path


async def push_work_items(project: str | None, branch: str | None, *, is_dry_run: bool) -> list[str]:
    """Sync the remote `branch`. Without `branch`, sync the current one, whose work items must match the remote's."""
    async with _open_sync_context(project) as context:
        branch_name = branch or await _run_git("branch", "--show-current")
        if not branch_name:
            raise KitError("no branch is checked out: name one with --branch")
        head = (await context.repo.fetch_branches(branch_name))[branch_name]
        if head is None:
            raise KitError(f"{context.project.path} has no branch {branch_name}: push it first")
        if not branch:
            local_files = read_slopkit_directory(await _find_clone_root())
            remote_files = await context.repo.read_files(head, SLOPKIT_DIRECTORY)
            if _normalize_work_item_files(local_files) != _normalize_work_item_files(remote_files):
                raise KitError(
                    f"{SLOPKIT_DIRECTORY}/ here differs from {branch_name} in GitLab: commit and push (or pull) first, "
                    f"or sync what GitLab has with --branch {branch_name}"
                )
        report = await sync_branches(context, [branch_name], is_dry_run=is_dry_run)
    if report.diagnostics_by_branch:
        raise InvalidFilesError(report.diagnostics_by_branch[branch_name])
    summaries = [f"would {summary}" if is_dry_run else summary for summary in report.write_summaries]
    return [*report.notices, *(summaries or ["GitLab is up to date."])]


async def pull_notes(project: str | None) -> list[str]:
    """Write the comments on each work item in the working tree to its `notes.md`."""
    root = await _find_clone_root()
    files = read_slopkit_directory(root)  # This follows no symlink, so every item's directory is inside the clone.
    items = [
        parse_partial_work_item(path, file.data, None, []) for path, file in files.items() if get_work_item_kind(path)
    ]
    item_ids_by_notes_path = {get_notes_path(item.path): item.id for item in items if item}
    diagnostics: list[Diagnostic] = []
    for path in item_ids_by_notes_path.keys() & files.keys():
        with collect_diagnostics(path, diagnostics):
            get_regular_file_data(files[path])  # Rejects a symlink, which the write below would follow.
    if diagnostics:
        raise InvalidFilesError(diagnostics)
    async with _open_sync_context(project) as context:
        index = await load_work_item_index(context)
        entries = {
            path: entry for path, item_id in item_ids_by_notes_path.items() if (entry := index.get_entry(item_id))
        }
        comment_lists = await asyncio.gather(*(list_exported_comments(context, entry) for entry in entries.values()))
    lines = []
    for path, comments in zip(entries, comment_lists, strict=True):
        existing = (root / path).read_bytes() if path in files else None
        if (data := render_notes_file(existing, comments)) and data != existing:
            (root / path).write_bytes(data)
            lines.append(f"wrote {path}")
            lines += [f"left out a credential from {comment.url}" for comment in comments if comment.redacted_issuable]
    return lines or ["The notes are up to date."]


async def post_work_item(file: Path, project: str | None, flow: str | None) -> list[str]:
    """Create or update the work item in `file`, optionally with another `flow`.

    A file at a work item path keeps that path and its kind. Any other file becomes a task.
    """
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise KitError(f"cannot read {file}: {error.strerror}") from None
    absolute_path = file.absolute().as_posix()
    match = re.search(rf"{re.escape(SLOPKIT_DIRECTORY)}/.*", absolute_path)
    kind = get_work_item_kind(match[0]) if match else None
    item = parse_work_item(match[0] if match and kind else absolute_path, data, kind or Kind.TASK)
    async with _open_sync_context(project) as context:
        existing_entry = (await load_work_item_index(context)).get_entry(item.id)
        if kind:
            path = item.path
        elif existing_entry and existing_entry.kind is item.kind:
            path = existing_entry.path
        else:
            path = f"{SLOPKIT_DIRECTORY}/plans/tasks/{item.id}/TASK.md"
        # Rendering writes the flow and an explicit id, which is needed if `path` implies a different one.
        if flow or parse_work_item(path, data).id != item.id:
            data = render_work_item(replace(item, flow=flow or item.flow)).encode()
        entry, report = await create_work_item(context, {path: data}, should_update=True)
    return [*report.notices, *(report.write_summaries or [f"{item.id} is unchanged."]), *_format_url_lines(entry)]


def _format_url_lines(entry: IndexEntry) -> list[str]:
    issuable = entry.open_merge_request or entry.merge_request or entry.issue
    if issuable is None:
        return []
    return [issuable.web_url if entry.state == "open" else f"It is {entry.state}: {issuable.web_url}"]


@asynccontextmanager
async def _open_sync_context(project_name: str | None) -> AsyncIterator[SyncContext]:
    """Yield a context for `project_name`, or for the clone's origin, with the config of the default branch."""
    settings = load_settings(GitLabSettings)
    with closing(GitLabClient(settings)) as gitlab:
        project = await gitlab.find_project(project_name or await _get_origin_project_path(settings.gitlab_url))
        directory_name = f"{compute_text_digest(project.web_url)}-{project.id}.git"
        directory = load_settings(PathSettings).data_dir / "sync" / directory_name
        repo = await Repository.open_bare(directory, gitlab.build_git_remote(project))
        context = SyncContext(gitlab, project, repo, Config())
        if head := (await repo.fetch_branches(context.default_branch))[context.default_branch]:
            definitions = load_definitions(await repo.read_files(head, *DEFINITION_PATHS))
            context = replace(context, config=definitions.config)
        yield context


async def _get_origin_project_path(gitlab_url: str) -> str:
    """Return the project path in the URL of `origin`. Its host is ignored, so the token goes only to `gitlab_url`."""
    origin_url = await _run_git("remote", "get-url", "origin")
    if not origin_url:
        raise KitError("the current directory is not a clone with an origin: name the project with --project")
    path = urlsplit(origin_url).path if "://" in origin_url else origin_url.partition(":")[2]
    url_prefix = urlsplit(gitlab_url).path.rstrip("/") if origin_url.startswith("http") else ""
    return path.removeprefix(f"{url_prefix}/")


async def _find_clone_root() -> Path:
    if root := await _run_git("rev-parse", "--show-toplevel"):
        return Path(root)
    raise KitError("the current directory is not inside a git clone")


async def _run_git(*arguments: str) -> str:
    """Run git in the current directory and return its output, or "" if it fails."""
    result = await Repository.open_local(Path.cwd()).git(*arguments, ok=None)
    return "" if result.exit_code else result.text


def _normalize_work_item_files(files: FileMapping) -> dict[str, bytes]:
    """Return only the work item files, with LF line endings. A working tree may have CRLF and ignored files."""
    return {
        path: file.data[: MAX_FILE_BYTES + 1].replace(b"\r\n", b"\n")
        for path, file in files.items()
        if get_work_item_kind(path)
    }
