"""Saves and restores an agent program's session files, so that any worker can resume the session.

A saved session is the session ID, a newline, and a gzipped tar archive of the program's state subdirectory.
"""

import hashlib
import shlex

from kit_worker.agent.interface import AgentInvocation
from kit_worker.sandbox.interface import HOME_DIRECTORY, CommandResult, SandboxError

MAX_SESSION_ARCHIVE_BYTES = 20_000_000
_ARCHIVE_TIMEOUT_SECONDS = 120


class ProgramSession:
    def __init__(self, invocation: AgentInvocation, state_subdirectory: str) -> None:
        self._invocation = invocation
        self._state_subdirectory = state_subdirectory
        self._archive = b""
        key_digest = hashlib.sha256(invocation.session_key.encode()).hexdigest()[:12]
        self.directory = f"{HOME_DIRECTORY}/.kit/agents/{key_digest}"  # in the sandbox
        self.id: str | None = None  # None if there is no session to resume

    def load_data(self, data: bytes) -> bool:
        """Parse the saved session `data`. Return False if it has no archive."""
        encoded_id, _, self._archive = data.partition(b"\n")
        self.id = encoded_id.decode(errors="replace") if self._archive else None
        return self.id is not None

    async def extract_files(self) -> None:
        """Recreate `directory` from the archive, discarding the files of any earlier run.

        If there is no session or the archive is corrupt, clear `id` and create an empty state subdirectory.
        """
        sandbox, subdirectory = self._invocation.sandbox, self._state_subdirectory
        await sandbox.run_command(["rm", "-rf", self.directory], should_skip_prefix=True)
        await sandbox.write_file(f"{self.directory}/saved.tar.gz", self._archive)
        if self.id and (await self._run_script("tarfile -e saved.tar.gz .")).is_success:
            return
        self.id = None
        result = await self._run_script(f"rm -rf {subdirectory} && mkdir {subdirectory}")
        if not result.is_success:
            raise SandboxError(f"The agent's session directory cannot be created: {result.output}")

    async def save_files(self, session_id: str) -> None:
        """Archive the state subdirectory and save it with `session_id`. Do nothing if the subdirectory is empty."""
        invocation, subdirectory = self._invocation, self._state_subdirectory
        result = await self._run_script(f'[ -n "$(ls -A {subdirectory})" ] && tarfile -c saved.tar.gz {subdirectory}')
        if not result.is_success:
            return
        try:
            self._archive = await invocation.sandbox.read_file(
                f"{self.directory}/saved.tar.gz", max_bytes=MAX_SESSION_ARCHIVE_BYTES
            )
        except OSError:
            await invocation.write_entry("notice", "The session is too large to save. The next run starts a new one.")
            self._archive = b""
        self.id = session_id if self._archive else None
        await invocation.save_session(session_id.encode() + b"\n" + self._archive)

    async def _run_script(self, script: str) -> CommandResult:
        """Run the shell `script` in `directory`. It can call `tarfile`, since every sandbox has Python."""
        sandbox = self._invocation.sandbox
        tarfile_function = f'tarfile() {{ {shlex.join(sandbox.python_argv)} -m tarfile "$@"; }}'
        return await sandbox.run_command(
            f"{tarfile_function}; cd {self.directory} && {script}",
            should_skip_prefix=True,
            timeout=_ARCHIVE_TIMEOUT_SECONDS,
        )
