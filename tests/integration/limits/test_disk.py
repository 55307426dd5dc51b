"""A sandbox's disk usage is limited, and a full disk is a transient error for a job."""

import asyncio
import errno
import os
import random
import shutil
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest

from kit_core.clock import get_current_time
from kit_core.disk import is_full_disk_message
from kit_core.domain.reasons import Reason
from kit_core.errors import DiskFullError, KitError, TransientError
from kit_core.git import Remote, Repository
from kit_core.store import claims
from kit_worker import bootstrap
from kit_worker.bootstrap import run_job
from kit_worker.checkout import CheckoutManager, CheckoutSettings, CommitsRejectedError
from kit_worker.checkout.volumes import select_garbage_volumes
from kit_worker.runtime.results import Completed
from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.disk import classify_disk_stop
from kit_worker.sandbox.interface import DiskLimitError, SandboxError, SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from tests.support.checkout import CheckoutHarness, run_checkout_command
from tests.support.git import OriginRepository
from tests.support.job_queue import build_job_request, claim_jobs, enqueue_jobs, wait_until_async
from tests.support.worker import run_worker, wait_for_job_state

MEGABYTE = 2**20
COMMIT_COMMAND = "echo two > app.txt; git commit -qam Two"


def fill_disk(directory, free_bytes=0):
    filler = directory / "filler"
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        file.write(bytes(shutil.disk_usage(directory).free - free_bytes))
    return filler


def get_free_mb(directory):
    return shutil.disk_usage(directory).free // MEGABYTE


def create_checkout_manager(harness, limit_mb, **settings):
    return CheckoutManager(
        harness.backend, SandboxSettings(sandbox_disk_mb=limit_mb), CheckoutSettings(**settings), set()
    )


@pytest.mark.parametrize(
    ("usage_mb", "limit_mb", "expected_type", "expected_text", "should_reclaim"),
    [
        (101, 100, DiskLimitError, "its limit is 100 MB (KIT_SANDBOX_DISK_MB)", True),
        (501, 5000, DiskLimitError, "501 MB of the disk's 1000 MB", True),
        (990, None, DiskLimitError, "KIT_KUBERNETES_VOLUME_SIZE", True),
        (500, 5000, DiskFullError, "disk is full", True),
        (50, 5000, DiskFullError, "disk is full", False),
        (1, None, DiskFullError, "disk is full", False),
    ],
)
def test_stop_is_classified_by_usage(usage_mb, limit_mb, expected_type, expected_text, should_reclaim):
    stop = classify_disk_stop(usage_mb * MEGABYTE, 1000 * MEGABYTE, limit_mb)
    assert type(stop.error) is expected_type
    assert stop.should_reclaim == should_reclaim
    assert expected_text in str(stop.error)


@pytest.mark.parametrize(
    ("stderr", "expected"),
    [
        ("fatal: write error: No space left on device\nfatal: index-pack failed", True),
        ("fatal: sha1 file 'objects/pack/tmp_pack_x' write error. Out of diskspace", True),
        ("Error: creating volume: mkdir /var/lib/containers/x: no space left on device\n", True),
        ("error: unable to create temporary file: Disk quota exceeded", True),
        ("error: invalid path 'a: No space left on device'", False),
    ],
)
def test_full_disk_is_recognized_in_stderr(stderr, expected):
    assert is_full_disk_message(stderr) is expected


def test_full_disk_evicts_older_half_of_idle_checkouts():
    last_uses = {f"l-1-{index}": get_current_time() - timedelta(hours=index) for index in range(5)} | {
        "t-1-0": get_current_time()
    }
    arguments = (last_uses, get_current_time(), {"l-1-4"}, CheckoutSettings())
    assert select_garbage_volumes(*arguments) == []
    assert select_garbage_volumes(*arguments, is_disk_full=True) == ["l-1-3", "l-1-2"]


@pytest.mark.parametrize(
    "command",
    [
        "mkdir -p a/b; (sleep 0.2; head -c 8M /dev/urandom) > a/b/large & chmod 0 a/b a",
        "exec 3> large; rm large; head -c 8M /dev/urandom >&3",
        "head -c 4M /dev/urandom > a; seq 600 | xargs touch; head -c 2M /dev/urandom > b; rm b",
    ],
    ids=["unreadable-directory", "deleted-open-file", "empty-files"],
)
async def test_hidden_usage_counts_against_limit(tmp_path, command):
    settings = SandboxSettings(sandbox_disk_mb=5)
    async with start_sandbox(create_sandbox_backend(settings, tmp_path), "lane", SandboxSpec(), settings) as sandbox:
        with pytest.raises(DiskLimitError):
            await sandbox.run_command(f"{command}; sleep 60")


