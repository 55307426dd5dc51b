"""Parsing and validation of `config.ts`."""

import pytest

from kit_core.domain.config import Config, FlueTarget
from kit_core.formats import typescript
from kit_core.formats.loader import load_definitions
from tests.support.project_files import (
    TEXT_FILE_VARIANTS,
    assert_file_rejected,
    build_project_files,
    collect_diagnostics,
)
from tests.support.sample_files import FULL_CONFIG_SOURCE


def parse_config(text):
    return load_definitions(build_project_files({"config.ts": text})).config


def test_full_config_is_evaluated_as_in_typescript():
    assert parse_config(FULL_CONFIG_SOURCE).model_dump(mode="json", by_alias=True, exclude_defaults=True) == {
        "model": "anthropic/claude-opus-4-6",
        "agents": {
            "reviewer": {"model": "anthropic/claude-opus-4-6", "effort": "low"},
            "developer": {"target": "mine"},
        },
        "targets": {"mine": {"flue": "agents/dev.ts"}},
        "test": "make\ntest",
        "env": {"GREETING": "héllo"},
        "train": ["task", "docs"],
        "budget": {"job": {"tokens": 2_000_000, "usd": 1.5}},
        "hours": {"start": "22:00", "end": "06:00", "timezone": "Europe/Berlin"},
    }


def test_config_round_trips_through_json():
    stored = Config.model_validate(parse_config(FULL_CONFIG_SOURCE).model_dump(mode="json", by_alias=True))
    assert stored == parse_config(FULL_CONFIG_SOURCE)
    assert isinstance(stored.targets["mine"], FlueTarget)


@pytest.mark.parametrize("transform", TEXT_FILE_VARIANTS.values(), ids=TEXT_FILE_VARIANTS)
def test_encoding_and_line_endings_do_not_affect_the_config(transform):
    text = FULL_CONFIG_SOURCE.partition("\n")[2]
    assert parse_config(transform(text)) == parse_config(text)


@pytest.mark.parametrize("contents", [{}, {"config.ts": ""}, {"config.ts": "// later\n"}])
def test_missing_or_empty_config_gives_the_defaults(contents):
    assert load_definitions(build_project_files(contents)).config == Config()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r'"a\n\t\"\\\/\q"', 'a\n\t"\\/q'),
        (r"'\x41\u00e9\u{1F600}\ud83d\ude00'", "Aé😀😀"),
        ("'one \\\ntwo'", "one two"),
        (r"`echo \${HOME} $PATH \``", "echo ${HOME} $PATH `"),
        ("'// not a comment'", "// not a comment"),
        ("[1_000, 0x1F, 0b11, 0o17, 1e3, .5, -2, +3, 2.0]", [1000, 31, 3, 15, 1000, 0.5, -2, 3, 2]),
        ("(<const>[/* a */ (1)! /* b */, null])", [1, None]),
        ("{ a: 1, ...{ a: 2, b: 3 }, b: undefined, 4: true }", {"a": 2, "4": True}),
    ],
)
def test_literals_are_evaluated(source, expected):
    assert typescript.parse_default_export(f"export default {source};").to_python() == expected


