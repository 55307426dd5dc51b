"""The kind, status and cycle count that a merge request's label events imply."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit_core.domain.status import Kind, Status
from tests.support.label_events import EVENT_TOKENS, USERS, replay_events


@pytest.mark.parametrize(
    ("history", "status", "pending_status"),
    [
        ("user+task", None, "planning"),
        ("user+task own+planning own+developing own-planning", "developing", None),
        ("user+review", "review", None),
        ("user+developing user+review", "review", None),
        ("user+task own+review user+proposed own+testing own-review", "proposed", None),
        ("user+task own+review user-review", None, None),
        ("user+task user-task", None, None),
        ("bot+task own+task own+review deleted+review", None, None),
        ("user+review bot-review bot+approved", "review", None),
        ("user+review own+blocked own-review bot-blocked bot+testing", "blocked", None),
        ("user+review own+blocked own-review own-blocked own+testing", "blocked", None),
        ("user+review own+blocked own-review user-blocked", None, "review"),
        ("user+review own+blocked own-review user+testing", "testing", None),
        ("user+review user+blocked own+testing own-review own-testing user-blocked", None, "review"),
        ("user+blocked user-blocked", None, "planning"),
        ("user+review user+? user-?", "review", None),
    ],
)
def test_history_determines_the_status(history, status, pending_status):
    labels = replay_events(history)
    assert labels.status == status
    assert labels.pending_status == pending_status


@pytest.mark.parametrize(
    ("history", "expected"), [("user+approved", True), ("user+testing own+approved own-testing", False)]
)
def test_status_records_whether_a_user_set_the_label(history, expected):
    assert replay_events(history).is_set_by_user is expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("user+design::approved", True),
        ("own+design::approved", False),
        ("bot+design::approved", False),
        ("user+design::approved user-design::approved", False),
        ("user+design::approved bot-design::approved bot+design::approved", False),
    ],
)
def test_only_a_user_approves_a_design(history, expected):
    assert replay_events(f"user+planning {history}").is_design_approved is expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("user+review", Kind.TASK),
        ("user+task user+docs", Kind.DOCS),
        ("user+spec user+docs user-docs", Kind.SPEC),
        ("user+task bot+docs", Kind.TASK),
    ],
)
def test_latest_authorized_kind_applies(history, expected):
    assert replay_events(history).kind is expected


def test_only_a_user_becomes_the_requester():
    assert replay_events("user+task own+planning bot+review").requester is USERS["user"]


def test_present_statuses_include_unauthorized_labels():
    assert replay_events("user+review bot+approved").present_statuses == {Status.REVIEW, Status.APPROVED}


def test_kinds_only_project_ignores_a_status_without_a_kind():
    assert replay_events("user+review", kinds_only=True).status is None
    assert replay_events("user+review user+docs", kinds_only=True).role == "reviewer"


def test_own_labels_count_on_a_merge_request_that_the_bot_opened():
    assert replay_events("own+epic own+review", is_opened_by_bot=True).kind is Kind.EPIC


def test_cycle_count_includes_all_accounts_since_the_last_block():
    history = "user+review bot+testing own+blocked user+review own+testing own-review bot+review"
    assert replay_events(history).cycle_count == 2


def test_cycle_count_is_the_maximum_of_review_and_testing_additions():
    cycles = "own+changes-requested own+review own+testing own+changes-requested own+review own+testing"
    assert replay_events(f"user+review {cycles}").cycle_count == 3


def test_cycle_count_is_kept_until_a_user_unblocks():
    history = "user+review own+changes-requested own-review own+review own+blocked own-review"
    assert replay_events(history).cycle_count == 2
    assert replay_events(f"{history} bot-blocked own+blocked").cycle_count == 2
    assert replay_events(f"{history} user-blocked").cycle_count == 0


def test_restoring_a_label_that_a_bot_removed_starts_no_turn():
    assert replay_events("user+review bot-review own+review").status_event_id == 1


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(EVENT_TOKENS, max_size=15),
    st.lists(EVENT_TOKENS.filter(lambda token: not token.startswith("user")), max_size=15),
)
def test_only_a_user_leaves_blocked(earlier_tokens, later_tokens):
    assert replay_events(" ".join([*earlier_tokens, "user+blocked", *later_tokens])).status is Status.BLOCKED


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(EVENT_TOKENS, max_size=25))
def test_other_bots_never_change_the_status(tokens):
    trusted_tokens = [token for token in tokens if token.startswith(("user", "own"))]
    assert replay_events(" ".join(tokens)).status == replay_events(" ".join(trusted_tokens)).status
