"""The worker's client for `guest/git_commands.py`, which runs git inside a sandbox.

It sends only the objects that the sandbox lacks, and validates every response, since an agent can influence it.
"""

import asyncio
import json
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from kit_core.disk import translate_full_disk
from kit_core.errors import DiskFullError
from kit_core.git import AUTHOR_EMAIL, AUTHOR_NAME, Repository
from kit_core.git.values import format_branch_ref
from kit_core.text.markdown import truncate_middle
from kit_worker.guest import git_commands
from kit_worker.sandbox.interface import CHECKOUT_DIRECTORY, HOME_DIRECTORY, WORKSPACE_DIRECTORY, SandboxError
from kit_worker.sandbox.remote import RemoteSandbox

_STATE_DIRECTORY = f"{WORKSPACE_DIRECTORY}/.kit"
_PACK_PART_BYTES = 8 * 2**20
_REQUEST_TIMEOUT_SECONDS = 1800
_MAX_RESPONSE_BYTES = 8 * 2**20
_MAX_PRESENT_COMMIT_COUNT = 100

type Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]


@dataclass(slots=True)
class PreparedVolume:
    """A project's template volume. It is immutable, so every new copy of it has the same commits."""

    name: str
    commits: frozenset[str] | None = None  # None until a copy has reported them


# What a volume holds when its sandbox starts: nothing, whatever a job left, or a new copy of a prepared volume.
type VolumeContents = Literal["empty", "unknown"] | PreparedVolume


class CorruptCheckoutError(SandboxError):
    """The sandbox works, but git failed on the checkout in it."""


class GuestSetupFailure(BaseModel):
    """The result of a failed `setup`. It is stored in the volume, so that a resumed job reports it again."""

    exit_code: int
    output: str
    timed_out: bool


class GuestGitResponse(BaseModel):
    """The union of the responses to all actions. The aliases are the keys in the guest's JSON."""

    error: str | None = None
    errno: int | None = None
    present_shas: list[Sha] | None = Field(default=None, alias="have")  # set only if a required commit is missing
    is_resumed: bool = Field(default=False, alias="kept")
    setup_digests: dict[str, str] = Field(default={}, alias="setup")  # of the completed steps, by directory
    setup_sha: str | None = Field(default=None, alias="built")  # the commit at which `setup` last ran
    has_setup_started: bool = Field(default=False, alias="tried")  # if so, the volume may hold a partial result
    setup_failure: GuestSetupFailure | None = Field(default=None, alias="failure")
    head: Sha | None = None
    has_bundle: bool = Field(default=False, alias="bundled")
    paths: list[str] = []


@dataclass(frozen=True, slots=True)
class CheckoutPosition:
    """The commit and the refs to which a checkout is restored."""

    head: str
    branch: str
    remote_heads: Mapping[str, str]  # by branch name; each becomes a ref below `refs/remotes/origin/`


@cache
def _read_guest_source() -> str:
    return Path(git_commands.__file__).read_text()


def _encode_request(action: str, arguments: Mapping[str, object]) -> bytes:
    directories = {"checkout": CHECKOUT_DIRECTORY, "home": HOME_DIRECTORY, "own": _STATE_DIRECTORY}
    return json.dumps({**arguments, "do": action, **directories}).encode()