async def test_hard_links_and_freed_space_do_not_count(tmp_path):
    settings = SandboxSettings(sandbox_disk_mb=5)
    async with start_sandbox(create_sandbox_backend(settings, tmp_path), "lane", SandboxSpec(), settings) as sandbox:
        rewrite = "for i in 1 2 3 4; do rm -f b; sleep 0.15; head -c 2M /dev/urandom > b; sleep 0.15; done"
        assert (await sandbox.run_command(f"head -c 2M /dev/urandom > a; ln a a1; ln a a2; {rewrite}")).is_success


async def test_exceeding_limit_deletes_volume_and_keeps_commits(tmp_path):
    harness = CheckoutHarness(tmp_path)
    checkouts = create_checkout_manager(harness, 5)
    async with harness.open_checkout(job="job", checkouts=checkouts) as checkout:
        with pytest.raises(DiskLimitError, match="KIT_SANDBOX_DISK_MB"):
            await run_checkout_command(checkout, f"{COMMIT_COMMAND}; head -c 8M /dev/urandom > ~/large; sleep 60")
        assert await harness.backend.list_volumes() == {}
        assert await harness.repo.read_file((await checkout.collect_commits()).head, "app.txt") == b"two\n"
    async with harness.open_checkout(job="job", checkouts=checkouts, own="other.git") as checkout:
        assert checkout.is_resumed is False
        assert await run_checkout_command(checkout, "git log -1 --format=%s; ls ~") == "Two"


async def test_stop_between_commands_deletes_volume_and_fails_next_collection(tmp_path):
    harness = CheckoutHarness(tmp_path)
    async with harness.open_checkout(checkouts=create_checkout_manager(harness, 5)) as checkout:
        await run_checkout_command(checkout, f"{COMMIT_COMMAND}; (sleep 0.3; head -c 8M /dev/urandom > /tmp/large) &")
        await wait_until_async(lambda: not list(tmp_path.glob("data/sandboxes/l-*")))
        with pytest.raises(DiskLimitError):
            await checkout.collect_commits()
        assert (await checkout.collect_commits()).head != harness.start_sha


@pytest.mark.parametrize(
    ("command", "expected_reason"),
    [
        ("head -c 2M /dev/urandom > big; git add big; git commit -qm Big", "larger than"),
        ("mkdir .slopkit; echo x > .slopkit/config.ts; git add -A; git commit -qm Config", "may not change"),
    ],
)
async def test_commits_of_stopped_sandbox_are_validated(tmp_path, command, expected_reason):
    harness = CheckoutHarness(tmp_path)
    async with harness.open_checkout(checkouts=create_checkout_manager(harness, 8, commit_limit_mb=1)) as checkout:
        with pytest.raises(DiskLimitError):
            await run_checkout_command(checkout, f"{command}; head -c 9M /dev/urandom > ~/large; sleep 60")
        with pytest.raises(CommitsRejectedError, match=expected_reason):
            await checkout.collect_commits()
        assert await harness.backend.list_volumes() == {}


async def test_sandbox_that_fills_disk_gets_limit_error_and_is_reclaimed(small_tmpfs):
    harness = CheckoutHarness(small_tmpfs)
    async with harness.open_checkout() as checkout:
        with pytest.raises(DiskLimitError, match="disk is full"):
            await run_checkout_command(checkout, f"{COMMIT_COMMAND}; head -c 100M /dev/zero > ~/large")
        assert await harness.repo.read_file((await checkout.collect_commits()).head, "app.txt") == b"two\n"
    await wait_until_async(lambda: get_free_mb(small_tmpfs) > 55)


