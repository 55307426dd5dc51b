"""Mutated input gives a result or a validation error, never a crash. Set SEED or FUZZ_ROUNDS to vary the run."""

import copy
import json
import os
import random
from collections import Counter

import pytest

from kit_acceptor.webhook import WebhookRejectedError
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.messages.commands import format_help
from kit_core.messages.reasons import escape_plain_text
from kit_core.policy.commands import parse_command
from kit_core.store.db import to_json
from kit_core.text import diffs
from kit_core.text.gitlab_text import sanitize_for_gitlab
from kit_core.text.markdown import format_code_block
from kit_core.text.markdown_sections import parse_acceptance_criteria
from kit_core.text.markers import add_marker, parse_marker, strip_marker
from kit_core.text.mentions import parse_mentions
from kit_simulator.gitlab import GitLab
from kit_simulator.gitlab.actions import quick_actions
from kit_sync import notes
from kit_sync.description import SyncedDescription, normalize_description_part
from kit_worker.agent.interface import ToolError
from kit_worker.verification import junit
from tests.support.parsers import (
    ROLES,
    build_comment,
    load_project_files,
    parse_junit_report,
    parse_watch_output,
    route_webhook_body,
)
from tests.support.sample_files import FULL_CONFIG_SOURCE, SAMPLE_FLOW_SOURCE, SAMPLE_TASK_SOURCE

SEED, ROUNDS = os.environ.get("SEED", "1"), int(os.environ.get("FUZZ_ROUNDS", 1000))
SYNTAX_FRAGMENTS = [
    *"{}[]()'\"`,:;#&*!|>-+\\\n\r\t \0\ufeff\u2028\x85\x0cé😀?<.@/%=_",
    *[
        "...",
        "${",
        "---\n",
        "<<: ",
        "null",
        "/*",
        "//",
        "\\u",
        "\\x",
        " as ",
        "const ",
        "export ",
        "? ",
        "1e9",
        "%YAML",
    ],
    *["```", "~~~\n", ">>>\n", "\n\n", "\n    ", "<!--", "-->", "&#64;", "\\ud83d", "\\u0000", "NaN", "9" * 30],
]
EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    2**63,
    10**30,
    "",
    "x",
    "\0",
    "\ud83d",
    "é" * 1001,
    "0" * 40,
    [],
    {},
    [None],
    [{}],
]
NOTE = """@kit-developer please, and `@kit-tester` not. cc @someone, @kit-reveiwer
> @kit-planner said so

@kit retry now
/close
[a link](https://example.com/@kit-scaffolder) @all
```sh
/label ~bug
```
<!-- kit note=status -->
<!-- slopkit:end -->
<!-- note 1 abc -->
### A heading
"""


def mutate_text(sample, rounds=ROUNDS):
    """Yield `rounds` copies of `sample`, each with a few random insertions and deletions."""
    rng = random.Random(f"{SEED}{sample}")
    for _ in range(rounds):
        text = sample
        for _ in range(rng.choice([1, 1, 2, 3, 8])):
            offset, sample_offset = rng.randrange(len(text) + 1), rng.randrange(len(sample))
            fragment = rng.choice(
                [rng.choice(SYNTAX_FRAGMENTS), sample[sample_offset : sample_offset + rng.randint(0, 20)], ""]
            )
            text = text[:offset] + fragment + text[offset + rng.choice([0, 0, 1, 8]) :]
        yield text


