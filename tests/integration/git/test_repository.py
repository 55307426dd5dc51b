"""The worker's bare repository, with a local repository as its remote."""

import asyncio
import shutil

import pytest

from kit_core.errors import KitError
from kit_core.git import (
    Change,
    GitError,
    GitFile,
    PushRejectedError,
    Remote,
    Repository,
    StaleRefError,
    process,
    repository,
)
from tests.support.git import OriginRepository

LINES = "".join(f"line {number}\n" for number in range(40))


@pytest.fixture
def origin(tmp_path):
    origin = OriginRepository(tmp_path / "origin")
    origin.first_sha = origin.commit_files({"a.txt": LINES, "docs/é b.md": "hello\n"}, "First")
    return origin


@pytest.fixture
async def repo(origin, tmp_path):
    repo = await Repository.open_bare(tmp_path / "worker.git", Remote(str(origin.path)))
    await repo.fetch_branches("main")
    return repo


async def test_fetch_returns_heads_and_none_for_a_missing_branch(origin, repo):
    origin.run_git("checkout", "-qb", "kit/été#1")
    head = origin.commit_files({"b": "b"})
    assert await repo.fetch_branches("main", "kit/été#1", "gone") == {
        "main": origin.first_sha,
        "kit/été#1": head,
        "gone": None,
    }
    assert await repo.has_commit(head)
    assert not await repo.has_commit("1" * 40)
    assert await repo.list_remote_branches("kit/") == {"kit/été#1": head}


async def test_branch_below_the_name_of_a_deleted_branch_is_fetched(origin, repo):
    origin.run_git("checkout", "-qb", "a")
    origin.commit_files({"b": "1"})
    await repo.fetch_branches("a")
    origin.run_git("branch", "-m", "a/b")
    head = origin.commit_files({"b": "2"})
    assert await repo.fetch_branches("a", "a/b") == {"a": None, "a/b": head}


@pytest.mark.parametrize("name", ["--upload-pack=true", "-x", "a:b", "a b", "*", "", "a..b", "a\n"])
async def test_name_that_git_would_parse_as_an_option_or_a_refspec_is_rejected(origin, repo, name):
    with pytest.raises(KitError, match="not a valid branch"):
        await repo.fetch_branches(name)
    with pytest.raises(KitError, match="not a valid branch"):
        await repo.push_commit(origin.first_sha, name, expected=None)
    with pytest.raises(KitError, match="does not name a commit"):
        await repo.get_diff("--output=x", origin.first_sha)


async def test_stale_lock_files_block_neither_fetch_nor_push(origin, repo):
    for path in [*repo.path.glob("refs/tips/*"), *(repo.path / name for name in ("packed-refs", "config", "HEAD"))]:
        path.with_name(path.name + ".lock").touch()
    head = origin.commit_files({"b": "b"})
    assert await repo.fetch_branches("main") == {"main": head}
    await repo.push_commit(await repo.commit_files(head, {"c": b"c"}, "Add c"), "other", expected=None)
    assert origin.run_git("show", "other:c") == "c"


async def test_concurrent_tasks_share_one_fetch(origin, tmp_path):
    async def open_and_fetch():
        repo = await Repository.open_bare(tmp_path / "shared.git", Remote(str(origin.path)))
        return await repo.fetch_branches("main")

    assert await asyncio.gather(*(open_and_fetch() for _ in range(6))) == [{"main": origin.first_sha}] * 6
    assert len(list(tmp_path.glob("shared.git/objects/pack/*.pack"))) == 1


async def test_repack_keeps_commits_that_have_no_ref(origin, repo, monkeypatch):
    monkeypatch.setattr("kit_core.git.repository._MAX_PACK_COUNT", 2)
    unpushed_sha = await repo.commit_files(origin.first_sha, {"mine": b"mine"}, "Mine")
    for number in range(6):
        origin.commit_files({"n": str(number)})
        await repo.fetch_branches("main")
    assert len(list(repo.path.glob("objects/pack/*.pack"))) <= 4
    assert await repo.read_file(unpushed_sha, "mine") == b"mine"


