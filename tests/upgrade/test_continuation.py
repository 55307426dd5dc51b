"""An installation that was killed in the middle of its work continues after `kit migrate`, and repeats nothing.

`scenario.py` has how each case was recorded, and `observations.py` what users do in each phase.
"""

import pytest

from tests.upgrade.activity import Activity

pytestmark = pytest.mark.timeout(900)


def build_approval(requests=("reviewer",), **counts):
    return Activity(list(requests), ["approved"], approval_count=1, **counts)


def build_development(**counts):
    """The developer commits, and the reviewer then asks a question."""
    return Activity(["developer", "reviewer"], ["review"], **{"commit_count": 1, "note_count": 1} | counts)


def build_new_task(**counts):
    """A task gets its merge request, and its planner posts a plan for approval or a question."""
    return Activity(["planner"], ["planning"], merge_request_count=1, **counts)


def build_new_epic(**counts):
    return Activity(
        ["reviewer"], ["review", "approved"], commit_count=1, approval_count=1, merge_request_count=1, **counts
    )


# By phase and case. In a case that a phase does not list, the bot must do nothing.
EXPECTED_ACTIVITIES = {
    "restart": {
        "killed-in-stage": Activity(
            ["developer", "reviewer", "tester"], ["review", "testing", "approved"], commit_count=2, approval_count=1
        ),
        "killed-after-push": Activity(["reviewer"], ["review"], note_count=1),
        "killed-after-finding": build_approval(requests=[]),
        "killed-after-approval": Activity(statuses=["approved"]),
        "killed-after-block": Activity(statuses=["blocked"]),
        "killed-in-split": Activity(note_count=1),
        "split-child": build_new_epic(),  # the release had opened its issue
        "granted": build_approval(),
        "queued-label": build_approval(),
        "queued-mention": Activity(["tester"], note_count=1),
        "queued-command": Activity(note_count=1),
        "queued-notes": Activity(commit_count=1),
        "queued-issue": build_new_task(commit_count=1, note_count=2),
        "queued-sync": build_new_task(issue_count=1, note_count=1),
        "queued-split": Activity(["scaffolder", "scaffolder"], note_count=1),
        "split-task": build_new_task(commit_count=1, issue_count=1, note_count=1),
        "queued-unblock": Activity(["reviewer"], ["review", "approved"], approval_count=1),
        "train-second": Activity(commit_count=1),
        "docs": Activity(["documenter"]),
    },
    "user_actions": {
        "question": Activity(["planner"], note_count=1),
        "plan": Activity(["developer"], ["developing"], note_count=1),
        "blocked": Activity(["reviewer"], ["review", "approved"], approval_count=1),
        "paused": build_approval(note_count=1),
        "paused-job": build_approval(),
        "cancelled": build_approval(),
        "cancelled-before-start": build_approval(note_count=1),
        "over-budget": build_development(),
        "out-of-minutes": build_approval(),
        "over-budget-split": Activity(["scaffolder", "scaffolder"], note_count=2),
        "granted-epic": build_new_epic(issue_count=1),
        "docs": Activity(["documenter"]),
        # The answer to the documentation pass's grant, and the merge request that copies a spec's comments to notes.
        "unnamed": Activity(note_count=1, commit_count=1, merge_request_count=1),
        "conflict": build_development(),
        "failed-mention": Activity(["reviewer"], note_count=1),
        "retries-exhausted": build_new_task(commit_count=1, note_count=2),
        "failed-pipeline": build_development(),
        "awaits-pipeline": Activity(["reviewer"], note_count=1),
        "invalid-config": build_approval(),
        "uncertain-call": Activity(["developer"]),
        "internal-note": Activity(note_count=1),
    },
    "merge": {"dependent": build_development(commit_count=2)},
    "next_day": {
        "running-hours": build_approval(),
        "daily-budget": build_approval(),
        "rate-limited": Activity(["auditor"], note_count=1),
        "schedule": Activity(["planner"], ["proposed"], commit_count=1, issue_count=1, merge_request_count=1),
        "new-event": Activity(["developer"]),
    },
}


@pytest.mark.parametrize(
    ("phase", "case"), [(phase, case) for phase, activities in EXPECTED_ACTIVITIES.items() for case in activities]
)
def test_case_continues_once(continuation, phase, case):
    assert continuation.phases[phase].activities[case] == EXPECTED_ACTIVITIES[phase][case]


@pytest.mark.parametrize("phase", EXPECTED_ACTIVITIES)
def test_other_cases_get_no_request_note_approval_push_or_issue(continuation, phase):
    unexpected_activities = {
        case: activity
        for case, activity in continuation.phases[phase].activities.items()
        if case not in EXPECTED_ACTIVITIES[phase] and activity != Activity()
    }
    assert unexpected_activities == {}


