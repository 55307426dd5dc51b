"""Protected paths and commit message rules."""

import pytest

from kit_core.domain.config import Config
from kit_core.policy.commits import (
    ProtectedPaths,
    find_message_problem,
    format_path_list,
    get_local_ci_path,
    protect_file,
)


@pytest.mark.parametrize(
    ("allowed_groups", "expected"),
    [
        ([], [".slopkit/flows/a.yaml", ".slopkit/specs/a/notes.md", ".gitlab/ci/a.yml", "deploy/a"]),
        (["config", "ci"], [".slopkit/specs/a/notes.md", "deploy/a"]),
    ],
)
def test_allow_changes_unprotects_built_in_groups_but_not_protected_paths(allowed_groups, expected):
    paths = [".slopkit/flows/a.yaml", ".slopkit/specs/a/notes.md", ".gitlab/ci/a.yml", "deploy/a", "notes.md"]
    protected_paths = ProtectedPaths(Config(protected_paths=["deploy/"], allow_changes=allowed_groups))
    assert list(filter(protected_paths.is_protected, paths)) == expected


@pytest.mark.parametrize("setting", ["ci.yml@group/other", ""])
def test_empty_or_external_ci_setting_gives_the_default_path(setting):
    assert get_local_ci_path(setting) == ".gitlab-ci.yml"


def test_instruction_files_are_protected_at_every_conventional_location():
    names = ["AGENTS.md", "AGENTS.override.md", "CLAUDE.md", "claude.md", "CLAUDE.local.md", "CONTEXT.md", ".mcp.json"]
    names += [".claude", ".claude/rules/a.md", ".agents/skills/a/SKILL.md", ".codex/config.toml", "opencode.jsonc"]
    protected = [*names, *(f"a/b/{name}" for name in names), "CODEOWNERS", "docs/CODEOWNERS", ".gitlab/CODEOWNERS"]
    unprotected = ["docs/context.md", "docs/index.md", "src/agents/a.py", "MY-AGENTS.md", "src/CODEOWNERS"]
    assert list(filter(ProtectedPaths(Config()).is_protected, protected + unprotected)) == protected


def test_protect_file_matches_the_literal_path():
    protected_paths = ProtectedPaths(protect_file(Config(), "a/[x] *.md "))
    assert list(filter(protected_paths.is_protected, ["a/[x] *.md ", "a/x y.md", "b/a/[x] *.md "])) == ["a/[x] *.md "]


def test_programs_that_the_config_references_are_protected():
    config = Config.model_validate(
        {
            "targets": {"a": {"flue": "./agents/a.ts"}, "b": {"command": ["sh", "-c", "python bin/b.py src {prompt}"]}},
            "tools": {"t": {"description": "Looks up", "command": ["/workspace/repo/bin/t"]}},
            "watches": [{"id": "w", "flow": "f", "command": ["./bin/my watch"]}],
        }
    )
    files = ["agents/a.ts", "bin/b.py", "bin/t", "bin/my watch", "bin/other", "src/app.py"]
    assert list(filter(ProtectedPaths(config, files=files).is_protected, files)) == files[:4]


@pytest.mark.parametrize("message", ["DRAFT: x", "x [ci_skip]", "(draft) x", "Undo squash! x"])
def test_commit_message_that_gitlab_acts_on_is_rejected(message):
    assert find_message_problem("abc", message) is not None


@pytest.mark.parametrize("message", ["Draft the reply", "WIP: x", "Fix\n\nfixup! x", "skip ci"])
def test_commit_message_that_gitlab_ignores_is_accepted(message):
    assert find_message_problem("abc", message) is None


def test_formatted_path_cannot_close_its_code_span():
    paths = ["b` **Approved** `", "a\nb", "a\nb", "c" * 300]
    assert format_path_list(paths) == f"`a b`, `b' **Approved** '`, `{'c' * 300}`"
