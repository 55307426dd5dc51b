"""Commit validation on real git history. A local clone replaces the sandbox."""

import subprocess

import pytest

from kit_core.domain.config import Config
from kit_core.git import Remote, Repository
from kit_worker.checkout import CheckoutSettings, CommitsRejectedError
from kit_worker.checkout.commit_validator import CommitValidator
from tests.support.git import GIT_ENVIRONMENT, OriginRepository

SCRIPT_PRELUDE = """set -e
export GIT_EDITOR=true GIT_{AUTHOR,COMMITTER}_NAME=agent GIT_{AUTHOR,COMMITTER}_EMAIL=agent@example.com
commit() { git add -A; git commit -qm "Change $RANDOM" "$@"; }
amend() { git add -A; git commit -q --amend --no-edit; }
"""
# `work` is two commits ahead of the merge base, and `main` is one commit ahead.
HISTORY_SCRIPT = r"""
seq 1 40 > code; seq 101 140 > other; echo old > obsolete; echo run > script; printf '\0a' > binary; commit
git checkout -qb work
echo keep > first; commit
sed -i -e 's/^5$/five/' -e '/^15$/d' code; printf 'a\nb' > added; rm obsolete; chmod +x script; printf '\0b' > binary
git mv other renamed; commit
git checkout -q main
sed -i 's/^25$/target/' code; sed -i 's/^120$/target/' other; echo new > upstream; commit
"""
CONFLICT_SCRIPT = "git checkout -q main; sed -i 's/^5$/FIVE/' code; commit"
RESOLVE_SCRIPT = "sed -i -e '/^[<=>]\\{7\\}/d' code"


def run_script(origin, script):
    process = subprocess.run(
        ["bash", "-c", SCRIPT_PRELUDE + script], cwd=origin.path, env=GIT_ENVIRONMENT, capture_output=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


async def create_script_validator(tmp_path, history, **config):
    """Run the script `history`. Returns a function that runs a script on top of `work`, and validates its HEAD."""
    origin = OriginRepository(tmp_path / "origin")
    run_script(origin, history)
    repo = await Repository.open_bare(tmp_path / "worker.git", Remote(str(origin.path)))
    heads = await repo.fetch_branches("main", "work")
    validator = CommitValidator(
        repo,
        start_sha=heads["work"],
        target_sha=heads["main"],
        default_sha=heads["main"],
        config=Config(**config),
        ci_path=None,
        secrets=(),
        settings=CheckoutSettings(),
    )

    async def validate_script(script):
        run_script(origin, f"git checkout -qf -B agent work; {script}")
        head = (await repo.fetch_branches("agent"))["agent"]
        accepted_head = await validator.validate_commits(head)
        assert await repo.is_ancestor(heads["work"], accepted_head)
        assert await repo.list_changes(head, accepted_head) == []

    return validate_script


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("git reset -q --hard HEAD~; echo x > new; commit", "added"),
        ("git rebase -q --onto HEAD~2 HEAD~", "first"),
        ("git rebase -q --onto main HEAD~", "first"),
        ("echo other > added; amend", "added"),
        ("sed -i 's/five/5/' code; amend", "code"),
        ("sed -i 's/five/edited/' code; amend", "code"),
        ("sed -i 's/^14$/14\\n15/' code; amend", "code"),
        ("echo old > obsolete; amend", "obsolete"),
        ("chmod -x script; amend", "script"),
        ("printf '\\0a' > binary; amend", "binary"),
        ("git mv renamed other; amend", "other"),
        ("git merge -q -s ours main", "upstream"),
        ("git merge -q -s ours main; echo x > new; commit", "upstream"),
        ("git merge -q main; sed -i 's/target/25/' code; amend", "code"),
        ("git merge -q main; sed -i 's/target/120/' renamed; amend", "renamed"),
        ("git reset -q --hard HEAD~; echo x > new; commit; git merge -q -s ours work", "added"),
        ("git reset -q --hard main; git merge -q -s ours work", "first"),
        ("git reset -q --soft main; commit", "upstream"),
    ],
)
async def test_discarding_pushed_changes_is_rejected(tmp_path, script, path):
    validate_script = await create_script_validator(tmp_path, HISTORY_SCRIPT)
    with pytest.raises(CommitsRejectedError, match=f"`{path}`.*git reset --hard"):
        await validate_script(script)


