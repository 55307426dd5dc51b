"""Runs the baseline agents, Claude Code and Codex, as a CI job would: with an empty home and telemetry disabled."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.installation import MODEL, READ_COMMAND
from kit_simulator.model import Conversation, Reply, ScriptedModel, call_tool, reply_with_text, select_next_reply

PROGRAM_DIRECTORY = Path(__file__).parents[1] / ".tools/programs/bin"
PROMPT = "Say what this project is."
PROGRAM_NAMES = ("Claude Code", "Codex")
_CLAUDE_COMMAND = f"claude -p --bare --permission-mode dontAsk --allowedTools Bash --model {MODEL.partition('/')[2]}"
_CODEX_COMMAND = "codex exec --dangerously-bypass-approvals-and-sandbox --skip-git-repo-check"
_CODEX_CONFIG = """\
model = "scripted"
model_provider = "scripted"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
features = {{ plugins = false, apps = false }}
[model_providers.scripted]
name = "scripted"
base_url = "{}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""


def require_programs() -> None:
    if not (PROGRAM_DIRECTORY / "claude").exists():
        raise SystemExit("The baseline's agent programs are missing: run tests/support/install_agent_programs")


def generate_reply(conversation: Conversation) -> Reply:
    read_call = (
        call_tool("Bash", command=READ_COMMAND)
        if "Bash" in conversation.tools
        else call_tool("exec_command", cmd=READ_COMMAND)
    )
    return select_next_reply(conversation, read_call, reply_with_text("It is a project."))


@contextmanager
def run_program(name: str, model: ScriptedModel, checkout: Path) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryDirectory(dir=checkout.parent, ignore_cleanup_errors=True) as home:
        Path(home, "config.toml").write_text(_CODEX_CONFIG.format(model.url))
        env = model.env | {"PATH": f"{PROGRAM_DIRECTORY}:{os.defpath}", "HOME": home, "CODEX_HOME": home}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        argv, devnull = [*(_CODEX_COMMAND if name == "Codex" else _CLAUDE_COMMAND).split(), PROMPT], subprocess.DEVNULL
        with subprocess.Popen(argv, cwd=checkout, env=env, stdin=devnull, stdout=devnull, stderr=devnull) as process:
            try:
                yield process
            finally:
                process.terminate()
