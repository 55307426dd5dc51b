"""Implements the read-only commands `kit why`, `kit show` and `kit logs`."""

import asyncio
import sys
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from kit_console import database
from kit_console.terminal import rendering
from kit_console.terminal.output import format_json_line, print_lines
from kit_core import views
from kit_core.clock import get_current_time
from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.errors import KitError, TransientError
from kit_core.store.db import Connection, Database
from kit_core.views import ResolvedReference
from kit_core.views.explanations import explain_reference
from kit_core.views.jobs import find_latest_agent_job_id, get_lane_progress

_LOG_POLL_INTERVAL_SECONDS = 0.5
_SHOW_POLL_INTERVAL_SECONDS = 1
_TRANSCRIPT_PAGE_SIZE = 500
_CLEAR_SCREEN_SEQUENCE = "\x1b[H\x1b[2J"


def _run_until_interrupted(coroutine: Coroutine[None, None, None]) -> None:
    """Run `coroutine`. Ctrl-C is the normal way to end `--follow`, so it is not an error."""
    with suppress(KeyboardInterrupt):
        asyncio.run(coroutine)


def run_why_command(reference_text: str | None, should_print_json: bool) -> None:
    async def print_explanation() -> None:
        async with database.open_database() as db, db.begin() as conn:
            explanation = await explain_reference(conn, reference_text or "", get_current_time())
        if should_print_json:
            print(format_json_line(explanation))
        else:
            print_lines(*rendering.render_explanation(explanation))

    _run_until_interrupted(print_explanation())


@dataclass(frozen=True, slots=True)
class _Snapshot:
    """One reading of what `kit show` displays."""

    view: Mapping[str, object]
    lines: rendering.Lines = field(compare=False)  # a generator, which `--json` never runs
    is_final: bool = False  # the view is of a finished job


def run_show_command(reference_text: str | None, should_follow: bool, should_print_json: bool) -> None:
    """Print the view of what `reference_text` refers to. If `should_follow`, print it again whenever it changes."""

    def print_snapshot(reference: ResolvedReference, snapshot: _Snapshot) -> None:
        if should_print_json:
            print(format_json_line({"kind": reference.kind, **snapshot.view}), flush=True)
            return
        if should_follow and sys.stdout.isatty():
            print(_CLEAR_SCREEN_SEQUENCE, end="")
        print_lines(*snapshot.lines)

    async def print_snapshots() -> None:
        async with database.open_database() as db:
            async with db.begin() as conn:
                reference = await views.resolve_reference(conn, reference_text)
                snapshot = await _load_snapshot(conn, reference)
            print_snapshot(reference, snapshot)
            while should_follow and not snapshot.is_final:
                await asyncio.sleep(_SHOW_POLL_INTERVAL_SECONDS)
                previous_snapshot = snapshot
                with suppress(TransientError):  # keep following while Postgres restarts
                    async with db.begin() as conn:
                        snapshot = await _load_snapshot(conn, reference)
                if snapshot != previous_snapshot:
                    print_snapshot(reference, snapshot)

    _run_until_interrupted(print_snapshots())


async def _load_snapshot(conn: Connection, reference: ResolvedReference) -> _Snapshot:
    now = get_current_time()
    if reference.job_id is not None:
        job = await views.get_job_view(conn, reference.job_id, now)
        return _Snapshot(job, rendering.render_job_details(job), is_final=job["state"] not in OPEN_JOB_STATES)
    if reference.project_id is None:
        installation = await views.get_installation_view(conn, now)
        return _Snapshot(installation, rendering.render_installation(installation))
    if reference.issuable:
        issuable = await views.get_issuable_view(conn, reference.project_id, reference.issuable, now)
        return _Snapshot(issuable, rendering.render_issuable(issuable))
    if reference.work_item_id:
        tree = await views.get_work_item_tree_view(conn, reference.project_id, reference.work_item_id, now)
        return _Snapshot(tree, rendering.render_work_item_tree(tree))
    project = await views.get_project_view(conn, reference.project_id, now)
    return _Snapshot(project, rendering.render_project(project))


@dataclass(frozen=True, slots=True)
class _TranscriptPrinter:
    db: Database
    stage: str | None
    should_follow: bool
    should_print_full_text: bool
    should_print_json: bool

    async def print_transcript(self, job_id: int, tail_count: int | None = None) -> None:
        """Print the job's transcript, or only its last `tail_count` entries, and then its state."""
        after_entry_id = None if tail_count else 0  # None reads from the end
        previous_step = None
        while True:
            limit = tail_count if tail_count and after_entry_id is None else _TRANSCRIPT_PAGE_SIZE
            async with self.db.begin() as conn:
                page = await views.get_transcript_page(
                    conn, job_id, after=after_entry_id, stage=self.stage, limit=limit
                )
            entries = page["entries"]
            if self.should_print_json:
                sys.stdout.writelines(f"{format_json_line({'job_id': job_id, **entry})}\n" for entry in entries)
                sys.stdout.flush()
            elif entries:
                print_lines(*rendering.render_transcript_entries(entries, previous_step, self.should_print_full_text))
                previous_step = entries[-1]["step"]
            has_later_entries = page["more"] and after_entry_id is not None
            after_entry_id = page["last"]
            if not has_later_entries and not (self.should_follow and page["live"]):
                break
            await asyncio.sleep(0 if has_later_entries else _LOG_POLL_INTERVAL_SECONDS)
        if not self.should_print_json:
            async with self.db.begin() as conn:
                print_lines(rendering.render_job_state(await views.get_job_view(conn, job_id, get_current_time())))


def run_logs_command(
    reference_text: str,
    *,
    should_follow: bool,
    tail_count: int | None,
    stage: str | None,
    should_print_full_text: bool,
    should_print_json: bool,
) -> None:
    """Print the transcript of a job, or of the latest agent job of a merge request or an issue.

    If `should_follow`, print new entries until the job finishes. For a merge request or an issue, then continue with
    its later agent jobs.
    """

    async def print_transcripts() -> None:
        async with database.open_database() as db:
            async with db.begin() as conn:
                reference = await views.resolve_reference(conn, reference_text)
                job_id = reference.job_id or await _get_latest_agent_job_id(conn, reference)
            printer = _TranscriptPrinter(db, stage, should_follow, should_print_full_text, should_print_json)
            await printer.print_transcript(job_id, tail_count)
            if should_follow and reference.project_id and reference.lane:
                while next_job_id := await _wait_for_next_agent_job(db, reference.project_id, reference.lane, job_id):
                    job_id = next_job_id
                    await printer.print_transcript(job_id)

    _run_until_interrupted(print_transcripts())


async def _get_latest_agent_job_id(conn: Connection, reference: ResolvedReference) -> int:
    if reference.project_id is None or reference.lane is None:
        raise KitError(f"{reference} has no transcript of its own: name a job or a merge request")
    job_id = await find_latest_agent_job_id(conn, reference.project_id, reference.lane)
    if job_id is None:
        raise KitError(f"No agent has had a job on {reference}. `kit why '{reference}'` says why")
    return job_id


async def _wait_for_next_agent_job(db: Database, project_id: int, lane: str, after_job_id: int) -> int | None:
    """Poll for the lane's first agent job after `after_job_id`. Returns None once no job is left to enqueue one."""
    while True:
        async with db.begin() as conn:
            progress = await get_lane_progress(conn, project_id, lane, after_job_id)
        if progress.next_agent_job_id or not progress.has_active_job:
            return progress.next_agent_job_id
        await asyncio.sleep(_LOG_POLL_INTERVAL_SECONDS)
