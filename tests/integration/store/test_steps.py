"""The recorded steps and the checkpoint of a job."""

from kit_core.store import steps
from tests.support.job_queue import NOW, create_running_job, run_in_transaction


async def test_steps_keep_insertion_order_and_latest_state(db):
    job = await create_running_job(db)
    for key, state in [("z", "started"), ("a", "done"), ("z", "done")]:
        await run_in_transaction(db, steps.save_step, job, key, "stage", state, {"output": f"{state}\0\ud800"}, NOW)
    recorded_steps = await run_in_transaction(db, steps.list_job_steps, job.id)
    assert list(recorded_steps) == ["z", "a"]
    assert recorded_steps["z"] == steps.StepRow("z", "stage", "done", {"output": "done?"})


async def test_checkpoint_replaces_previous_bundle(db):
    job = await create_running_job(db)
    for bundle in (b"one", b"two\0"):
        await run_in_transaction(db, steps.save_checkpoint, job, bundle)
    assert await run_in_transaction(db, steps.load_checkpoint, job.id) == b"two\0"