@pytest.mark.parametrize(
    ("property_source", "expected_message"),
    [
        ("modle: 'a/b'", 'unknown key "modle"; did you mean "model"?'),
        ("cycle_limit: 3", 'did you mean "cycleLimit"?'),
        ("budget: { job: { minute: 3 } }", 'did you mean "minutes"?'),
        ("docs: 'off'", "given twice"),
        ("model: process.env.MODEL", "cannot read the environment"),
        ("model: pick()", "write the result in place of the call"),
        ("model: 'a/' + 'b'", "calculation"),
        ("model: `a/${b}`", "write the text itself"),
        ("model: sonnet", "not a const declared above"),
        ("model() { return 1 }", "never run"),
        ("['model']: 'a/b'", "write the key itself"),
        ("...['a']", "only an object"),
        ("train: ['task',, 'docs']", "no value before this comma"),
        (r"test: 'C:\users'", "for a backslash"),
        (r"test: '\ud83d'", "invalid escape"),
        (r"test: 'a\0'", "invalid escape"),
        ("cycleLimit: 1e999", "not a usable number"),
        ("cycleLimit: 010", "not a usable number"),
        ("cycleLimit: '5'", "valid integer"),
        ("cycleLimit: true", "valid integer"),
        ("cycleLimit: 0", "greater than 0"),
        ("model: 'sonnet'", "provider/model"),
        ("test: ' '", "should not be empty"),
        ("test: ['pytest']", "a shell command"),
        ("test: { '../other': 'make' }", "inside the repository"),
        ("test: { app: 'make' }, testDependencies: { apq: [] }", 'unknown `test` directory "apq"'),
        ("test: { app: 'make' }, testDependencies: { app: ['../lib'] }", "inside the repository"),
        ("test: 'make', testDependencies: { app: [] }", "needs `test` in the form"),
        ("setup: { '/etc': 'make' }", "inside the repository"),
        ("junit: 'a/../../*.xml'", "inside the repository"),
        ("env: { 'A=B': 'c' }", "variable's name"),
        ("branchPrefix: ''", "cannot start a branch"),
        ("branchPrefix: 'my bot/'", "cannot start a branch"),
        ("branchPrefix: '-f'", "cannot start a branch"),
        ("branchPrefix: 'a//'", "cannot start a branch"),
        ("protectedPaths: ['!']", "gitignore"),
        ("agents: { reveiwer: {} }", 'did you mean "reviewer"?'),
        ("agents: { tester: { target: 'claude' } }", 'did you mean "claude-code"?'),
        ("targets: { codex: { command: ['x'] } }", "built-in target"),
        ("targets: { mine: { cmd: ['x'] } }", "{ command:"),
        ("hours: { start: '25:00', end: '06:00' }", "time of day"),
        ("hours: { start: '24:00', end: '06:00' }", '"00:00"'),
        ("hours: { start: '01:00', end: '06:00', days: [] }", "at least 1"),
        ("hours: { start: '01:00', end: '06:00', timezone: 'berlin' }", 'did you mean "Europe/Berlin"?'),
        ("hours: { start: '01:00', end: '06:00', timezone: '../x' }", "IANA"),
        ("hours: { start: '01:00' }", '"end" is missing'),
        ("schedules: [{ id: 'a', title: 't', prompt: 'p', cron: '0 0 6 * * *' }]", "five fields"),
        ("schedules: [{ id: 'a', title: 't', prompt: 'p', cron: '61 * * * *' }]", "bad minute"),
        ("schedules: [{ id: 'a', title: 't', prompt: 'p', cron: '0 0 31 2 *' }]", "bad day-of-month"),
        ("watches: [{ id: 'a', command: ['x'], flow: 'nope' }]", 'unknown flow "nope"'),
        ("watches: [{ id: 'a', command: ['x'], flow: 'check' }, { id: 'a', command: ['y'], flow: 'check' }]", "twice"),
        ("tools: { a: { description: 'd', command: ['x'], input: { type: 'text' } } }", "invalid JSON Schema"),
        ("tools: { a: { description: 'd', command: ['x'], output: { items: { $ref: 'b.json' } } } }", "$ref"),
        ("tools: { a: { description: 'd', command: ['x'], output: { $ref: '#/$defs/gone' } } }", "$ref"),
        ("tools: { shell: { description: 'd', command: ['x'] } }", "already have a tool"),
    ],
)
def test_invalid_property_is_reported_at_its_line(property_source, expected_message):
    assert_file_rejected(
        "config.ts", f"export default {{\n  docs: 'daily',\n  {property_source},\n}};\n", 3, expected_message
    )


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("export default {\n  test: 'a',\n  setup: 'b'\n  docs: 'off',\n};", 3, "syntax error"),
        ("const a = {};\na.test = 'x';\nexport default a;", 2, "never run"),
        ("\nimport './side-effect';\nexport default {};", 2, "remove this import"),
        ("import base from './base';\nexport default { ...base };", 2, "not a const declared above"),
        ("module.exports = {};", 1, "export default"),
        ("const config = {};", 1, "nothing is exported"),
        ("export default {};\nexport default {};", 2, "already a default export"),
        ("export default () => ({});", 1, "never run"),
        ("export default [];", 1, "should be"),
        ("const a = a;", 1, "not a const declared above"),
        ("// é\n// è\nexport default {}".encode("latin-1"), 1, "save it as UTF-8"),
        ("export default {}".encode("utf-16"), 1, "save it as UTF-8"),
    ],
)
def test_unsupported_file_is_rejected(text, line, expected_message):
    assert_file_rejected("config.ts", text, line, expected_message)


def test_every_invalid_key_is_reported():
    diagnostics = collect_diagnostics(
        {"config.ts": "export default {\n a: 1,\n cycleLimit: -1,\n sandbox: {\n  b: 2 } }"}
    )
    assert [diagnostic.line for diagnostic in diagnostics] == [2, 3, 5]


@pytest.mark.parametrize("path", ["config.js", "Config.ts", "config.json", "Flows/a.yaml"])
def test_misnamed_definition_file_is_rejected(path):
    assert_file_rejected(path, "export default {}", 1, "would be ignored")
