"""The train merges only the verified head of an approved merge request, on top of its target branch."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.policy.merge_train import TrainStep, plan_train_step

NOW = datetime(2030, 1, 1, tzinfo=UTC)
MERGE_REQUEST = MergeRequest(
    iid=1,
    title="Title",
    description="",
    state="opened",
    draft=False,
    labels=("kit::task", "status::approved", "bug"),
    author=None,
    source_branch="topic",
    target_branch="main",
    sha="head",
    is_from_fork=False,
    web_url="",
    created_at=NOW,
    updated_at=NOW,
    merge_status="mergeable",
)


def plan_step(*, posted_gate=("head", "success"), contains_target=True, have_definitions_changed=False, **fields):
    return plan_train_step(
        replace(MERGE_REQUEST, **fields),
        MergeRequestState(posted_gate=posted_gate, target_branch="main"),
        head="head",
        contains_target=contains_target,
        have_definitions_changed=have_definitions_changed,
    )


@pytest.mark.parametrize("contains_target", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"state": "closed"},
        {"state": "locked"},
        {"state": "merged"},
        {"labels": ("kit::task",)},
        {"labels": ("status::review",)},
        {"labels": ("status::approved", "status::blocked")},
        {"target_branch": "release"},
        {"posted_gate": None},
        {"posted_gate": ("older", "success")},
        {"posted_gate": ("head", "pending")},
        {"posted_gate": ("head", "skipped")},
        {"have_definitions_changed": True},
    ],
    ids=str,
)
def test_unverified_merge_request_is_neither_updated_nor_merged(changes, contains_target):
    assert plan_step(contains_target=contains_target, **changes) is TrainStep.RECONCILE


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, TrainStep.MERGE),
        ({"contains_target": False}, TrainStep.UPDATE_BRANCH),
        ({"contains_target": False, "merge_status": "checking"}, TrainStep.UPDATE_BRANCH),
        ({"sha": "older"}, TrainStep.RETRY_LATER),
        ({"merge_status": "preparing"}, TrainStep.RETRY_LATER),
        ({"merge_status": "unchecked"}, TrainStep.RETRY_LATER),
        ({"merge_status": "checking"}, TrainStep.RETRY_LATER),
        ({"merge_status": "approvals_syncing"}, TrainStep.RETRY_LATER),
        ({"merge_status": "not_approved"}, TrainStep.MERGE),  # the merge step reports a permanent status to the user
    ],
    ids=str,
)
def test_step_for_a_verified_merge_request(changes, expected):
    assert plan_step(**changes) is expected
