"""The entry point of a child process: runs the `kit` command, optionally with one safeguard patched out."""

import multiprocessing
import os
import resource
import sys
import threading
from contextlib import suppress

lazy from kit_console.cli.main import main
lazy from kit_core.errors import LeaseLostError
lazy from kit_core.store.key_value import put_value
lazy from kit_core.store.keys import SWEEP_KEY, SweepCursor
lazy from kit_core.store.queue import assert_job_ownership
lazy from kit_worker.jobs.effects import EffectExecutor
lazy from kit_worker.periodic_tasks.sweep import sweep_project
lazy from kit_worker.runtime.leases import Lease

# Every descendant inherits this limit, even in a sandbox, and none is affected by it. Its value identifies them.
_TAG_RESOURCE = resource.RLIMIT_RTTIME


def _patch_function(function, substitute):
    """Replace `function` in its own module and in every module that has imported it by name."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(function.__name__) is function:
            setattr(module, function.__name__, substitute)


def _patch_method(owner, name, substitute):
    assert hasattr(owner, name), f"{owner.__name__}.{name} does not exist, so patching it would disable nothing"
    setattr(owner, name, substitute)


def _disable_fencing():
    """A worker that has lost its lease is not stopped, and continues after a failed ownership check."""
    original_function = assert_job_ownership

    async def ignore_lost_lease(*arguments, **parameters):
        with suppress(LeaseLostError):
            await original_function(*arguments, **parameters)

    _patch_function(original_function, ignore_lost_lease)
    _patch_method(Lease, "stop_job", lambda *_: None)


def _disable_deduplication():
    """A retry repeats a write whose response was lost, without checking whether GitLab applied it."""
    apply_once = EffectExecutor.apply_once
    _patch_method(EffectExecutor, "apply_once", lambda self, key, action, **_: apply_once(self, key, action))


def _disable_sweep():
    """The sweep reads nothing. It only advances its cursor, for which `ProcessManager.run_sweep` waits."""

    async def advance_cursor(dependencies, project_id):
        async with dependencies.db.begin() as connection:
            await put_value(connection, project_id, SWEEP_KEY, SweepCursor(dependencies.clock()))

    _patch_function(sweep_project, advance_cursor)


SAFEGUARD_PATCHES = frozendict(fencing=_disable_fencing, deduplication=_disable_deduplication, sweep=_disable_sweep)


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def run_kit_process(arguments, environment, log_file, process_tag, disabled_safeguard):
    """Run `kit` with `arguments` and `environment`. Its descendants can be found by `process_tag`."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    resource.setrlimit(_TAG_RESOURCE, (process_tag, process_tag))
    log_descriptor = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    os.environ.clear()
    os.environ.update(environment)
    if disabled_safeguard:
        SAFEGUARD_PATCHES[disabled_safeguard]()
    sys.argv = ["kit", *arguments]
    main()
