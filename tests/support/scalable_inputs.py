"""Inputs of any size for each parser. `benchmarks/growth.py` times them, and tests measure calls and memory."""

import json
from functools import partial

from kit_core.text import diffs
from kit_core.text.gitlab_text import sanitize_for_gitlab
from kit_core.text.mentions import parse_mentions
from kit_sync import notes
from tests.support.parsers import (
    ROLES,
    build_comment,
    encode_payload,
    load_project_files,
    parse_junit_report,
    parse_watch_output,
    route_webhook_body,
)
from tests.support.webhooks import build_label_change_payload, build_note_payload

PROSE = "The cart applies `discount` before *tax*, @kit-developer.\n\n"


def build_push_payload(size):
    commits = [{"added": [f".slopkit/plans/tasks/t{index}/TASK.md" for index in range(size)]}]
    return {
        **build_note_payload(),
        "object_kind": "push",
        "ref": "refs/heads/main",
        "after": "a" * 40,
        "commits": commits,
    }


def build_many_labels_payload(size):
    names = [f"area::{index}" for index in range(size)]
    return build_label_change_payload(names, [*names, "kit::task"])


def build_work_item_files(size):
    template = "---\nblocked_by: [{}]\n---\n# A task\n\n" + PROSE * 5
    return {f"plans/tasks/t{index}/TASK.md": template.format(f"t{index - 1}" if index else "") for index in range(size)}


def build_flow_files(size):
    stages = "".join(f"  - {{<<: *first, name: s{index}}}\n" for index in range(1, size))
    return {"flows/a.yaml": f"stages:\n  - &first {{name: s0, action: {{exec: [make, test]}}}}\n{stages}"}


def build_config_files(size):
    values = "".join(f"V{index}: shared,\n" for index in range(size))
    return {"config.ts": f"const shared = 'x';\nexport default {{ env: {{\n{values}}} }};"}


def build_test_diff(size):
    file_diff = (
        "diff --git a/{0} b/{0}\n--- a/{0}\n+++ b/{0}\n@@ -1,2 +1 @@\n-def test_{1}():\n-    assert a == {1}\n+pass\n"
    )
    return "".join(file_diff.format(f"tests/test_{index}.py", index) for index in range(size))


def build_junit_report(size):
    return f"<testsuite>{''.join(f'<testcase name={str(index)!r}/>' for index in range(size))}</testsuite>".encode()


def build_notes_update(size):
    comments = [build_comment(index, PROSE * 3) for index in range(size)]
    return partial(notes.render_notes_file, notes.render_notes_file(None, comments[1:]), comments)


# Maps each name to a typical size, and to a function that takes a size and returns a call that parses such an input.
SCALING_CASES = {
    "Webhook, files of a push": (
        200,
        lambda size: partial(route_webhook_body, encode_payload(build_push_payload(size))),
    ),
    "Webhook, labels": (20, lambda size: partial(route_webhook_body, encode_payload(build_many_labels_payload(size)))),
    "Mentions, paragraphs": (20, lambda size: partial(parse_mentions, PROSE * size, ROLES)),
    "Posted text, paragraphs": (50, lambda size: partial(sanitize_for_gitlab, f"/close\n{PROSE}" * size, ())),
    "Work items": (50, lambda size: partial(load_project_files, build_work_item_files(size))),
    "Flow, stages through an alias": (5, lambda size: partial(load_project_files, build_flow_files(size))),
    "config.ts, values": (50, lambda size: partial(load_project_files, build_config_files(size))),
    "notes.md, comments": (50, build_notes_update),
    "Diff, test files": (20, lambda size: partial(diffs.find_weakened_tests, build_test_diff(size))),
    "JUnit, cases": (200, lambda size: partial(parse_junit_report, build_junit_report(size))),
    "Watch, events": (
        50,
        lambda size: partial(parse_watch_output, json.dumps({"events": [{"id": index} for index in range(size)]})),
    ),
}
