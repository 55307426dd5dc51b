"""Authorship, objections and findings in the notes of a merge request."""

from datetime import UTC, datetime

import pytest

from kit_core.domain.findings import Finding
from kit_core.domain.gitlab import Note, User
from kit_core.domain.status import Status
from kit_core.policy.discussion import Discussion
from kit_core.text.markers import add_marker

NOW = datetime(2030, 1, 1, tzinfo=UTC)
USER, BOT, FORMER_BOT = User(1, "maintainer"), User(2, "agency"), User(3, "former")
FINDING_MARKER = {"role": "reviewer", "severity": "blocking", "title": "Off by one", "path": "a.py"}


def build_note(note_id=1, author=USER, *, marker=None, thread_id=None, body="Text", **fields) -> Note:
    return Note(note_id, thread_id or f"thread-{note_id}", author, add_marker(body, marker or {}), NOW, NOW, **fields)


def build_discussion(*notes: Note) -> Discussion:
    return Discussion(notes, BOT.id, [FORMER_BOT.id])


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        (build_note(author=BOT), True),
        (build_note(author=BOT, system=True), False),
        (build_note(author=FORMER_BOT, marker={"role": "tester"}), True),
        (build_note(author=FORMER_BOT), False),
        (build_note(author=USER, marker={"role": "tester"}), False),
        (build_note(author=None, marker={"role": "tester"}), False),
    ],
)
def test_own_note_is_identified_by_author_and_marker(note, expected):
    assert build_discussion(note).is_own_note(note) is expected


@pytest.mark.parametrize(
    ("authors", "expected_id"),
    [([USER], None), ([FORMER_BOT, FORMER_BOT], 1), ([FORMER_BOT, BOT, BOT], 1), ([USER, BOT, FORMER_BOT], 1)],
)
def test_status_note_is_the_first_editable_one_or_the_newest(authors, expected_id):
    notes = [build_note(index, author, marker={"note": "status"}) for index, author in enumerate(authors)]
    status_note = build_discussion(*notes).status_note
    assert (status_note and status_note.id) == expected_id


@pytest.mark.parametrize("status", [None, *Status])
@pytest.mark.parametrize(
    ("fields", "objecting_statuses"),
    [
        ({"system": True, "body": "requested changes"}, {"review", "testing", "approved"}),
        ({"system": True, "body": "approved this merge request"}, set()),
        ({"body": "requested changes"}, set()),
        ({"path": "a.py"}, {"approved"}),
        ({"path": "a.py", "resolved": True}, set()),
        ({"path": "a.py", "internal": True}, set()),
        ({"path": "a.py", "thread_id": "thread-1"}, set()),
    ],
)
def test_objection_is_a_change_request_or_a_new_diff_thread(fields, objecting_statuses, status):
    note = build_note(2, **fields)
    assert build_discussion(build_note(1), note).is_objection(note, status) is (status in objecting_statuses)


def test_preceding_roles_ignore_system_internal_and_status_notes():
    discussion = build_discussion(
        build_note(1, BOT, marker={"role": "reviewer"}),
        build_note(2, BOT, marker={"role": "developer"}),
        build_note(3, BOT, marker={"note": "status"}),
        build_note(4, system=True),
        build_note(5, internal=True),
        build_note(6, thread_id="thread-1", marker={"role": "tester"}),
        build_note(7),
    )
    expected = {1: (None, None), 2: (None, "reviewer"), 6: ("reviewer", "developer"), 7: (None, None)}
    assert discussion.get_preceding_roles() == expected


def test_findings_are_own_threads_with_a_severity():
    discussion = build_discussion(
        build_note(1, BOT, marker=FINDING_MARKER, line=4),
        build_note(2, BOT, marker=FINDING_MARKER, thread_id="thread-1"),
        build_note(3, USER, marker=FINDING_MARKER),
        build_note(4, BOT, marker={"severity": "unknown"}),
    )
    assert discussion.findings == [Finding(**FINDING_MARKER, body="Text", line=4, id=1, thread="thread-1")]


@pytest.mark.parametrize(
    ("is_resolved", "resolver", "expected"),
    [(False, None, False), (True, USER, True), (True, None, True), (True, BOT, False), (True, FORMER_BOT, False)],
)
def test_finding_is_dismissed_only_by_a_user(is_resolved, resolver, expected):
    note = build_note(1, BOT, marker=FINDING_MARKER, resolved=is_resolved, resolved_by=resolver)
    assert build_discussion(note).findings[0].dismissed is expected