def mutate_json(sample, rounds=ROUNDS):
    """Yield `rounds` JSON encodings of `sample`, each with a few values replaced or removed."""

    def iter_locations(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from iter_locations(value[key])

    rng, text = random.Random(f"{SEED}{len(sample)}"), json.dumps(sample)
    for _ in range(rounds):
        value = json.loads(text)
        for container, key in rng.choices(list(iter_locations(value)), k=rng.choice([1, 2, 10])):
            if isinstance(container, dict) and rng.random() < 0.3:
                container.pop(key, None)
            else:
                container[key] = copy.deepcopy(rng.choice(EDGE_CASE_VALUES))
        yield json.dumps(value)


def is_valid_jsonb(text):
    """Return whether Postgres accepts `text` as jsonb."""
    strings = json.dumps(json.loads(text, parse_constant=pytest.fail), ensure_ascii=False)
    return strings.encode() and "\\u0000" not in strings.replace("\\\\", "")


@pytest.mark.parametrize(
    ("path", "sample"),
    [
        ("config.ts", FULL_CONFIG_SOURCE),
        ("flows/a.yaml", SAMPLE_FLOW_SOURCE),
        ("plans/tasks/a/TASK.md", SAMPLE_TASK_SOURCE),
        ("agents/a.md", "---\nmode: replace\ncommits: true\n---\nText"),
        ("skills/a/SKILL.md", "---\nname: a\ndescription: When to use it.\n---\nText"),
    ],
    ids=["config", "flow", "task", "role", "skill"],
)
def test_project_file_gives_values_or_diagnostics_with_valid_lines(path, sample):
    accepted_count = 0
    for text in mutate_text(sample):
        try:
            definitions, items = load_project_files({path: text})
        except InvalidFilesError as error:
            assert all(1 <= diagnostic.line <= len(text.splitlines()) + 1 for diagnostic in error.diagnostics), text
            continue
        accepted_count += 1
        assert type(definitions).model_validate_json(definitions.model_dump_json()) == definitions, text
        assert all(item.title and item.body and all(parse_acceptance_criteria(item.body)) for item in items), text
    assert 0 < accepted_count < ROUNDS


@pytest.fixture(scope="module")
def payloads(tmp_path_factory):
    """The simulator's last webhook of each kind."""
    with GitLab(tmp_path_factory.mktemp("gitlab")) as gitlab:
        user = gitlab.add_user("maintainer")
        project = gitlab.add_project("demo/shop", files={"README.md": "Shop\n"}, members={user: 40})
        gitlab.add_hook(project, f"{gitlab.url}/unused")
        gitlab.faults.drop_hooks(None)
        gitlab.commit(project, user, "cart", {".slopkit/specs/cart/SPEC.md": "# Cart\n"})
        merge_request = gitlab.add_merge_request(project, user, "cart", "Add a cart", labels=["bug"])
        gitlab.set_labels(merge_request, user, add=["kit::task", "status::review"])
        gitlab.add_note(merge_request, user, "@kit-developer please")
        gitlab.add_issue(project, user, "A cart", labels=["kit::task"])
        gitlab.add_pipeline(project, "cart", jobs={"test": "failed"})
        return {delivery.payload["object_kind"]: delivery.payload for delivery in gitlab.dropped_deliveries}


@pytest.mark.parametrize("kind", ["merge_request", "issue", "note", "push", "pipeline", "build"])
def test_webhook_is_rejected_or_routed_to_storable_jobs(payloads, kind):
    outcome_counts = Counter()
    for text in [*mutate_json(payloads[kind], ROUNDS // 2), *mutate_text(json.dumps(payloads[kind]), ROUNDS // 4)]:
        try:
            routing = route_webhook_body(text.encode())
        except WebhookRejectedError:
            outcome_counts["rejected"] += 1
            continue
        outcome_counts["queued" if routing.jobs else "ignored"] += 1
        assert routing.reason, text
        rows = [[job.lane, cause.key, cause.payload.to_json()] for job in routing.jobs for cause in job.causes]
        assert is_valid_jsonb(to_json(rows))
    assert len(outcome_counts) == 3


def test_mentions_in_code_blocks_and_quotes_are_ignored():
    role_counts = Counter()
    for text in mutate_text(NOTE):
        mentions = parse_mentions(text, ROLES)
        role_counts.update(mentions.roles)
        assert set(mentions.roles) <= set(ROLES), text
        quoted = "\n".join(f"> {line}" for line in text.replace("\r", "").split("\n"))
        for hidden_text in (format_code_block(text.replace("\r", "")), quoted):
            hidden_mentions = parse_mentions(hidden_text, ROLES)
            assert hidden_mentions.roles == (), hidden_text
            assert hidden_mentions.command is None, hidden_text
    assert role_counts["developer"] > role_counts["tester"] > 0


def test_command_reply_contains_no_mention():
    for text in mutate_text("please, Grant `@kit-tester` $10 @someone"):
        command, remainder = parse_command(text)
        assert remainder in text
        for reply in (format_help(command, ROLES), escape_plain_text(text)):
            mentions = parse_mentions(reply, ROLES)
            assert mentions.roles == (), text
            assert mentions.has_user_mention is False, text
            assert mentions.command is None, text


def test_sanitized_text_keeps_marker_and_has_no_forged_marker_or_quick_action():
    for text in mutate_text(NOTE):
        sanitized, marker = sanitize_for_gitlab(text, ()), {"key": "1", "title": text[:60]}
        assert sanitize_for_gitlab(sanitized, ()) == sanitized, text
        assert parse_marker(sanitized) == {}, text
        stored, executed_actions = quick_actions.extract_quick_actions(add_marker(sanitized, marker))
        assert executed_actions == [], text
        assert parse_marker(stored) == marker, text
        assert strip_marker(stored) == sanitized.strip(), text


def test_mutated_marker_is_parsed_or_ignored():
    sample = add_marker("Text", {"note": "status", "title": "é & <b>"})
    assert {bool(parse_marker(text)) for text in mutate_text(sample)} == {True, False}


def test_description_round_trips():
    for text in mutate_text(NOTE):
        description = SyncedDescription("Above.", "Links.", normalize_description_part(text, ()), "Below.")
        assert (
            SyncedDescription.parse(add_marker(sanitize_for_gitlab(str(description), ()), {"item": "a"})) == description
        ), text


def test_comment_in_notes_file_is_stable_and_removable():
    first = build_comment(1, "First.")
    file_with_first = notes.render_notes_file(None, [first])
    for text in mutate_text(NOTE):
        comments = [first, build_comment(2, text)]
        file_with_both = notes.render_notes_file(file_with_first, comments)
        assert not notes.is_notes_file_stale(file_with_both, comments), text
        assert notes.render_notes_file(file_with_both, [first]) == file_with_first, text


def test_mutated_notes_file_converges_in_one_update():
    comments = [build_comment(note_id, f"Comment {note_id}.\n\nMore.") for note_id in (1, 2, 3)]
    sample = notes.render_notes_file(None, comments[:2]).decode() + "\nA user's text.\n"
    for text in mutate_text(sample):
        repaired = notes.render_notes_file(text.encode(), comments[1:])
        assert notes.render_notes_file(repaired, comments[1:]) == repaired, text
        assert b"A user's text." in repaired or "\n\nA user's text.\n" not in text, text


DIFF = r"""diff --git "a/tests/test_\303\251.py" "b/tests/test_\303\251.py"
--- "a/tests/test_\303\251.py"
+++ "b/tests/test_\303\251.py"
@@ -1,5 +1,4 @@
 def test_total():
-    assert total() == 3
-def test_gone():
+    assert total() is not None
+@pytest.mark.skip
\ No newline at end of file
diff --git a/a_test.go b/a.go
rename from a_test.go
rename to a.go
"""


def test_diff_gives_warnings_and_positions():
    counts_by_is_missing = Counter()
    header, separator, hunks = DIFF.partition("@@")  # git itself quotes the names, and a patch's author writes the rest
    for text in (header + remainder for remainder in mutate_text(separator + hunks)):
        assert all(warning.endswith(".") for warning in diffs.find_weakened_tests(text)), text
        counts_by_is_missing[diffs.find_diff_position(text, "tests/test_é.py", 1) is None] += 1
    assert counts_by_is_missing[False] > counts_by_is_missing[True] > 0


REPORT = """<?xml version="1.0" encoding="utf-8"?>
<testsuites><testsuite name="all" tests="3" time="0.1"><testcase name="test_a[1]" time="1"/>
<testsuite><testcase name="test_b"><failure message="no">Text</failure></testcase></testsuite>
<testcase name="test_c"><skipped/><system-out>&lt;</system-out></testcase></testsuite></testsuites>"""


def test_junit_report_gives_cases_or_is_unreadable():
    case_counts = set()
    encodings = [REPORT.replace("utf-8", name) for name in ("unknown", "shift_jis", "utf-16", "hex")]
    for text in [*encodings, *mutate_text(REPORT)]:
        cases = parse_junit_report(text.encode())
        case_counts.add(len(cases))
        assert junit.get_test_outcome("tests.py::test_b", cases) in ("failed", "not run", "passed", None), text
        if "</testsuite" not in text:
            assert cases[0].outcome == "failed", text
    assert case_counts >= {1, 3}


WATCH_OUTPUT = {
    "cursor": {"after": 1.5},
    "events": [{"id": 7, "title": "One"}, {"id": "7"}, {"id": "x", "tags": ["a"]}],
}


def test_watch_output_is_rejected_or_storable():
    accepted_count = 0
    for text in [*mutate_json(WATCH_OUTPUT, ROUNDS // 2), *mutate_text(json.dumps(WATCH_OUTPUT), ROUNDS // 2)]:
        try:
            _, stored = parse_watch_output(text)
        except ToolError:
            continue
        accepted_count += 1
        assert is_valid_jsonb(stored), text
    assert 0 < accepted_count < ROUNDS
