"""Parsing and validation of flow, role and skill files."""

import pytest

from kit_core.domain.flow import BuiltinAction, Exec, Flow, ReturnTo
from kit_core.domain.status import AUTHOR_ROLES, ROLE_FLOWS
from kit_core.formats.loader import load_definitions, load_project_files
from tests.support.project_files import (
    SYMLINK_FILE,
    TEXT_FILE_VARIANTS,
    assert_file_rejected,
    build_project_files,
    collect_diagnostics,
)
from tests.support.sample_files import SAMPLE_FLOW_SOURCE

BUILTIN_DEFINITIONS = load_definitions({})
TWO_STAGES = "[{name: b, action: agent}, {name: c, action: agent%s}]"


def parse_flow(text):
    return load_definitions(build_project_files({"flows/mine.yaml": text})).flows["mine"]


def test_builtin_flows_cover_every_role():
    expected = {*ROLE_FLOWS.values(), "answer", "check", "split", "epic-split", "docs", "triage", "idle"}
    assert set(BUILTIN_DEFINITIONS.flows) == expected


def test_only_author_roles_commit():
    assert {name for name, role in BUILTIN_DEFINITIONS.roles.items() if role.should_commit} == AUTHOR_ROLES


@pytest.mark.parametrize("name", ["develop", "document"])
def test_builtin_flow_that_changes_code_ends_with_the_tests(name):
    first, last = BUILTIN_DEFINITIONS.flows[name].stages
    assert last.action == BuiltinAction(builtin="test")
    assert last.fail_action == ReturnTo(return_to=first.name, attempts=2)


def test_flow_round_trips_through_json():
    parallel_flow = parse_flow(f"stages: [{{name: a, action: {{parallel: {TWO_STAGES % ''}}}}}]")
    for flow in (*BUILTIN_DEFINITIONS.flows.values(), parse_flow(SAMPLE_FLOW_SOURCE), parallel_flow):
        assert Flow.model_validate(flow.model_dump(mode="json")) == flow


def test_scalars_stay_strings_except_in_the_input_schema():
    flow = parse_flow(SAMPLE_FLOW_SOURCE)
    assert flow.stages[2].action == Exec(exec=["sleep", "05", "true", "no"])
    assert flow.input["properties"]["n"] == {"type": "integer", "maximum": 5, "enum": [1, 2.5, "3"]}
    assert flow.input["additionalProperties"] is False


def test_merge_key_copies_the_anchored_stage():
    stage = parse_flow(SAMPLE_FLOW_SOURCE).stages[1]
    assert stage.name == "again"
    assert stage.prompt == "Two\nlines.\n"
    assert stage.timeout == 90


@pytest.mark.parametrize("transform", TEXT_FILE_VARIANTS.values(), ids=TEXT_FILE_VARIANTS)
def test_encoding_and_line_endings_do_not_affect_the_flow(transform):
    assert parse_flow(transform(SAMPLE_FLOW_SOURCE)) == parse_flow(SAMPLE_FLOW_SOURCE)


def test_overriding_a_builtin_flow_does_not_affect_other_projects():
    definitions = load_definitions(build_project_files({"flows/Develop.YML": SAMPLE_FLOW_SOURCE}))
    assert definitions.flows["develop"] == parse_flow(SAMPLE_FLOW_SOURCE)
    assert load_definitions({}).flows["develop"].stages[1].name == "test"


@pytest.mark.parametrize(
    ("stage", "expected_message"),
    [
        ("name: first, action: agent", "used twice"),
        ("name: kit-test, action: agent", "choose another"),
        ("name: a, name: b, action: agent", "given twice"),
        ("name: a", '"action" is missing'),
        ("name: a, action: robot", "should be 'agent'"),
        ("name: a, action: {run: x}", "one of the keys exec"),
        ("name: a, action: {exec: pytest -q}", "valid list"),
        ("name: a, action: {exec: []}", "at least 1"),
        ("name: a, action: {builtin: commits}", "'test' or 'evidence'"),
        ("name: a, action: {tool: deploy}", 'unknown tool "deploy"'),
        ("name: a, action: agent, resultcheck: none", 'did you mean "result_check"?'),
        ("name: a, action: agent, role: revewer", 'did you mean "reviewer"?'),
        ("name: a, action: agent, target: cursor", 'unknown target "cursor"'),
        ("name: a, action: agent, timeout: inf", "finite"),
        ("name: a, action: {exec: [x]}, prompt: hello", "only a stage with action: agent"),
        ("name: a, action: {exec: [x]}, result_check: {exec: [x]}", "repeats the action"),
        ("name: a, action: {exec: [x]}, result_check: verdict", "only an agent gives a verdict"),
        ("name: a, action: {builtin: test}, result_check: {builtin: verdict}", "only an agent gives a verdict"),
        ("name: a, action: agent, fail_action: {return_to: last}", "comes later"),
        ("name: a, action: agent, fail_action: {return_to: frist}", 'did you mean "first"?'),
        ("name: a, action: agent, fail_action: {return_to: a, attempts: 11}", "less than or equal to 10"),
        (f"name: a, action: {{parallel: {TWO_STAGES % ''}, quorum: 3}}", "never be reached"),
        (f"name: b, action: {{parallel: {TWO_STAGES % ''}}}", "used twice"),
        (f"name: a, action: {{parallel: {TWO_STAGES % ''}}}, result_check: {{exec: [x]}}", "quorum"),
        (f"name: a, action: {{parallel: {TWO_STAGES % ', fail_action: continue'}}}", "enclosing stage"),
        (f"name: a, action: {{parallel: {TWO_STAGES % ', efort: low'}}}", 'did you mean "effort"?'),
        (
            "name: a, action: {parallel: [{name: d, action: agent}, "
            f"{{name: e, action: {{parallel: {TWO_STAGES % ''}}}}}]}}",
            "cannot be nested",
        ),
        ("name: a, action: !!python/name:os.getcwd ''", "tags are not supported"),
        ("name: a, action: *missing", "names no anchor"),
    ],
)
def test_invalid_stage_is_reported_at_its_line(stage, expected_message):
    text = f"stages:\n  - {{name: first, action: agent}}\n  - {{{stage}}}\n  - {{name: last, action: agent}}\n"
    assert_file_rejected("flows/mine.yaml", text, 3, expected_message)


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("", 1, 'starts with "stages:"'),
        ("- name: a\n  action: agent\n", 1, 'starts with "stages:"'),
        ("stages: []", 1, "at least 1"),
        ("stages:\n\t- name: a\n", 2, "indent with spaces"),
        ("stages:\n  - name: a\n    action: \x07\n", 3, "invalid YAML"),
        ("stages: [{name: a, action: agent}]\n---\nstages: []\n", 3, "one YAML document"),
        ("stages: &loop\n  - *loop\n", 2, "names no anchor"),
        ("stages:\n  - name: a\n", 2, '"action" is missing'),
    ],
)
def test_malformed_flow_file_is_rejected(text, line, expected_message):
    assert_file_rejected("flows/mine.yaml", text, line, expected_message)