@pytest.mark.parametrize(
    ("phase", "case", "text"),
    [
        ("restart", "killed-in-stage", "Checkpointed work"),
        ("restart", "killed-in-stage", "Keep the file short."),
        ("restart", "queued-mention", "Is this tested?"),
        ("restart", "docs", "Undocumented change"),
        ("user_actions", "question", "Which colour?"),
        ("user_actions", "question", "Use blue."),
        ("user_actions", "plan", "The plan of plan."),
        ("user_actions", "paused", "session of paused"),
        ("user_actions", "paused-job", "session of paused-job"),
        ("user_actions", "over-budget", "Early work"),
        ("user_actions", "failed-mention", "Is this safe?"),
        ("user_actions", "failed-pipeline", "error: unused import"),
        ("user_actions", "conflict", "src/conflict.txt"),
        ("merge", "dependent", "The plan of dependent."),
        ("next_day", "rate-limited", "Is this licensed?"),
    ],
)
def test_first_request_has_the_stored_context(continuation, phase, case, text):
    assert text in continuation.phases[phase].prompts[case][0]


def test_delivered_comment_is_not_delivered_again(continuation):
    assert continuation.phases["restart"].prompts["killed-in-stage"][0].count("Keep the file short.") == 1


def test_documentation_pass_skips_documented_commits(continuation):
    assert "Documented change" not in continuation.phases["restart"].prompts["docs"][0]


def test_checkpointed_commit_is_pushed(continuation):
    assert continuation.phases["restart"].commit_subjects["killed-in-stage"] == ["Checkpointed work", "Repair"]


@pytest.mark.parametrize("phase", ["restart", "user_actions"])
@pytest.mark.parametrize("case", ["approved", "queued-rebase"])
@pytest.mark.parametrize(
    ("attribute", "expected"), [("status", "approved"), ("approvers", ["agency"]), ("gate", "success")]
)
def test_approval_survives_upgrade_and_rebase(continuation, phase, case, attribute, expected):
    assert getattr(continuation.phases[phase].merge_requests[case], attribute) == expected


def test_approved_merge_request_was_rebased(continuation):
    before, after = (continuation.phases[phase].merge_requests["approved"] for phase in ("restart", "user_actions"))
    assert before.sha != after.sha


@pytest.mark.parametrize("text", ["The plan of approved.", "The review of approved.", "The file exists", "file exists"])
def test_status_note_keeps_plan_verdicts_and_proofs(continuation, text):
    assert text in continuation.phases["user_actions"].merge_requests["approved"].status_notes[0]


def test_no_merge_request_has_two_status_notes(continuation):
    merge_requests = continuation.phases["next_day"].merge_requests
    assert [case for case, merge_request in merge_requests.items() if len(merge_request.status_notes) > 1] == []


@pytest.mark.parametrize(
    ("phase", "case", "expected_state"),
    [
        ("restart", "train-first", "merged"),
        ("restart", "train-second", "opened"),
        ("user_actions", "train-second", "merged"),
    ],
)
def test_merge_train_keeps_its_order(continuation, phase, case, expected_state):
    assert continuation.phases[phase].merge_requests[case].state == expected_state


@pytest.mark.parametrize(
    ("case", "expected_output"), [("uncertain-stage", {"receipt": 7}), ("queued-run", None), ("uncertain-call", None)]
)
def test_flow_run_has_its_output(continuation, case, expected_output):
    assert continuation.jobs[case]["result"]["output"] == expected_output


@pytest.mark.parametrize("case", ["uncertain-stage", "uncertain-call", "queued-run", "paused-job"])
def test_recorded_job_finishes(continuation, case):
    assert continuation.jobs[case]["state"] == "done"


def test_answer_to_why_hides_the_internal_note(continuation):
    [answer] = continuation.phases["user_actions"].notes["internal-note"]
    assert "internal" not in answer.lower()


def test_watches_keep_their_progress(continuation):
    progress = {watch["id"]: (watch["state"], watch["cursor"], watch["accepted"]) for watch in continuation.watches}
    assert progress == {"feed": ("running", 3, 2), "broken": ("running", None, 0), "suspended": ("paused", 1, 0)}


def test_only_the_task_with_a_closed_blocker_still_has_a_waiting_job(continuation):
    titles = [job["title"] for job in continuation.overview["waiting"] if job["role"]]
    assert titles == ["Draft: Case closed-blocker"]


def test_no_job_raises_an_exception(continuation):
    assert [record for record in continuation.log_records if record["level"] == "error"] == []


def test_metrics_keep_their_names_types_and_labels(continuation, recording):
    def list_facts(metrics):
        return {(name, fact) for name, metric in metrics.items() for fact in (metric["type"], *metric["labels"])}

    assert list_facts(recording.manifest["metrics"]) - list_facts(continuation.metrics) == set()


def test_simulator_is_restored_completely(continuation, recording):
    assert continuation.restored_gitlab == recording.read_json("gitlab")
