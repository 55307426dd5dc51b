"""Bursts of webhooks for one project, and small commits that expand to a huge tree."""

import asyncio
import subprocess

import psycopg
import pytest

from kit_acceptor import ingest
from kit_core.domain.config import Config
from kit_core.git import Repository
from kit_core.store import schema
from kit_worker.checkout import CheckoutSettings, CommitsRejectedError
from kit_worker.checkout.commit_validator import CommitValidator
from tests.support.acceptor import create_acceptor_client, post_webhook, post_webhook_and_get_outcome
from tests.support.git import OriginRepository
from tests.support.job_queue import fetch_rows
from tests.support.webhooks import build_note_payload


async def test_burst_of_notes_creates_one_job_with_linear_statement_count(db, monkeypatch):
    client, statements = create_acceptor_client(db), []
    # The first webhook inserts the project's row and opens a pooled connection.
    await post_webhook_and_get_outcome(client, build_note_payload(iid=9))

    async def count_burst_statements(iid, note_count):
        statements.clear()
        payloads = [build_note_payload(id=index + 1, iid=iid) for index in range(note_count)]
        outcomes = await asyncio.gather(*(post_webhook_and_get_outcome(client, payload) for payload in payloads))
        assert set(outcomes) == {"queued"}
        return len(statements)

    execute = psycopg.AsyncCursor.execute

    def record_statement(cursor, query, *arguments, **options):
        statements.append(query)
        return execute(cursor, query, *arguments, **options)

    monkeypatch.setattr(psycopg.AsyncCursor, "execute", record_statement)
    small_burst_count = await count_burst_statements(1, 30)
    large_burst_count = await count_burst_statements(2, 300)
    assert 0 < large_burst_count <= 10 * small_burst_count
    assert [job.lane for job in await fetch_rows(db)] == ["!9", "!1", "!2"]
    assert len(await fetch_rows(db, schema.causes)) == 331


async def test_deliveries_over_backlog_limit_get_503_and_are_not_stored(db, monkeypatch):
    monkeypatch.setattr(ingest, "MAX_PENDING_DELIVERY_COUNT", 5)
    client = create_acceptor_client(db)
    status_codes = [
        response.status_code
        for response in await asyncio.gather(
            *(post_webhook(client, build_note_payload(id=index + 1)) for index in range(50))
        )
    ]
    assert set(status_codes) == {200, 503}
    assert len(await fetch_rows(db, schema.events)) == status_codes.count(200)


def commit_git_bomb(origin):
    """Return a commit whose 40 nested trees expand to a trillion files."""
    tree = origin.run_git("rev-parse", "HEAD^{tree}")
    for _ in range(40):
        entries = "".join(f"040000 tree {tree}\t{letter * 200}\n" for letter in "ab")
        tree = subprocess.check_output(["git", "mktree"], input=entries, cwd=origin.path, text=True).strip()
    return origin.run_git("commit-tree", "-p", "HEAD", "-m", "Work", tree)


async def test_git_bomb_is_rejected(tmp_path):
    origin = OriginRepository(tmp_path / "origin")
    start_sha = origin.commit_files({"a": "a"})
    origin.run_git("update-ref", "HEAD", commit_git_bomb(origin))
    origin.run_git("bundle", "create", "-q", "../bundle", "HEAD")
    repo = await Repository.open_bare(tmp_path / "own.git", None)
    head = await repo.import_bundle((tmp_path / "bundle").read_bytes())
    with pytest.raises(CommitsRejectedError, match="too many files"):
        await CommitValidator(
            repo, start_sha, start_sha, start_sha, Config(), None, (), CheckoutSettings()
        ).validate_commits(head)