async def test_files_are_read_by_literal_path_or_prefix(origin, repo):
    (origin.path / "docs/link").symlink_to("../a.txt")
    head = origin.commit_files({"docs2/x": "x"})
    await repo.fetch_commit(head)
    expected = {"docs/é b.md": GitFile("100644", b"hello\n"), "docs/link": GitFile("120000", b"../a.txt")}
    assert await repo.read_files(head, "docs") == expected
    assert await repo.read_files(head, "docs/") == expected
    assert len(await repo.read_files(head, "")) == 4
    assert await repo.read_file(head, "docs/é b.md") == b"hello\n"
    assert await repo.read_file(head, "docs") is None
    assert await repo.read_file(head, "*.txt") is None
    assert await Repository.open_local(origin.path / "docs").read_files("HEAD", "docs") == expected
    with pytest.raises(GitError):
        await repo.read_file("1" * 40, "a.txt")


async def test_commit_metadata_and_changes_are_listed(origin, repo):
    files = {"a.txt": None, "b.txt": LINES.encode() + b"more\n", 'q"\n.bin': b"\0\1", "docs/é b.md": b"bye\n"}
    head = await repo.commit_files(origin.first_sha, files, "Move\n\nBecause.")
    [commit] = await repo.list_commits(origin.first_sha, head)
    assert commit.sha == head
    assert commit.author == "Kit Agency"
    assert commit.subject == "Move"
    assert commit.parents == (origin.first_sha,)
    assert await repo.list_changes(origin.first_sha, head) == [
        Change("b.txt", "a.txt", "renamed", 1, 0),
        Change("docs/é b.md", None, "modified", 1, 1),
        Change('q"\n.bin', None, "added", 0, 0, binary=True),
    ]


async def test_commit_files_rejects_a_path_inside_the_git_directory(origin, repo):
    with pytest.raises(KitError, match="not a path"):
        await repo.commit_files(origin.first_sha, {".GIT/config": b""}, "No")


async def test_diff_is_truncated_and_excludes_notes(origin, repo):
    files = {".slopkit/specs/a/notes.md": b"chat\n", "big": b"0123456789\n" * 200_000, "notes.md": b"ours\n"}
    head = await repo.commit_files(origin.first_sha, files, "Add")
    truncated_diff = await repo.get_diff(origin.first_sha, head, limit=1000)
    assert len(truncated_diff) < 1100
    assert truncated_diff.endswith("+0123456789\n[… the diff is cut at 1,000 bytes]\n")
    assert "chat" not in truncated_diff
    assert "+ours" in await repo.get_diff(origin.first_sha, head, paths=["notes.md"])


async def test_patch_digest_changes_only_with_the_patch(origin, repo):
    async def commit_patch(base, text, binary_content=b"\0a"):
        return await repo.commit_files(base, {"a.txt": text.encode(), "bin": binary_content}, "Patch")

    edited_text = LINES.replace("line 30", "  edited")
    head = await commit_patch(origin.first_sha, edited_text)
    target = await repo.commit_files(origin.first_sha, {"a.txt": b"top\n" + LINES.encode()}, "Target")
    digest = await repo.compute_patch_digest(target, head)

    rebased_head = await commit_patch(target, "top\n" + edited_text)
    assert await repo.compute_patch_digest(target, rebased_head) == digest
    merged_head = (await repo.merge_commits(head, target, "Merge")).sha
    assert await repo.compute_patch_digest(target, merged_head) == digest
    head_with_notes = await repo.commit_files(head, {".slopkit/a/notes.md": b"x"}, "Notes")
    assert await repo.compute_patch_digest(target, head_with_notes) == digest

    reindented_head = await commit_patch(origin.first_sha, edited_text.replace("  edited", "edited"))
    assert await repo.compute_patch_digest(target, reindented_head) != digest
    head_with_other_binary = await commit_patch(origin.first_sha, edited_text, b"\0b")
    assert await repo.compute_patch_digest(target, head_with_other_binary) != digest
    assert await repo.compute_patch_digest(target, origin.first_sha) == ""


