"""The adapter for Anthropic's Claude Code."""

import json
from collections.abc import Iterator

from kit_worker.agent.programs.interface import (
    TOOL_TIMEOUT_SECONDS,
    JsonMapping,
    LaunchOptions,
    ProgramCommand,
    ProgramEvent,
)

_ALLOWED_TOOLS = "Bash,Read,Edit,Write,Glob,Grep"


class ClaudeCodeProgram:
    state_subdirectory = "projects"
    protocols: tuple[str, ...] = ("messages",)

    def __init__(self) -> None:
        self._tool_names_by_call_id: dict[str, str] = {}

    def build_command(self, options: LaunchOptions) -> ProgramCommand:
        mcp_server = {"type": "http", "url": options.mcp_url, "headers": {"Authorization": f"Bearer {options.token}"}}
        argv = [
            *("claude", "-p", "--output-format", "stream-json", "--verbose", "--model", options.model),
            *(
                "--permission-mode",
                "dontAsk",
                "--tools",
                _ALLOWED_TOOLS,
                "--allowedTools",
                f"{_ALLOWED_TOOLS},mcp__kit",
            ),
            *("--mcp-config", f"{options.session_directory}/mcp.json", "--strict-mcp-config"),
            *("--append-system-prompt-file", f"{options.session_directory}/instructions.md"),
            *("--setting-sources", "user"),  # otherwise it runs the hooks in the branch's settings
        ]
        if options.effort:
            argv += ["--effort", "low" if options.effort == "minimal" else options.effort]
        if options.session_id:
            argv += ["--resume", options.session_id]
        env = {
            "CLAUDE_CONFIG_DIR": options.session_directory,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
            "DISABLE_AUTOUPDATER": "1",
            "ENABLE_TOOL_SEARCH": "false",
            "MCP_TOOL_TIMEOUT": str(TOOL_TIMEOUT_SECONDS * 1000),
            **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": options.model for tier in ("HAIKU", "SONNET", "OPUS")},
        }
        files = {"mcp.json": json.dumps({"mcpServers": {"kit": mcp_server}}), "instructions.md": options.system_prompt}
        return ProgramCommand(argv, env, files, options.prompt)

    def parse_events(self, record: JsonMapping) -> Iterator[ProgramEvent]:
        if record["type"] == "system" and record["subtype"] == "init":
            yield ProgramEvent("session", record["session_id"])
        elif record["type"] == "result" and record.get("is_error"):
            yield ProgramEvent("error", str(record.get("result") or record.get("errors") or record["subtype"]))
        elif record["type"] in ("assistant", "user") and isinstance(blocks := record["message"]["content"], list):
            for block in blocks:
                block_type = block["type"]
                if block_type in ("text", "thinking") and record["type"] == "assistant":
                    yield ProgramEvent(block_type, block[block_type])
                elif block_type == "tool_use" and not block["name"].startswith("mcp__kit__"):
                    self._tool_names_by_call_id[block["id"]] = block["name"]
                    yield ProgramEvent("tool_call", tool=block["name"], arguments=block["input"])
                elif block_type == "tool_result" and (
                    tool := self._tool_names_by_call_id.pop(block["tool_use_id"], None)
                ):
                    content = block.get("content", "")
                    text = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
                    yield ProgramEvent("tool_result", text, tool, is_error=bool(block.get("is_error")))
