"""The adapter for OpenCode."""

import json
from collections.abc import Iterator

from kit_worker.agent.programs.interface import (
    TOOL_TIMEOUT_SECONDS,
    JsonMapping,
    LaunchOptions,
    ProgramCommand,
    ProgramEvent,
)

_SDK_PACKAGES_BY_PROTOCOL = frozendict(
    {"messages": "@ai-sdk/anthropic", "responses": "@ai-sdk/openai", "chat": "@ai-sdk/openai-compatible"}
)
# With PROJECT_CONFIG enabled, OpenCode would run the commands in the branch's configuration.
_DISABLED_FEATURES = ("PROJECT_CONFIG", "AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE")


class OpenCodeProgram:
    state_subdirectory = "session"
    protocols: tuple[str, ...] = tuple(_SDK_PACKAGES_BY_PROTOCOL)

    def build_command(self, options: LaunchOptions) -> ProgramCommand:
        model = f"kit/{options.model}"
        limits = {"context": options.context_window, "output": min(32_000, options.context_window // 4)}
        model_options = {}
        if options.effort:
            model_options = {"effort" if options.protocol == "messages" else "reasoningEffort": options.effort}
        config = {
            "model": model,
            "small_model": model,
            "enabled_providers": ["kit"],
            "provider": {
                "kit": {
                    "npm": _SDK_PACKAGES_BY_PROTOCOL[options.protocol],
                    "options": {"baseURL": f"{options.base_url}/v1", "apiKey": options.token},
                    "models": {options.model: {"limit": limits, "options": model_options}},
                }
            },
            "mcp": {
                "kit": {
                    "type": "remote",
                    "url": options.mcp_url,
                    "headers": {"Authorization": f"Bearer {options.token}"},
                    "oauth": False,
                    "timeout": TOOL_TIMEOUT_SECONDS * 1000,
                }
            },
            "instructions": [f"{options.session_directory}/instructions.md"],
            "permission": {"webfetch": "deny", "websearch": "deny"},
            "share": "disabled",
            "snapshot": False,
        }
        env = {
            "OPENCODE_CONFIG_CONTENT": json.dumps(config),
            "OPENCODE_DB": f"{options.session_directory}/{self.state_subdirectory}/opencode.db",
            **{f"OPENCODE_DISABLE_{feature}": "1" for feature in _DISABLED_FEATURES},
        }
        argv = ["opencode", "run", "--pure", "--auto", "--format", "json"]
        # Without `--title`, OpenCode spends a model request on generating one.
        argv += ["--session", options.session_id] if options.session_id else ["--title", "kit"]
        return ProgramCommand(argv, env, {"instructions.md": options.system_prompt}, options.prompt)

    def parse_events(self, record: JsonMapping) -> Iterator[ProgramEvent]:
        part = record.get("part", {})
        match record["type"]:
            case "step_start":
                yield ProgramEvent("session", record["sessionID"])
            case "text":
                yield ProgramEvent("text", part["text"])
            case "reasoning":
                yield ProgramEvent("thinking", part["text"])
            case "tool_use" if not part["tool"].startswith("kit_"):
                state = part["state"]
                yield ProgramEvent("tool_call", tool=part["tool"], arguments=state["input"])
                text = state.get("output") or state.get("error", "")
                yield ProgramEvent("tool_result", text, part["tool"], is_error=state["status"] == "error")
            case "error":
                yield ProgramEvent("error", str(record["error"].get("data", {}).get("message") or record["error"]))
