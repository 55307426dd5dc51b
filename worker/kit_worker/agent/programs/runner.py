"""Runs an agent program in the sandbox, and runs it again after an unfinished response or new input."""

import asyncio
import json
import shlex
from importlib.resources import files

from pydantic_ai.models import Model
from pydantic_ai.models.openai import OpenAIResponsesModel

from kit_core.domain.config import CommandTarget, FlueTarget
from kit_core.errors import TransientError
from kit_core.policy.model_selection import split_model_name
from kit_core.text.markdown import truncate_middle
from kit_worker.agent.finish_reasons import CONTINUATION_PROMPTS, EMPTY_RESPONSE_MESSAGE, UnfinishedReason
from kit_worker.agent.interface import AgentError, AgentInvocation, BudgetExceededError
from kit_worker.agent.programs.claude_code import ClaudeCodeProgram
from kit_worker.agent.programs.codex import CodexProgram
from kit_worker.agent.programs.custom import CustomCommandProgram, FlueProgram
from kit_worker.agent.programs.interface import AgentProgram, LaunchOptions, ModelProtocol
from kit_worker.agent.programs.opencode import OpenCodeProgram
from kit_worker.agent.programs.output import ProgramOutputRecorder
from kit_worker.agent.programs.server import ProgramServer
from kit_worker.agent.programs.session import ProgramSession
from kit_worker.agent.providers import DEFAULT_CONTEXT_WINDOW_TOKENS
from kit_worker.agent.settings import AgentSettings
from kit_worker.async_tasks import run_in_background
from kit_worker.sandbox.interface import CommandResult

MAX_CONTINUATION_COUNT = 2  # further runs of a program that exits after an unfinished response
MIN_SAVE_INTERVAL_SECONDS = 2.0
_FLUSH_INTERVAL_SECONDS = 0.5
_COMMAND_NOT_FOUND_EXIT_CODE = 127
_PROGRAM_TYPES: frozendict[str, type[AgentProgram]] = frozendict(
    {"claude-code": ClaudeCodeProgram, "codex": CodexProgram, "opencode": OpenCodeProgram}
)
_PROTOCOL_NAMES = frozendict({"messages": "Anthropic's Messages", "responses": "OpenAI's Responses"})
_CUSTOM_TARGET_SESSION_ID = "kept"  # a custom target writes session files, but reports no session ID


def _create_program(invocation: AgentInvocation) -> AgentProgram:
    if isinstance(invocation.custom_target, CommandTarget):
        return CustomCommandProgram(invocation.custom_target)
    if isinstance(invocation.custom_target, FlueTarget):
        return FlueProgram(invocation.custom_target)
    if invocation.target not in _PROGRAM_TYPES:
        raise AgentError(
            f"There is no target {invocation.target}. Use builtin, {', '.join(_PROGRAM_TYPES)}, or one from `targets`."
        )
    return _PROGRAM_TYPES[invocation.target]()