async def test_merge_reports_conflicts(origin, repo):
    ours, theirs = [
        await repo.commit_files(origin.first_sha, {"docs/é b.md": text}, "Edit") for text in (b"1\n", b"2\n")
    ]
    result = await repo.merge_commits(ours, theirs, "Merge")
    assert result.sha is None
    assert result.conflicts == ["docs/é b.md"]
    assert (await repo.merge_commits(ours, origin.first_sha, "Merge")).sha == ours
    assert await repo.find_merge_base(ours, theirs) == origin.first_sha
    with pytest.raises(GitError):
        await repo.merge_commits(ours, "1" * 40, "Merge")


async def test_push_fails_unless_the_branch_is_at_the_expected_commit(origin, repo):
    first_sha, second_sha = [await repo.commit_files(origin.first_sha, {"n": text}, "Edit") for text in (b"1", b"2")]
    await repo.push_commit(first_sha, "kit/é#1", expected=None)
    await repo.push_commit(first_sha, "kit/é#1", expected=None)
    for expected in (None, origin.first_sha):
        with pytest.raises(StaleRefError, match="moved"):
            await repo.push_commit(second_sha, "kit/é#1", expected=expected)
    with pytest.raises(StaleRefError, match="deleted"):
        await repo.push_commit(second_sha, "gone", expected=first_sha)
    await repo.push_commit(second_sha, "kit/é#1", expected=first_sha)
    assert origin.run_git("rev-parse", "kit/é#1") == second_sha


async def test_push_rejection_includes_the_output_of_the_server_hook(origin, repo):
    hook = origin.path / ".git/hooks/pre-receive"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\necho 'Commits need a ticket' >&2\nexit 1\n")
    hook.chmod(0o755)
    with pytest.raises(PushRejectedError, match="Commits need a ticket"):
        await repo.push_commit(await repo.commit_files(origin.first_sha, {"n": b"1"}, "Edit"), "new", expected=None)


async def test_only_a_complete_and_well_formed_bundle_is_imported(origin, repo, tmp_path):
    def create_bundle(*revisions):
        origin.run_git("bundle", "create", "-q", str(tmp_path / "bundle"), *revisions)
        return (tmp_path / "bundle").read_bytes()

    origin.commit_files({"b": "b"})
    head = origin.commit_files({"c": "c"})
    for invalid_bundle in (create_bundle("HEAD", "^HEAD~"), create_bundle("HEAD")[:-30], b"hello"):
        with pytest.raises(GitError):
            await repo.import_bundle(invalid_bundle)
        assert not await repo.has_commit(head)
    assert await repo.import_bundle(create_bundle("HEAD", f"^{origin.first_sha}")) == head
    other_repo = await Repository.open_bare(tmp_path / "other.git", None)
    assert await other_repo.import_bundle(await repo.create_bundle(head, [])) == head


async def test_a_shallow_clone_can_be_the_remote(origin, tmp_path):
    head = origin.commit_files({"b": "b"})
    origin.run_git("clone", "-q", "--depth=1", f"file://{origin.path}", str(tmp_path / "shallow"))
    repo = await Repository.open_bare(tmp_path / "worker.git", Remote(str(tmp_path / "shallow")))
    await repo.fetch_branches("main")
    assert [commit.sha for commit in await repo.list_commits(None, head)] == [head]


async def test_a_repack_keeps_the_objects_of_a_pack_that_another_fetch_marks_as_kept(
    origin, repo, tmp_path, monkeypatch
):
    # `git repack` runs this wrapper after it has chosen the packs to delete, which is when the other fetch marks one.
    wrapper = tmp_path / "bin/git"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f"""#!/bin/sh
case "$*" in *--stdin-packs*)
  for pack in {repo.path}/objects/pack/pack-*.pack; do touch "${{pack%.pack}}.keep"; done
  {shutil.which("git")} "$@"; code=$?; rm {repo.path}/objects/pack/*.keep; exit $code;;
esac
exec {shutil.which("git")} "$@"
"""
    )
    wrapper.chmod(0o755)
    environment = {**process._BASE_ENVIRONMENT, "GIT_EXEC_PATH": str(wrapper.parent)}
    monkeypatch.setattr(process, "_BASE_ENVIRONMENT", environment)
    monkeypatch.setattr(repository, "_MAX_PACK_COUNT", 3)
    shas = set()
    for index in range(4):
        shas.add(origin.commit_files({f"file{index}": "x"}))
        await repo.fetch_branches("main")
    assert await repo.find_present_commits(shas) == shas
