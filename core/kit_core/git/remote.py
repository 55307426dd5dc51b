"""Runs git commands against a remote, and classifies their failures. The token is sent only to the remote's URL."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path

from kit_core.errors import KitError, TransientError
from kit_core.git.process import GitError, GitOutput, GitRunner
from kit_core.stalls import track_request
from kit_core.text.redaction import redact_secrets

_TRANSFER_TIMEOUT_SECONDS = 3600  # `http.lowSpeedTime` ends a stalled transfer much sooner
_LIST_TIMEOUT_SECONDS = 65  # GitLab ends a request after 60 seconds
_TRANSIENT_FAILURE = re.compile(
    r"(?:returned error:|HTTP) (?:5\d\d|429|408)|Could not resolve|(?:Failed|Couldn't|Could not) (?:to )?connect"
    r"|Connection (?:refused|reset|timed out)|timed out|too slow|Empty reply|(?:Recv|Send) failure|transfer closed"
    r"|early EOF|unexpected disconnect|hung up unexpectedly|non-properly terminated|CONNECT tunnel failed"
    r"|Internal API (?:unreachable|error)|currently unable to handle"
    r"|No space left|Disk quota exceeded|Out of diskspace|unable to create temporary object directory",
    re.IGNORECASE,
)
_AUTHENTICATION_FAILURE = re.compile(r"could not read Username|Authentication failed|(?:returned error:|HTTP) 401")
# This takes precedence over `_TRANSIENT_FAILURE`, since git also reports a disconnect after a permanent failure.
_PERMANENT_FAILURE = re.compile(r"(?:returned error:|HTTP) (?:3\d\d|40[0-7]|41\d|422)|not our ref|unadvertised object")


class StaleRefError(KitError):
    """The branch is not at the commit that the push expected: it was moved, created or deleted concurrently."""


class PushRejectedError(KitError):
    """The remote rejected the push, because of a protected branch, a server hook or missing permission."""


@dataclass(frozen=True, slots=True)
class Remote:
    url: str  # an HTTP or HTTPS URL, or a local path
    token: str | None = field(default=None, repr=False)
    ca_bundle: Path | str | None = None

    async def run_git(
        self,
        git: GitRunner,
        command: str,
        options: list[str],
        refs: list[str],
        *,
        timeout_seconds: float = _TRANSFER_TIMEOUT_SECONDS,
    ) -> GitOutput:
        """Run `git <command> <options> -- <url> <refs>`, and return its output with the token redacted from stderr.

        The caller must check the exit code.
        """
        config = {
            # Git would send the Authorization header to the target of a redirect.
            "http.followRedirects": "false",
            "http.lowSpeedLimit": "1",
            "http.lowSpeedTime": "120",
        }
        if self.token:
            config["http.extraHeader"] = f"Authorization: Basic {self._basic_credentials}"
        if self.ca_bundle:
            config["http.sslCAInfo"] = str(self.ca_bundle)
        with track_request():
            output = await git(
                command, *options, "--", self.url, *refs, config=config, ok=None, timeout_seconds=timeout_seconds
            )
        secrets = [self.token, self._basic_credentials] if self.token else []
        return GitOutput(output.exit_code, output.data, redact_secrets(output.stderr, secrets))

    async def list_heads(self, git: GitRunner) -> dict[str, str]:
        """Map the name of each of the remote's branches to its head commit."""
        output = await self.run_git(git, "ls-remote", ["--heads"], [], timeout_seconds=_LIST_TIMEOUT_SECONDS)
        if output.exit_code:
            raise self.classify_failure("list the branches", output.stderr)
        rows = (line.split("\trefs/heads/", 1) for line in output.text.split("\n") if line)
        return {branch: sha for sha, branch in rows}

    def classify_failure(self, action: str, stderr: str, permanent_error_type: type[KitError] = GitError) -> KitError:
        """Return the exception for a git command that failed with `stderr`. `action` completes "Could not ...".

        It is a GitError for a rejected token, a TransientError if a retry may succeed, else a `permanent_error_type`.
        """
        if _AUTHENTICATION_FAILURE.search(stderr):
            return GitError(f"Could not {action}: {self.url} refused the token, which may have expired.")
        is_transient = _TRANSIENT_FAILURE.search(stderr) and not _PERMANENT_FAILURE.search(stderr)
        error_type = TransientError if is_transient else permanent_error_type
        return error_type(f"Could not {action}: {stderr}")

    @property
    def _basic_credentials(self) -> str:
        return base64.b64encode(f"oauth2:{self.token}".encode()).decode()