class ProgramAgent:
    """Implements `runner.Agent` for every target other than `builtin`."""

    def __init__(self, invocation: AgentInvocation, model: Model, settings: AgentSettings) -> None:
        self._invocation = invocation
        self._model = model
        self._settings = settings
        self._program = _create_program(invocation)
        self._session = ProgramSession(invocation, self._program.state_subdirectory)

    async def restore_session(self, data: bytes) -> bool:
        return self._session.load_data(data)

    async def run_prompt(self, prompt: str) -> str:
        invocation = self._invocation
        await invocation.usage_limiter.check_limits(invocation.model)
        await invocation.wait_until_ready()
        new_input = await invocation.fetch_new_input()
        last_text = await self._run_program("\n\n".join(filter(None, (prompt, new_input))))
        # A running program accepts no input, so comments that arrived during a run start another run.
        while not invocation.is_finished() and (new_input := await invocation.fetch_new_input()):
            last_text = await self._run_program(new_input) or last_text
        return last_text

    async def _run_program(self, prompt: str, continuation_count: int = 0) -> str:
        """Run the program on `prompt`, save its session, and return its last text.

        The program runs again if its last response was unfinished, or if it could not resume its session.
        """
        invocation = self._invocation
        await self._session.extract_files()
        if not self._session.id and not prompt.startswith(invocation.initial_prompt):
            prompt = f"{invocation.initial_prompt}\n\n{prompt}"
        server = ProgramServer(invocation, self._model, self._settings.model_timeout_seconds)
        recorder = ProgramOutputRecorder(invocation, self._program)
        await invocation.write_entry("prompt", prompt)
        async with (
            server.start_server() as base_url,
            run_in_background(self._save_session_periodically(server, recorder), self._flush_periodically(recorder)),
        ):
            options = self._build_launch_options(base_url, server, prompt)
            result = await self._run_process(options, server, recorder)
            await recorder.flush_buffer()
        if server.gateway.response_count or (result and result.is_success):
            await self._save_session(recorder)

        is_plain_output = isinstance(self._program, CustomCommandProgram)
        last_text = result.output.strip() if result and is_plain_output else recorder.last_text
        # After the verdict, the failure of a later model request or of the program does not affect the turn.
        is_error_ignorable = isinstance(server.error, BudgetExceededError | TransientError | AgentError | None)
        if invocation.is_finished() and is_error_ignorable:
            return last_text
        if server.error:
            raise server.error
        assert result is not None
        if unfinished_reason := server.gateway.unfinished_reason:
            return await self._continue_run(prompt, unfinished_reason, continuation_count)
        if result.is_success and not recorder.error_message:
            return last_text
        if self._session.id and not server.gateway.response_count:
            await invocation.write_entry(
                "notice", f"{invocation.target} could not resume its session, and starts a new one."
            )
            self._session.id = None
            return await self._run_program(prompt, continuation_count)
        raise self._build_exit_error(result, recorder)

    async def _continue_run(self, prompt: str, reason: UnfinishedReason, continuation_count: int) -> str:
        """Run the program again, since it exited after a response that was empty or reached the limit on output."""
        invocation = self._invocation
        message = EMPTY_RESPONSE_MESSAGE if reason == "empty" else "The response reached the limit on output tokens."
        if continuation_count >= MAX_CONTINUATION_COUNT:
            raise TransientError(
                f"The model {invocation.model} did not finish its turn in {continuation_count + 1} runs. {message}"
            )
        await invocation.write_entry("notice", f"{message} Running {invocation.target} again.")
        continuation = CONTINUATION_PROMPTS[reason]
        next_prompt = continuation if self._session.id else f"{prompt}\n\n{continuation}"
        return await self._run_program(next_prompt, continuation_count + 1)

    def _build_exit_error(self, result: CommandResult, recorder: ProgramOutputRecorder) -> Exception:
        invocation = self._invocation
        if result.has_timed_out:
            return invocation.usage_limiter.build_time_budget_error()
        detail = truncate_middle(invocation.redact_secrets(recorder.error_message or result.output).strip(), 1000)
        if result.exit_code == _COMMAND_NOT_FOUND_EXIT_CODE:
            return AgentError(
                f"The program for the target {invocation.target} is not in the sandbox. Install it in `setup` or in "
                f"the image, or have the operator add its directory to KIT_SANDBOX_MOUNTS. {detail}"
            )
        return AgentError(f"The target {invocation.target} failed with exit code {result.exit_code}: {detail}")

    def _select_protocol(self, server: ProgramServer) -> ModelProtocol:
        """Return the model's API protocol. Raise AgentError if the program does not support it."""
        protocol: ModelProtocol = "chat"
        if "messages" in server.gateway.endpoints:
            protocol = "messages"
        elif isinstance(self._model, OpenAIResponsesModel):
            protocol = "responses"
        if protocol not in self._program.protocols:
            raise AgentError(
                f"The target {self._invocation.target} supports only {_PROTOCOL_NAMES[self._program.protocols[0]]} "
                f"API, so it cannot use {self._invocation.model}."
            )
        return protocol

    def _format_tool_guide(self) -> str:
        if not self._invocation.tools:
            return ""
        lines = ["Unless you have them already, call these tools in a shell: kit-tool NAME 'JSON'"]
        for tool in self._invocation.tools:
            lines.append(f"- {tool.name}: {tool.description} Arguments: {json.dumps(dict(tool.schema))}")
        return "\n".join(lines)

    def _build_launch_options(self, base_url: str, server: ProgramServer, prompt: str) -> LaunchOptions:
        invocation = self._invocation
        return LaunchOptions(
            session_directory=self._session.directory,
            base_url=base_url,
            token=server.token,
            provider=invocation.model.partition("/")[0],
            model=split_model_name(invocation.model)[1],
            protocol=self._select_protocol(server),
            context_window=self._model.context_window or DEFAULT_CONTEXT_WINDOW_TOKENS,
            effort=invocation.effort,
            system_prompt=invocation.redact_secrets(invocation.system_prompt),
            prompt=invocation.redact_secrets(prompt),
            session_id=self._session.id,
            tool_guide=self._format_tool_guide(),
        )

    async def _install_kit_tool(self, options: LaunchOptions) -> None:
        """Write the `kit-tool` command to the `bin` subdirectory of the session directory."""
        sandbox, directory = self._invocation.sandbox, self._session.directory
        # The script contains the address and the token, since some programs give their shell an empty environment.
        address = options.base_url.partition("//")[2]
        command_line = shlex.join([*sandbox.python_argv, f"{directory}/kit_tool.py", address, options.token])
        script = f'#!/bin/sh\nexec {command_line} "$@"\n'
        await sandbox.write_file(f"{directory}/bin/kit-tool", script.encode(), is_executable=True)
        source = files("kit_worker.guest").joinpath("kit_tool.py").read_text()
        await sandbox.write_file(f"{directory}/kit_tool.py", source.encode())

    async def _run_process(
        self, options: LaunchOptions, server: ProgramServer, recorder: ProgramOutputRecorder
    ) -> CommandResult | None:
        """Run the program's process to its exit. If `server` has a fatal error first, kill it and return None."""
        sandbox, directory = self._invocation.sandbox, self._session.directory
        command = self._program.build_command(options)
        await self._install_kit_tool(options)
        for path, content in command.files.items():
            await sandbox.write_file(f"{directory}/{path}", content.encode())
        env = {
            "PATH": f"{directory}/bin:{sandbox.env['PATH']}",
            "NO_COLOR": "1",
            "ANTHROPIC_BASE_URL": options.base_url,
            "OPENAI_BASE_URL": f"{options.base_url}/v1",
            **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "KIT_AGENT_TOKEN"), options.token),
            **command.env,
        }
        timeout_seconds = self._invocation.usage_limiter.get_remaining_seconds()
        process_task = asyncio.create_task(
            sandbox.run_command(
                command.argv, env=env, stdin=command.stdin.encode(), timeout=timeout_seconds, on_line=recorder.add_line
            )
        )
        stop_task = asyncio.create_task(server.stopped_event.wait())
        try:
            await asyncio.wait([process_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
            return process_task.result() if process_task.done() else None
        finally:
            process_task.cancel()
            stop_task.cancel()
            await asyncio.wait([process_task, stop_task])

    async def _flush_periodically(self, recorder: ProgramOutputRecorder) -> None:
        while True:
            await asyncio.sleep(_FLUSH_INTERVAL_SECONDS)
            await recorder.flush_buffer()

    async def _save_session_periodically(self, server: ProgramServer, recorder: ProgramOutputRecorder) -> None:
        """Save the session when the program completes a step, at most once in `MIN_SAVE_INTERVAL_SECONDS`."""
        while True:
            await server.gateway.step_completed_event.wait()
            await self._save_session(recorder)
            await asyncio.sleep(MIN_SAVE_INTERVAL_SECONDS)
            server.gateway.step_completed_event.clear()

    async def _save_session(self, recorder: ProgramOutputRecorder) -> None:
        if self._invocation.custom_target:
            await self._session.save_files(_CUSTOM_TARGET_SESSION_ID)
        elif session_id := recorder.session_id or self._session.id:
            await self._session.save_files(session_id)
