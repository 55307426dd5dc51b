"""The adapters for the targets that a project defines: an arbitrary command, or a Flue agent module."""

import re
from collections.abc import Iterator

from kit_core.domain.config import CommandTarget, FlueTarget
from kit_worker.agent.programs.interface import JsonMapping, LaunchOptions, ProgramCommand, ProgramEvent

MAX_ARGUMENT_BYTES = 100_000  # Linux rejects an argument over 128 KiB

# Flue's providers have fixed URLs, so this preloaded module wraps `fetch` to send model requests to the gateway.
_FETCH_REDIRECT_MODULE = r"""
const direct = globalThis.fetch;
globalThis.fetch = (input, init) => {
  const url = new URL(input instanceof Request ? input.url : input);
  const endpoint = url.protocol === "https:" && url.pathname.match(/\/(messages|responses|chat\/completions)$/);
  if (!endpoint) return direct(input, init);
  const gateway = `${process.env.OPENAI_BASE_URL}/${endpoint[1]}`;
  return direct(input instanceof Request ? new Request(gateway, input) : gateway, init);
};
"""
# Flue keeps conversations at a fixed path in the project. The symlink stores them in the session directory.
_FLUE_START_SCRIPT = """
cache=node_modules/.cache
mkdir -p $cache && echo '*' > $cache/.gitignore && rm -rf $cache/flue && ln -s "$KIT_SESSION_DIR" $cache/flue &&
PATH="$PWD/node_modules/.bin:$PATH" exec flue run "$@"
"""


def _build_prompts(options: LaunchOptions) -> tuple[str, str]:
    """Return the full prompt, and the prompt to pass as an argument, which refers to a file if it would be too long.

    These targets have no option for a system prompt, so it is prepended to the first prompt of a session.
    """
    full_prompt = options.prompt
    if not options.session_id:
        full_prompt = f"{options.system_prompt}\n\n{options.tool_guide}\n\n{options.prompt}"
    if len(full_prompt.encode()) <= MAX_ARGUMENT_BYTES:
        return full_prompt, full_prompt
    return (
        full_prompt,
        f"Your instructions are in the file {options.session_directory}/prompt.md. Read all of it, and follow it.",
    )


class _CustomProgram:
    state_subdirectory = "session"
    protocols: tuple[str, ...] = ("messages", "responses", "chat")

    def _build_environment(self, options: LaunchOptions) -> dict[str, str]:
        return {
            "KIT_PROMPT_FILE": f"{options.session_directory}/prompt.md",
            "KIT_SESSION_DIR": f"{options.session_directory}/{self.state_subdirectory}",
            "KIT_MCP_URL": options.mcp_url,
            "KIT_MODEL": f"{options.provider}/{options.model}",
            "KIT_EFFORT": options.effort or "",
        }


class CustomCommandProgram(_CustomProgram):
    """Runs `target.command`. The prompt replaces `{prompt}`, or is sent to stdin if no argument has that."""

    def __init__(self, target: CommandTarget) -> None:
        self._argv = target.command

    def build_command(self, options: LaunchOptions) -> ProgramCommand:
        full_prompt, prompt_argument = _build_prompts(options)
        env = self._build_environment(options)
        values = {"prompt": prompt_argument, "model": env["KIT_MODEL"], "effort": options.effort or "medium"}
        # Substitute in one pass, so that a placeholder inside the prompt is not expanded.
        argv = [re.sub(r"\{(prompt|model|effort)\}", lambda match: values[match[1]], part) for part in self._argv]
        stdin = "" if any("{prompt}" in part for part in self._argv) else full_prompt
        return ProgramCommand(argv, env, {"prompt.md": full_prompt}, stdin)

    def parse_events(self, record: JsonMapping) -> None:
        return None


class FlueProgram(_CustomProgram):
    """Runs the module `target.flue` with `flue run`."""

    def __init__(self, target: FlueTarget) -> None:
        self._module_path = target.flue

    def build_command(self, options: LaunchOptions) -> ProgramCommand:
        full_prompt, prompt_argument = _build_prompts(options)
        env = self._build_environment(options) | {
            "FLUE_MODEL": f"{options.provider}/{options.model}",
            "NODE_OPTIONS": f"--import={options.session_directory}/redirect.mjs",
            f"{options.provider.upper().replace('-', '_')}_API_KEY": options.token,
        }
        argv = [
            "sh",
            "-c",
            _FLUE_START_SCRIPT,
            "flue",
            f"./{self._module_path}",
            f"--message={prompt_argument}",
            "--id=kit",
            "--json",
        ]
        return ProgramCommand(argv, env, {"prompt.md": full_prompt, "redirect.mjs": _FETCH_REDIRECT_MODULE})

    def parse_events(self, record: JsonMapping) -> Iterator[ProgramEvent]:
        if record["outcome"] == "completed":
            yield ProgramEvent("text", record["message"])
        else:
            yield ProgramEvent("error", record["error"]["message"])
