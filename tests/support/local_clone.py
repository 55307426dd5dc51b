"""A user's local clone, in which tests run `kit` against the scripted model."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from kit_console.cli.main import main
from tests.support.system_harness import DEFAULT_PROJECT_FILES, respond_with_approval

LOCAL_TASK_SOURCE = "# Add the thing\n\nIt is missing.\n\n## Acceptance criteria\n\n- The thing exists\n"


@dataclass
class LocalCliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


class LocalClone:
    def __init__(self, root, monkeypatch, capfd):
        self.root, self._monkeypatch, self._capfd = root, monkeypatch, capfd
        self.role_scripts, self.conversations = {}, []
        root.mkdir()
        self.run_git("init", "--initial-branch=trunk")
        self.commit_files(DEFAULT_PROJECT_FILES)
        self.write_files({"thing.md": LOCAL_TASK_SOURCE})

    def generate_reply(self, conversation):
        self.conversations.append(conversation)
        return self.role_scripts.get(conversation.role, respond_with_approval)(conversation)

    def list_turns(self, role):
        """Return the first request of each turn of `role`."""
        return [
            conversation
            for conversation in self.conversations
            if not conversation.tool_calls and conversation.role == role
        ]

    def run_git(self, *args):
        command = ["git", "-c", "user.name=maintainer", "-c", "user.email=maintainer@example.com", *args]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout.strip()

    def write_files(self, files):
        for path, text in files.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_bytes(text.encode())

    def commit_files(self, files):
        self.write_files(files)
        self.run_git("add", *files)
        self.run_git("commit", "-m", "A user's commit")

    def write_config(self, config):
        self.write_files({".slopkit/config.ts": f"export default {{ {config} }}\n"})

    def read_all_files(self):
        """Return the content of every file in the clone, including `.git`, by relative path."""
        paths = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in paths}

    def run_cli(self, *args):
        """Run `kit` with `args` in this process, which avoids repeating its imports."""
        self._monkeypatch.setattr(sys, "argv", ["kit", *args])
        self._capfd.readouterr()
        with pytest.raises(SystemExit) as raised:
            main()
        return LocalCliResult(raised.value.code, *self._capfd.readouterr())


@pytest.fixture
def local_clone(tmp_path, scripted_model, monkeypatch, capfd):
    local_clone = LocalClone(tmp_path / "my shop", monkeypatch, capfd)
    scripted_model.script = local_clone.generate_reply
    settings = {"KIT_DATA_DIR": tmp_path / "kit", "KIT_MODEL": "anthropic/claude-sonnet-4-6", "COLUMNS": 200}
    for name, value in (scripted_model.env | settings).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(local_clone.root)
    return local_clone
