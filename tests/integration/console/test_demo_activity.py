"""`kit demo` reads from the status note's marker whether a merge request waits for its merge."""

from unittest.mock import Mock

import pytest

from kit_console.demo.activity import is_ready_to_merge
from kit_core.domain.reasons import ReasonCode
from kit_core.text.markers import add_marker


@pytest.mark.parametrize(
    ("wait_code", "expected"),
    [
        (ReasonCode.MERGE, True),
        (ReasonCode.MERGE_WITHOUT_GATE, True),
        (ReasonCode.MERGE_WITHOUT_APPROVAL, True),
        (ReasonCode.MERGE_AFTER_TRAIN, True),
        (ReasonCode.MERGE_TRAIN, False),
        ("none", False),
    ],
)
def test_merge_request_is_ready_when_it_waits_for_user_to_merge(wait_code, expected):
    merge_request = Mock()
    merge_request.notes.list.return_value = [Mock(body=add_marker("Status", {"note": "status", "wait": wait_code}))]
    assert is_ready_to_merge(merge_request) is expected
