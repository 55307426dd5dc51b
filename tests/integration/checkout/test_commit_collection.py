"""Collection and validation of commits from a real sandbox."""

import pytest

from kit_worker.checkout import CommitsRejectedError
from tests.support.checkout import OPERATOR_SECRET, run_checkout_command

COMMIT = "git add -A; git commit -qm 'Do the work'"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\\noid sha256:{'a' * 64}\\nsize 1\\n"


@pytest.fixture
def harness(checkout_harness):
    return checkout_harness


async def assert_commits_rejected(harness, checkout, command, message_pattern):
    """Assert that the commits of `command` are rejected with `message_pattern`, reset them, and return the message."""
    await run_checkout_command(checkout, command)
    with pytest.raises(CommitsRejectedError, match=message_pattern) as error_info:
        await checkout.collect_commits()
    await checkout.reset_to_commit(harness.start_sha)
    return str(error_info.value)


async def test_new_checkout_is_on_the_branch_and_has_nothing_to_collect(harness):
    async with harness.open_checkout() as checkout:
        collected = await checkout.collect_commits()
        assert await run_checkout_command(checkout, "git branch --show-current") == "kit/été#1"
        assert await run_checkout_command(checkout, "git rev-parse origin/main") == harness.target_sha
    assert collected.head == harness.start_sha
    assert collected.dirty_paths == []
    assert collected.bundle == b""


async def test_commits_are_collected_and_dirty_paths_are_listed(harness):
    async with harness.open_checkout() as checkout:
        await run_checkout_command(checkout, f"echo two > app.txt; ln -s app.txt link; {COMMIT}")
        await run_checkout_command(checkout, "echo x > 'é b'; echo 3 > app.txt")
        collected = await checkout.collect_commits()
    assert collected.dirty_paths == ["app.txt", "é b"]
    [commit] = await harness.repo.list_commits(harness.start_sha, collected.head)
    assert commit.author == "Kit Agency"
    assert commit.subject == "Do the work"
    await harness.repo.push_commit(collected.head, "work", expected=harness.start_sha)
    assert harness.origin.run_git("show", "work:app.txt") == "two"


async def test_direct_and_indirect_changes_to_protected_paths_are_rejected(harness):
    harness.origin.run_git("checkout", "-q", "main")
    (harness.origin.path / ".slopkit/agents").mkdir(parents=True)
    (harness.origin.path / ".slopkit/agents/tester.md").symlink_to("../../prompts/tester.md")
    files = {".slopkit/config.ts": "export default {}", "ci/main.yml": "include: [{local: /ci/more.yml}]"}
    harness.push_files("main", files | {"prompts/tester.md": "x", "ci/more.yml": "include: 'jobs/*.yml'"})
    harness.origin.run_git("branch", "-f", "work", "main")
    async with harness.open_checkout(config={"protectedPaths": ["*.pem"]}, ci_path="ci/main.yml") as checkout:
        for command, path_pattern in [
            ("echo x >> .slopkit/config.ts", "config.ts"),
            ("git mv .slopkit/config.ts elsewhere.ts", "config.ts"),
            ("echo x > .GitLab-CI.yml", "GitLab-CI"),
            ("ln -s prompts .gitlab", r"`\.gitlab`"),
            ("echo x >> prompts/tester.md", "prompts/tester.md"),
            ("mkdir jobs; echo x > jobs/new.yml", "jobs/new.yml"),
            ("echo x > Key.PEM", "Key.PEM"),
        ]:
            await assert_commits_rejected(harness, checkout, f"{command}; {COMMIT}", f"may not change.*{path_pattern}")

        # A change that a later commit reverts is accepted.
        await run_checkout_command(checkout, f"echo x > .gitlab-ci.yml; {COMMIT}")
        await run_checkout_command(checkout, f"git restore --source={harness.start_sha} -SW -- .gitlab-ci.yml")
        await run_checkout_command(checkout, f"echo x > .slopkit/a.md; {COMMIT}")
        assert (await checkout.collect_commits()).head != harness.start_sha


async def test_merge_may_include_protected_changes_but_not_add_or_revert_one(harness):
    harness.push_files("work", {"feature": "x"})
    harness.push_files("main", {".gitlab-ci.yml": "new: {}\n"})
    async with harness.open_checkout() as checkout:
        merge_with_edit = f"git merge --no-commit origin/main; echo x >> .gitlab-ci.yml; {COMMIT}"
        await assert_commits_rejected(harness, checkout, merge_with_edit, "gitlab-ci")
        await assert_commits_rejected(harness, checkout, "git merge -s ours --no-edit origin/main", "gitlab-ci")
        assert await checkout.merge_target_branch() == []
        collected = await checkout.collect_commits()
    assert await harness.repo.is_ancestor(harness.target_sha, collected.head)


