"""The choice of a project's next work."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from kit_core.domain.config import Config
from kit_core.policy.modes import IdleRun, OpenJob, OpenTask, ProjectActivity, choose_next_work

NOW = datetime(2025, 6, 2, 12, tzinfo=UTC)
ACTIVITY = ProjectActivity(1, NOW, Config(modes={"plan": True, "idle": True, "maxProposals": 2}), head="b")
PROPOSAL = OpenTask(1, "One", "proposed", is_plannable=True)


@pytest.mark.parametrize(
    ("fields", "expected_mode", "expected_flow"),
    [
        ({}, "idle", "idle"),
        ({"config": Config(), "tasks": [PROPOSAL]}, "rest", None),
        ({"tasks": [PROPOSAL]}, "plan", "plan"),
        ({"tasks": [PROPOSAL], "jobs": [OpenJob(1, "!2", "developer", "develop", "waiting")]}, "implement", None),
        ({"tasks": [PROPOSAL], "jobs": [OpenJob(1, "!2", "developer", "develop", "parked")]}, "plan", "plan"),
        ({"tasks": [PROPOSAL], "jobs": [OpenJob(1, "!1", "planner", "plan", "parked")]}, "plan", None),
        ({"jobs": [OpenJob(1, "!2", "", "reconcile", "running")]}, "rest", None),
        ({"tasks": [OpenTask(1, "", "proposed"), OpenTask(2, "", "approved", "idle-x")]}, "rest", None),
        ({"last_idle_run": IdleRun("a", NOW - timedelta(hours=23))}, "rest", None),
        ({"last_idle_run": IdleRun("a", NOW - timedelta(hours=25))}, "idle", "idle"),
        ({"last_idle_run": IdleRun("b", NOW - timedelta(days=30))}, "rest", None),
        ({"config_error": "config.ts:1: no"}, "rest", None),
        ({"config": Config(modes={"idle": True}, hours={"start": "22:00", "end": "06:00"})}, "rest", None),
        ({"tasks": [PROPOSAL], "pause_scopes": ("project",)}, "rest", None),
    ],
)
def test_ready_jobs_precede_planning_and_planning_precedes_idle_work(fields, expected_mode, expected_flow):
    next_work = choose_next_work(replace(ACTIVITY, **fields))
    assert next_work.mode == expected_mode
    assert (next_work.request and next_work.request.flow) == expected_flow
