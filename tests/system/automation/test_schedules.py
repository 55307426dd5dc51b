"""Schedules, running hours and fairness between projects, with a simulated clock."""

from collections import defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from kit_core.text.markers import parse_marker
from kit_worker.handlers.automation import schedule
from tests.support.automation import (
    build_automation_files,
    invoke_cli_json,
    list_escalation_titles,
    list_failed_jobs,
    list_merge_requests,
    list_project_resources,
    run_periodic_tasks,
    run_two_workers,
    set_clock,
)
from tests.support.system_harness import call_set_status

BERLIN = ZoneInfo("Europe/Berlin")


def build_nightly_config(*schedule_ids, extra_fields=""):
    fields = f"cron: '30 2 * * *', timezone: 'Europe/Berlin', title: 'Tidy: up', prompt: 'Do.', {extra_fields}"
    schedules = ", ".join(f"{{ id: '{schedule_id}', {fields} }}" for schedule_id in schedule_ids)
    return f"schedules: [{schedules}]"


def list_task_ids(system, project=None):
    return sorted(parse_marker(row["description"])["item"] for row in list_project_resources(system, project=project))


def test_tick_proposes_one_task_and_missed_ticks_are_coalesced(create_system, monkeypatch):
    config = "branchPrefix: 'bots/', " + build_nightly_config("tidy", extra_fields="flow: 'document'")
    system = create_system(build_automation_files(config), start=False)
    set_clock(system, "2025-06-01T12:00Z")
    with run_two_workers(system):
        run_periodic_tasks(system)
        assert list_task_ids(system) == []

        run_periodic_tasks(system, days=1)
        run_periodic_tasks(system, hours=1)
        [merge_request] = list_merge_requests(system)
        assert merge_request.status == "proposed"
        assert merge_request.branch == "bots/tidy-20250602-0030"
        task_source = merge_request.read_file(".slopkit/plans/schedules/tasks/tidy-20250602-0030/TASK.md")
        assert "flow: document\nrisk: medium" in task_source

        run_periodic_tasks(system, days=5)
        assert list_task_ids(system) == ["tidy-20250602-0030", "tidy-20250607-0030"]

        monkeypatch.setattr(schedule, "MAX_OPEN_TASK_COUNT", 2)
        run_periodic_tasks(system, days=1)
        assert list_escalation_titles(system) == ["The schedule `tidy` skips its ticks"]
        assert len(list_task_ids(system)) == 2
        assert system.conversations == []
        assert list_failed_jobs(system) == []


def test_running_hours_defer_status_turn_but_not_mention(create_system):
    config = "hours: { start: '22:00', end: '06:00', timezone: 'Europe/Berlin' }"
    system = create_system(build_automation_files(config), start=False)
    system.role_scripts["planner"] = lambda _: call_set_status("blocked")
    set_clock(system, "2025-06-02T12:00Z")
    with system.run_services():
        merge_request = system.open_merge_request(["kit::task"])
        merge_request.post_note("@kit-reviewer is this sound?")
        system.drain_queue()
        expected_wait = "the running hours, until Mon 02 Jun 22:00 Europe/Berlin"
        assert [turn.role for turn in system.list_turns()] == ["reviewer"]
        assert expected_wait in merge_request.status_note
        [next_work] = invoke_cli_json("next")["projects"]
        assert next_work["mode"] == "implement"
        assert next_work["role"] == "planner"
        assert next_work["task"].startswith(f"!{merge_request.iid} ")
        assert next_work["reason"].endswith(f"waits for {expected_wait}")

        run_periodic_tasks(system, hours=8)
        assert len(system.list_turns("planner")) == 1


@pytest.mark.slow
def test_week_of_ticks_runs_once_and_fairly_across_restart_and_dst_change(create_system):
    config = "hours: { start: '22:00', end: '02:00', timezone: 'Europe/Berlin' }, modes: { promote: ['medium'] }, "
    busy_files = build_automation_files(config + build_nightly_config("a", "b", "c"))
    system = create_system(busy_files, start=False, KIT_CONCURRENCY=1)
    system.role_scripts["planner"] = lambda _: call_set_status("blocked")
    set_clock(system, "2025-03-26T00:10Z")  # on 30 March, Berlin has no 02:30
    other_files = build_automation_files(config + build_nightly_config("a"))
    other_projects = [
        system.gitlab.add_project(f"group/{name}", files=other_files, members=system.members) for name in "xy"
    ]

    def run_workers_until(iso_time):
        with run_two_workers(system):
            for project in other_projects:
                system.connect_project(project)
            run_periodic_tasks(system)
            while system.clock() < datetime.fromisoformat(iso_time):
                run_periodic_tasks(system, hours=2)

    run_workers_until("2025-03-30T00:00Z")
    system.clock.advance(hours=5)
    run_workers_until("2025-04-01T22:00Z")

    tick_times = ["0326-0130", "0327-0130", "0328-0130", "0329-0130", "0330-0100", "0331-0030", "0401-0030"]
    for project, schedule_ids in zip([system.project, *other_projects], ["abc", "a", "a"], strict=True):
        expected_ids = [f"{schedule_id}-2025{tick_time}" for schedule_id in schedule_ids for tick_time in tick_times]
        assert list_task_ids(system, project) == expected_ids
    starts = system.execute_sql(
        "SELECT project_id, worker, steps.started_at FROM steps JOIN jobs ON jobs.id = job_id"
        " WHERE key = 'start' ORDER BY steps.id"
    )
    assert len(starts) == len(system.list_turns()) == 35
    assert len({start["worker"] for start in starts}) == 4
    project_ids_by_date = defaultdict(list)
    for start in starts:
        assert start["started_at"].astimezone(BERLIN).hour in (22, 23, 0, 1)
        project_ids_by_date[start["started_at"].date()].append(start["project_id"])
    # The busy project has three jobs per night, and the other projects' jobs start before its last one.
    assert [len(project_ids) for project_ids in project_ids_by_date.values()] == [5] * 7
    assert [project_ids[-1] for project_ids in project_ids_by_date.values()] == [system.project.id] * 7
    assert list_failed_jobs(system) == []
