"""With an empty database, `kit reindex` reads the markers and status notes that a release wrote in GitLab."""

import pytest

from tests.upgrade.activity import Activity

pytestmark = pytest.mark.timeout(900)


def test_report_has_no_error(reindex):
    assert reindex.report["error"] is None


@pytest.mark.parametrize("case", ["approved", "question", "plan", "blocked", "paused", "cancelled", "dependent"])
def test_waiting_merge_request_still_waits(reindex, case):
    assert reindex.phases["restart"].activities[case] == Activity()


@pytest.mark.parametrize("case", ["question", "plan", "blocked", "cancelled"])
def test_merge_request_is_shown_as_waiting_for_a_user(reindex, case):
    assert reindex.views[case]["merge_request"]["needs_person"] is True


@pytest.mark.parametrize("case", ["queued-mention", "queued-command"])
def test_unanswered_comment_is_answered_once(reindex, case):
    assert reindex.phases["restart"].activities[case].note_count == 1


@pytest.mark.parametrize(
    ("attribute", "expected"), [("status", "approved"), ("approvers", ["agency"]), ("gate", "success")]
)
def test_approval_is_kept(reindex, attribute, expected):
    assert getattr(reindex.phases["user_actions"].merge_requests["approved"], attribute) == expected


def test_verdicts_are_recovered(reindex):
    verdicts = reindex.views["approved"]["evidence"]["verdicts"]
    assert {verdict["status"]: verdict["summary"] for verdict in verdicts if verdict["current"]} == {
        "review": "The review of approved.",
        "testing": "One proof.",
    }


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("question", Activity(["planner"], note_count=1)),
        ("plan", Activity(["developer"], ["developing"], note_count=1)),
        ("blocked", Activity(["reviewer"], ["review", "approved"], approval_count=1)),
        ("paused", Activity(["reviewer"], ["approved"], note_count=1, approval_count=1)),
        ("cancelled", Activity(["reviewer"], ["approved"], note_count=1, approval_count=1)),
    ],
)
def test_merge_request_continues_when_its_user_acts(reindex, case, expected):
    assert reindex.phases["user_actions"].activities[case] == expected


@pytest.mark.parametrize(("case", "text"), [("plan", "The plan of plan."), ("question", "Use blue.")])
def test_first_request_has_the_recovered_context(reindex, case, text):
    assert text in reindex.phases["user_actions"].prompts[case][0]