class GuestGitClient:
    """Runs git operations on the checkout in `sandbox`, and sends it missing objects from `repo`.

    Unless noted, each method raises CorruptCheckoutError if git fails, and DiskFullError if the disk is full.
    """

    def __init__(self, sandbox: RemoteSandbox, repo: Repository, volume_contents: VolumeContents) -> None:
        self.sandbox = sandbox
        self._repo = repo
        self._volume_contents = volume_contents
        # Neither the project's `env` nor a program that an agent installed may shadow git.
        self._trusted_path = ":".join(
            directory for directory in sandbox.env["PATH"].split(":") if not directory.startswith(WORKSPACE_DIRECTORY)
        )

    async def restore_checkout(
        self,
        position: CheckoutPosition,
        *,
        job_key: str | None = None,
        should_resume: bool = False,
        setup_digests: Mapping[str, str] | None = None,
    ) -> GuestGitResponse:
        """Reset the checkout to `position`, unless `should_resume` is set and the files belong to `job_key`.

        The files are assigned to `job_key` if `setup_digests` is None or matches the completed setup steps. Otherwise
        `finish_setup` assigns them. If git fails, the request is repeated with a higher repair level.
        """
        remote_refs = {
            format_branch_ref(branch).replace("heads", "remotes/origin", 1): sha
            for branch, sha in position.remote_heads.items()
        }
        arguments: dict[str, object] = {
            "head": position.head,
            "branch": format_branch_ref(position.branch),
            "refs": remote_refs,
            "job": job_key if should_resume else None,
            "mark": job_key,
            "setup": setup_digests,
            "shallow": self._repo.read_shallow_commits(),
            "identity": f"[user]\nname = {AUTHOR_NAME}\nemail = {AUTHOR_EMAIL}\n",
        }
        required_shas = {position.head, *remote_refs.values()}
        # The initial contents are known only for the first request.
        volume_contents, self._volume_contents = self._volume_contents, "unknown"
        repair_level = 0
        while True:
            arguments |= {"depth": repair_level, "untouched": isinstance(volume_contents, PreparedVolume)}
            try:
                return await self._send_request_with_commits("wake", arguments, required_shas, volume_contents)
            except CorruptCheckoutError:
                if repair_level == git_commands.MAX_REPAIR_LEVEL:
                    raise
                repair_level += 1
                volume_contents = "unknown"
                if repair_level == git_commands.MAX_REPAIR_LEVEL:
                    await self.sandbox.run_command(
                        ["rm", "-rf", _STATE_DIRECTORY],
                        cwd="/",
                        env={"PATH": self._trusted_path},
                        should_skip_prefix=True,
                    )

    async def begin_setup(self, completed_digests: Mapping[str, str], *, should_clean: bool) -> None:
        """Record that only the steps in `completed_digests` are done. `should_clean` deletes earlier setup output."""
        await self._send_request("before_setup", {"setup": completed_digests, "afresh": should_clean})

    async def finish_setup(
        self, completed_digests: Mapping[str, str], head: str, job_key: str | None, failure: GuestSetupFailure | None
    ) -> list[str]:
        """Record the result of `setup` at `head`, and revert the tracked files that it changed. Returns their paths."""
        state = {
            "setup": completed_digests,
            "built": head,
            "job": job_key,
            "failure": failure.model_dump() if failure else None,
        }
        return (await self._send_request("after_setup", {"state": state})).paths

    async def list_dirty_paths(self) -> list[str]:
        """List the paths with uncommitted changes. This takes no git lock, so it can be cancelled at any time."""
        return (await self._send_request("dirty", {})).paths

    async def create_bundle(self, bundle_path: str, known_shas: Collection[str]) -> GuestGitResponse:
        """Write the commits of HEAD beyond `known_shas`, if any, to the sandbox's `bundle_path`."""
        return await self._send_request("collect", {"known": list(known_shas), "bundle": bundle_path})

    async def export_commits(self, job_key: str, head: str, known_shas: Collection[str], max_bytes: int) -> bytes:
        """Return a bundle of the commits beyond `known_shas` that `job_key` made after it started at `head`.

        The result is empty if there are none. This needs no free disk space. Raises OSError.
        """
        stdin = _encode_request("export_commits", {"job": job_key, "head": head, "known": list(known_shas)})
        env = {"PATH": self._trusted_path}
        return await self.sandbox.read_output(self._build_argv(), stdin=stdin, env=env, max_bytes=max_bytes)

    async def move_branch(self, branch: str, sha: str) -> None:
        """Point `branch` and HEAD at `sha`, which must have the same tree as HEAD. The working tree is unchanged."""
        await self._send_request_with_commits("adopt", {"head": sha, "branch": f"refs/heads/{branch}"}, {sha})

    async def merge_commit(self, sha: str, message: str) -> list[str]:
        """Merge `sha` into HEAD, unless a merge is in progress, and return the conflicted paths."""
        return (await self._send_request("merge", {"target": sha, "message": message})).paths

    def _build_argv(self) -> list[str]:
        return [*self.sandbox.python_argv, "-S", "-X", "utf8", "-c", _read_guest_source()]

    async def _send_request(self, action: str, arguments: Mapping[str, object]) -> GuestGitResponse:
        result = await self.sandbox.run_command(
            self._build_argv(),
            cwd="/",
            env={"PATH": self._trusted_path},
            stdin=_encode_request(action, arguments),
            timeout=_REQUEST_TIMEOUT_SECONDS,
            max_output_bytes=_MAX_RESPONSE_BYTES,
            should_split_stderr=True,
            should_skip_prefix=True,
        )
        try:
            response = GuestGitResponse.model_validate_json(result.output)
        except ValidationError:
            response = GuestGitResponse(error=result.stderr.strip()[-1000:] or "the guest's response is malformed")
        if response.error == "[Errno 2] No such file or directory: 'git'":
            raise SandboxError("The sandbox has no git. Install it on the host, or configure an image that has it.")
        if isinstance(error := translate_full_disk(OSError(response.errno, "git could not write")), DiskFullError):
            raise error
        if response.error is not None:
            raise CorruptCheckoutError(f"Git failed in the checkout: {truncate_middle(response.error, 2000)}")
        return response

    async def _send_request_with_commits(
        self,
        action: str,
        arguments: Mapping[str, object],
        required_shas: set[str],
        volume_contents: VolumeContents = "unknown",
    ) -> GuestGitResponse:
        """Send a request that needs `required_shas` in the checkout, and upload those that are missing.

        If `volume_contents` determines the present commits, the upload precedes the request. Otherwise the guest
        responds with the commits that it has, and the request is repeated after the upload.
        """
        known_shas = _get_known_commits(volume_contents)
        part_count = 0
        if known_shas is not None and not required_shas <= known_shas:
            part_count = await self._upload_pack(required_shas, known_shas)
        response = await self._send_request(action, {**arguments, "parts": part_count})
        if response.present_shas is not None:
            present_shas = response.present_shas[:_MAX_PRESENT_COMMIT_COUNT]
            if isinstance(volume_contents, PreparedVolume) and not part_count:
                volume_contents.commits = frozenset(present_shas)
            part_count = await self._upload_pack(required_shas, present_shas)
            response = await self._send_request(action, {**arguments, "parts": part_count})
        if response.present_shas is not None:
            raise CorruptCheckoutError("The checkout lacks commits that were uploaded to it.")
        return response

    async def _upload_pack(self, required_shas: Collection[str], known_shas: Collection[str]) -> int:
        """Upload a pack of `required_shas` beyond `known_shas` in numbered parts, and return the part count.

        The pack is spooled to a file, so that the worker's memory does not grow with the repository.
        """
        with tempfile.TemporaryFile(dir=self._repo.path if self._repo.git.is_bare else None) as pack_file:
            common_shas = await self._repo.find_present_commits(known_shas) if known_shas else set()
            await self._repo.write_pack(required_shas, common_shas, pack_file.write)
            pack_file.seek(0)
            part_count = 0
            while part := await asyncio.to_thread(pack_file.read, _PACK_PART_BYTES):
                try:
                    await self.sandbox.write_file(f"{_STATE_DIRECTORY}/incoming/{part_count}", part)
                except OSError as error:
                    raise SandboxError(f"The repository cannot be copied into the sandbox: {error.strerror}") from None
                part_count += 1
        return part_count


def _get_known_commits(volume_contents: VolumeContents) -> frozenset[str] | None:
    """Return the commits that a volume with `volume_contents` has, or None if only the guest can determine them."""
    if isinstance(volume_contents, PreparedVolume):
        return volume_contents.commits
    return frozenset() if volume_contents == "empty" else None