async def test_conflicts_are_left_for_the_agent_and_committed_markers_are_rejected(harness):
    harness.push_files("work", {"app.txt": "ours\n", ".gitlab-ci.yml": "a: 1\n"})
    harness.push_files("main", {"app.txt": "theirs\n", ".gitlab-ci.yml": "a: 2\n"})
    async with harness.open_checkout() as checkout:
        for _ in range(2):  # the second call finds the merge in progress
            assert await checkout.merge_target_branch() == [".gitlab-ci.yml", "app.txt"]
        await run_checkout_command(checkout, f"git checkout --theirs .gitlab-ci.yml; {COMMIT}")
        with pytest.raises(CommitsRejectedError, match=r"^Conflict markers are left in `app\.txt`"):
            await checkout.collect_commits()
        await run_checkout_command(checkout, f"echo both > app.txt; {COMMIT}")
        collected = await checkout.collect_commits()
    assert await harness.repo.read_file(collected.head, "app.txt") == b"both\n"


async def test_rewritten_commits_are_squashed_onto_the_pushed_head(harness):
    harness.push_files("work", {"feature": "1\n"}, "Add the feature")
    harness.push_files("main", {".gitlab-ci.yml": "new: {}\n"})
    async with harness.open_checkout() as checkout:
        await run_checkout_command(checkout, "echo 2 >> feature; git commit -qa --amend --no-edit; echo x > unsaved")
        amended_head = (await checkout.collect_commits()).head
        [commit] = await harness.repo.list_commits(harness.start_sha, amended_head)
        assert commit.parents == (harness.start_sha,)
        assert await harness.repo.read_file(commit.sha, "feature") == b"1\n2\n"
        assert await run_checkout_command(checkout, "git rev-parse HEAD") == amended_head
        assert await run_checkout_command(checkout, "git status -s") == "?? unsaved"

        await run_checkout_command(checkout, "git rebase -q origin/main")
        rebased_head = (await checkout.collect_commits()).head
        commits = await harness.repo.list_commits([harness.start_sha, harness.target_sha], rebased_head)
        assert commits[-1].parents == (harness.start_sha, harness.target_sha)

        await assert_commits_rejected(harness, checkout, f"git reset -q --hard {harness.start_sha}~", "already pushed")


async def test_forbidden_content_in_any_commit_is_rejected(harness):
    checkouts = harness.create_checkout_manager(commit_limit_mb=1, commit_limit_count=3)
    async with harness.open_checkout(checkouts=checkouts) as checkout:
        for command, message_pattern in [
            (f"echo {OPERATOR_SECRET} > key; {COMMIT}; rm key; {COMMIT}", "secrets is in `key`"),
            (f"touch {OPERATOR_SECRET}; {COMMIT}", "a file's name"),
            (f"git commit -q --allow-empty -m 'Use {OPERATOR_SECRET}'", "message"),
            ("git commit -q --allow-empty -m Fix -m '[Skip CI]'", "pipeline"),
            ("git commit -q --allow-empty --fixup HEAD", "draft"),
            (f"head -c 3000000 /dev/zero > big; {COMMIT}; rm big; {COMMIT}", "3 MB.*`big`"),
            (f"head -c 2000000 /dev/urandom > big; {COMMIT}", "limit of 1 MB"),
            ("for n in 1 2 3 4; do git commit -q --allow-empty -m $n; done", "more than 3"),
            (f"printf '{LFS_POINTER}' > a.psd; {COMMIT}", "LFS"),
            (f"git clone -q . nested; {COMMIT}", "nested git repository"),
            ("rm -rf .git", "Git failed"),
        ]:
            message = await assert_commits_rejected(harness, checkout, command, message_pattern)
            assert OPERATOR_SECRET not in message


async def test_secret_that_the_default_branch_already_contains_is_accepted(harness):
    harness.push_files("main", {"README": f"We use {OPERATOR_SECRET}.\n"})
    async with harness.open_checkout() as checkout:
        await run_checkout_command(checkout, f"echo {OPERATOR_SECRET} > more; {COMMIT}")
        assert (await checkout.collect_commits()).head != harness.start_sha
