"""The findings that a review opens and resolves."""

import pytest

from kit_core.domain.findings import Finding
from kit_core.policy.review import FindingChanges, plan_finding_changes

OPEN = Finding(severity="blocking", title="Off by one", path="a.py", id=1)
RESOLVED = OPEN.model_copy(update={"resolved": True})
DUPLICATE = Finding(severity="nit", title="OFF BY ONE", path="a.py", line=9)
OTHER_FILE = Finding(severity="blocking", title="Off by one", path="b.py")


@pytest.mark.parametrize(
    ("existing", "reported", "fixed_ids", "has_passed", "expected"),
    [
        ([], [OTHER_FILE], [], False, FindingChanges([OTHER_FILE], [], [OTHER_FILE])),
        ([OPEN], [], [], False, FindingChanges([], [], [OPEN])),
        ([OPEN], [], [2], False, FindingChanges([], [], [OPEN])),
        ([OPEN], [DUPLICATE], [], False, FindingChanges([], [], [OPEN])),
        ([OPEN], [OTHER_FILE], [], False, FindingChanges([OTHER_FILE], [], [OPEN, OTHER_FILE])),
        ([OPEN], [OTHER_FILE], [1], False, FindingChanges([OTHER_FILE], [OPEN], [OTHER_FILE])),
        ([RESOLVED], [DUPLICATE], [1], False, FindingChanges([DUPLICATE], [], [DUPLICATE])),
        ([OPEN], [], [], True, FindingChanges([], [OPEN], [])),
        ([RESOLVED], [OTHER_FILE], [], True, FindingChanges([OTHER_FILE], [], [])),
    ],
)
def test_finding_changes(existing, reported, fixed_ids, has_passed, expected):
    assert plan_finding_changes(existing, reported, fixed_ids, has_passed=has_passed) == expected
