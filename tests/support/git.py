"""A git repository that plays the remote, which tests change with plain git commands as a user would."""

import os
import subprocess
from pathlib import Path

GIT_ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_IDENTITY_OPTIONS = ("-c", "user.name=maintainer", "-c", "user.email=maintainer@example.com")


class OriginRepository:
    """A new non-bare repository at `path`, on the branch `main`."""

    def __init__(self, path: Path):
        self.path = path
        path.mkdir(parents=True)
        self.run_git("init", "-q", "-b", "main")

    def run_git(self, *args):
        """Run `git *args`, assert that it succeeds, and return its stripped stdout."""
        command = ["git", *_IDENTITY_OPTIONS, *args]
        result = subprocess.run(command, cwd=self.path, env=GIT_ENVIRONMENT, capture_output=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.decode().strip()

    def commit_files(self, files, message="Change"):
        """Write `files`, commit the whole working tree, and return the SHA. A content of None deletes the file."""
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", message)
        return self.run_git("rev-parse", "HEAD")