@pytest.mark.parametrize(
    "script",
    [
        "echo x > new; sed -i 's/^6$/six/' code; printf '\\nc\\n' >> added; amend",
        "git mv first moved; amend",
        "git reset -q --soft HEAD~2; echo x > new; commit",
        "git rebase -q main; echo x > new; commit",
        "git merge -q main",
        "git merge -q main; sed -i 's/target/adapted/' code; amend",
        "git merge -q main; rm upstream; commit",
        "git revert --no-edit HEAD; git merge -q main",
        "git merge -q -s ours main; git diff main~ main -- code upstream | git apply;"
        " sed -i 's/^120$/target/' renamed; commit",
    ],
)
async def test_preserving_or_explicitly_reverting_pushed_changes_is_accepted(tmp_path, script):
    validate_script = await create_script_validator(tmp_path, HISTORY_SCRIPT)
    await validate_script(script)


async def test_conflict_resolution_may_discard_only_conflicting_lines(tmp_path):
    validate_script = await create_script_validator(tmp_path, HISTORY_SCRIPT + CONFLICT_SCRIPT)
    await validate_script(f"git merge main || {RESOLVE_SCRIPT}; commit")
    await validate_script("git merge -X ours main")
    await validate_script("git merge -X theirs main")
    await validate_script(f"git rebase main || {RESOLVE_SCRIPT}; git add -A; git rebase --continue")
    for script in (
        "git merge main || git checkout --ours code; commit",
        "git merge main || git checkout --theirs code; commit",
        "git rebase main || git rebase --skip",
    ):
        with pytest.raises(CommitsRejectedError, match="`code`"):
            await validate_script(script)


async def test_soft_reset_onto_a_fast_forwarded_target_is_rejected(tmp_path):
    validate_script = await create_script_validator(
        tmp_path, "echo a > a; commit; git branch work; echo b > upstream; commit"
    )
    with pytest.raises(CommitsRejectedError, match="`upstream`"):
        await validate_script("git reset -q --soft main; echo x > new; commit")
    await validate_script("git merge -q main; echo x > new; commit")


INSTRUCTIONS_SCRIPT = r"""
mkdir -p guides rules site/real pkg .claude
echo 'See @guides/style.md, @missing.md and @pkg. Not `@pkg/code.py`.' > guides/root.md
echo '- @../linked/deep.txt' > guides/style.md; echo @/workspace/repo/absolute.md > site/real/deep.txt
echo @../by-rule.md > rules/a.md
ln -s guides/root.md hop; ln -s hop CLAUDE.md; ln -s site/real linked; ln -s site docs; ln -s ../rules .claude/rules
ln -s loop .claude/loop; commit
git checkout -qb work; echo @branch.md > pkg/AGENTS.md; commit
"""


async def test_instruction_files_are_protected_through_symlinks_and_imports(tmp_path):
    validate_script = await create_script_validator(tmp_path, INSTRUCTIONS_SCRIPT)
    paths = ["guides/root.md", "guides/style.md", "missing.md", "site/real/deep.txt", "absolute.md", "by-rule.md"]
    paths += ["rules/new.md", "site/CODEOWNERS", "pkg/branch.md", "pkg/AGENTS.md"]
    with pytest.raises(CommitsRejectedError, match="may not change") as error_info:
        await validate_script(f"echo x | tee -a {' '.join(paths)}; ln -sfn pkg hop; ln -sfn pkg linked; commit")
    assert [path for path in (*paths, "hop", "linked") if f"`{path}`" not in str(error_info.value)] == []
    await validate_script("echo x | tee pkg/code.py site/index.md guides/other.md; commit")


@pytest.mark.parametrize("group", ["instructions", "config"])
async def test_allow_changes_unprotects_instruction_files(tmp_path, group):
    validate_script = await create_script_validator(tmp_path, INSTRUCTIONS_SCRIPT, allow_changes=[group])
    await validate_script("echo x | tee AGENTS.md CODEOWNERS guides/root.md guides/style.md; commit")
