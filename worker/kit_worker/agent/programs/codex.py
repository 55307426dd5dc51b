"""The adapter for OpenAI's Codex."""

import json
from collections.abc import Iterator

from kit_worker.agent.programs.interface import (
    TOOL_TIMEOUT_SECONDS,
    JsonMapping,
    LaunchOptions,
    ProgramCommand,
    ProgramEvent,
)


def _format_toml_string(text: str) -> str:
    # A JSON string is a TOML string, except for surrogate escapes and an unescaped DEL.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class CodexProgram:
    state_subdirectory = "sessions"
    protocols: tuple[str, ...] = ("responses",)

    def build_command(self, options: LaunchOptions) -> ProgramCommand:
        effort_setting = f"model_reasoning_effort = {_format_toml_string(options.effort)}" if options.effort else ""
        config = f"""\
model = {_format_toml_string(options.model)}
model_provider = "kit"
developer_instructions = {_format_toml_string(options.system_prompt)}
project_doc_max_bytes = 0  # the instructions already hold the default branch's AGENTS.md
web_search = "disabled"
check_for_update_on_startup = false
{effort_setting}

[analytics]
enabled = false

[features]
plugins = false
apps = false

[model_providers.kit]
name = "kit"
base_url = "{options.base_url}/v1"
env_key = "KIT_AGENT_TOKEN"
wire_api = "responses"

[mcp_servers.kit]
url = "{options.mcp_url}"
bearer_token_env_var = "KIT_AGENT_TOKEN"
required = true
tool_timeout_sec = {TOOL_TIMEOUT_SECONDS}
"""
        # Codex's own sandbox cannot start inside ours, which already isolates it.
        argv = ["codex", "exec", "--json", "--dangerously-bypass-approvals-and-sandbox", "--skip-git-repo-check"]
        argv += ["resume", options.session_id, "-"] if options.session_id else ["-"]
        return ProgramCommand(argv, {"CODEX_HOME": options.session_directory}, {"config.toml": config}, options.prompt)

    def parse_events(self, record: JsonMapping) -> Iterator[ProgramEvent]:
        item = record.get("item", {})
        match record["type"], item.get("type"):
            case "thread.started", _:
                yield ProgramEvent("session", record["thread_id"])
            case "turn.failed", _:
                yield ProgramEvent("error", record["error"]["message"])
            case "item.completed", "agent_message":
                yield ProgramEvent("text", item["text"])
            case "item.completed", "reasoning":
                yield ProgramEvent("thinking", item["text"])
            case "item.started", "command_execution":
                yield ProgramEvent("tool_call", tool="shell", arguments={"command": item["command"]})
            case "item.completed", "command_execution":
                yield ProgramEvent("tool_result", item["aggregated_output"], "shell", is_error=item["exit_code"] != 0)
            case "item.completed", "file_change":
                paths = " ".join(change["path"] for change in item["changes"])
                yield ProgramEvent("tool_call", tool="apply_patch", arguments={"path": paths})
                yield ProgramEvent("tool_result", item["status"], "apply_patch", is_error=item["status"] != "completed")