async def test_externally_filled_disk_is_transient_and_loses_no_work(small_tmpfs):
    harness = CheckoutHarness(small_tmpfs)
    async with harness.open_checkout(job="job") as checkout:
        await run_checkout_command(checkout, f"{COMMIT_COMMAND}; echo unsaved > draft")
        async with checkout.open_clean_checkout(harness.start_sha) as clean:
            test_run = asyncio.create_task(
                clean.sandbox.run_command("touch began; while echo >> log; do :; done; exit 1")
            )
            await run_checkout_command(clean, "until [ -e began ]; do sleep 0.02; done")
            filler = fill_disk(small_tmpfs)
            with pytest.raises(DiskFullError):
                await test_run
        with pytest.raises(DiskFullError):
            await checkout.sandbox.write_file("more", b"text")
    for lane in ("mr/1", "mr/2"):
        filler.unlink()
        fill_disk(small_tmpfs)
        with pytest.raises(DiskFullError):
            async with harness.open_checkout(lane, job="job"):
                pass
    filler.unlink()
    async with harness.open_checkout(job="job") as checkout:
        assert await run_checkout_command(checkout, "git log -1 --format=%s; cat draft") == "Two\nunsaved"


async def test_large_checkout_on_full_disk_is_reclaimed_and_resumes_from_commits(small_tmpfs):
    harness = CheckoutHarness(small_tmpfs)
    async with harness.open_checkout(job="job") as checkout:
        await run_checkout_command(checkout, f"{COMMIT_COMMAND}; head -c 20M /dev/zero > ~/cache")
        fill_disk(small_tmpfs)
        with pytest.raises(DiskFullError):
            await checkout.sandbox.run_command("true")
    await wait_until_async(lambda: get_free_mb(small_tmpfs) >= 20)
    async with harness.open_checkout(job="job") as checkout:
        assert await run_checkout_command(checkout, "git log -1 --format=%s") == "Two"


async def test_git_on_full_disk_is_transient_and_leaves_no_partial_pack(small_tmpfs, tmp_path):
    origin = OriginRepository(tmp_path / "origin")
    head = origin.commit_files({"large": random.Random(1).randbytes(8 * MEGABYTE)})
    repository = await Repository.open_bare(small_tmpfs / "own.git", Remote(str(origin.path)))
    filler = fill_disk(small_tmpfs, free_bytes=5 * MEGABYTE)
    with pytest.raises(DiskFullError):
        await repository.fetch_branches("main")
    assert get_free_mb(small_tmpfs) == 5
    filler.unlink()
    fill_disk(small_tmpfs)
    with pytest.raises(DiskFullError):
        await repository.commit_files(None, {"a": b"a"}, "First")
    with pytest.raises(DiskFullError):
        await Repository.open_bare(small_tmpfs / "new.git", None)
    filler.unlink()
    assert await repository.fetch_branches("main") == {"main": head}


@pytest.mark.parametrize(
    ("error", "is_full", "expected_type"),
    [
        (SandboxError("It exited with status 1"), True, DiskFullError),
        (SandboxError("It exited with status 1"), False, SandboxError),
        (DiskLimitError("It used too much"), True, DiskLimitError),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), False, DiskFullError),
    ],
)
async def test_error_with_full_data_directory_is_transient(small_tmpfs, monkeypatch, error, is_full, expected_type):
    async def raise_error(*_):
        raise error

    monkeypatch.setattr(bootstrap, "handle_job", raise_error)
    if is_full:
        fill_disk(small_tmpfs)
    disk_full = asyncio.Event()
    with pytest.raises(KitError) as raised:
        await run_job(SimpleNamespace(data_dir=small_tmpfs), disk_full, None)
    assert type(raised.value) is expected_type
    assert disk_full.is_set() is (expected_type is DiskFullError)


async def test_full_disk_does_not_count_as_job_failure(db):
    async def run_handler(job):
        error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if job.attempt == 1:
            raise error
        if job.attempt == 2:
            raise ExceptionGroup("tasks failed", [ValueError(), error])
        if job.attempt == 3:
            async with db.begin() as conn:
                await conn.exec_driver_sql("DO $$ BEGIN RAISE disk_full; END $$")
        return Completed(Reason.from_text("done"))

    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(db, run_handler, job_retries=0):
        await wait_for_job_state(db, job_id, state="done", attempt=4, failures=0)


async def test_lease_expiry_during_postgres_write_outage_is_not_failure(db, monkeypatch):
    errors = [TransientError("Postgres is unavailable: could not extend file")]

    async def fail_once(conn):
        if errors:
            raise errors.pop()
        return await claims.lock_expired_jobs(conn)

    monkeypatch.setattr("kit_worker.runtime.worker.lock_expired_jobs", fail_once)
    [job_id] = await enqueue_jobs(db, build_job_request())
    await claim_jobs(db, lease=0.1)
    async with run_worker(db):
        await wait_for_job_state(db, job_id, state="done", attempt=2, failures=0)