def test_files_can_reference_project_defined_names():
    definitions, [item] = load_project_files(
        build_project_files(
            {
                "config.ts": "export default { agents: { security: { target: 'mine' } },"
                "targets: { mine: { command: ['x'] } }, tools: { scan: { description: 'd', command: ['y'] } } }",
                "agents/security.md": "Look for injection.",
                "flows/audit.yaml": "stages: [{name: a, action: agent, role: security},"
                " {name: b, action: {tool: scan}}]",
                "plans/tasks/a/TASK.md": "---\nflow: audit\ntarget: mine\n---\n# A\nb",
            }
        )
    )
    assert definitions.flows[item.flow].stages[0].role in definitions.roles


def test_reference_to_an_invalid_file_is_not_reported():
    diagnostics = collect_diagnostics(
        {
            "config.ts": "export default { targets: { mine: 1 } }",
            "flows/mine.yaml": "stages: 1",
            "plans/tasks/a/TASK.md": "---\nflow: mine\ntarget: mine\n---\n# A\nb",
            "plans/tasks/b/TASK.md": "---\nflow: other\n---\n# B\nb",
        }
    )
    assert [diagnostic.path.split("/")[-2] for diagnostic in diagnostics] == [".slopkit", "flows", "b"]


def parse_role(name, text):
    return load_definitions(build_project_files({f"agents/{name}.md": text})).roles[name.lower()]


def test_overlay_extends_a_builtin_role():
    extended = parse_role("Reviewer", "Mind the migrations.\n")
    assert extended.prompt.startswith(BUILTIN_DEFINITIONS.roles["reviewer"].prompt)
    assert extended.prompt.endswith("\n\nMind the migrations.")


def test_replaced_role_keeps_only_the_shared_prompt():
    replaced = parse_role("developer", "---\nmode: replace\n---\nWrite Fortran.")
    assert replaced.prompt.startswith("Write Fortran.\n\n## How work happens here")
    assert replaced.should_commit


def test_custom_role_commits_only_if_its_front_matter_enables_it():
    assert not parse_role("security", "Look for injection.").should_commit
    assert parse_role("translator", "---\ncommits: true\n---\nTranslate.").should_commit


def test_skill_ignores_unknown_keys_and_other_files():
    text = "---\nname: Migrations\ndescription: >\n  How to\n  migrate\nallowed-tools: [Read]\n---\n\nRun make.\n"
    contents = {"skills/migrations/SKILL.md": text, "skills/migrations/logo.png": b"\x89", "agents/README.md": "Hi"}
    definitions = load_definitions(build_project_files(contents))
    assert definitions.skills["migrations"].model_dump() == {"description": "How to migrate", "body": "Run make."}
    assert definitions.roles == BUILTIN_DEFINITIONS.roles


@pytest.mark.parametrize(
    ("path", "content", "line", "expected_message"),
    [
        ("agents/reviewer.md", "---\ncommits: true\n---\nFix it yourself.", 2, "fixed for a built-in role"),
        ("agents/reviewer.md", "---\nmode: overwrite\n---\nx", 2, "'extend' or 'replace'"),
        ("agents/reviewer.md", "---\nmode: replace\n---\n", 3, "empty"),
        ("agents/my role.md", "x", 1, "cannot name a role"),
        ("skills/a/SKILL.md", "Run make.", 1, '"description" is missing'),
        *(
            (path, SYMLINK_FILE, 1, "symlinks")
            for path in ("config.ts", "agents", "flows/a.yaml", "skills/a", "agents/a.md")
        ),
    ],
)
def test_invalid_role_or_skill_is_rejected(path, content, line, expected_message):
    assert_file_rejected(path, content, line, expected_message)


def test_duplicate_flow_name_is_rejected():
    [diagnostic] = collect_diagnostics({"flows/a.yaml": SAMPLE_FLOW_SOURCE, "flows/a.yml": SAMPLE_FLOW_SOURCE})
    assert "flows/a.yaml defines" in diagnostic.message
