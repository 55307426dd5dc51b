"""Runs a project's tools, as stages and for agents, and keeps a tool that `writes` from running twice.

A call of such a tool is recorded as an effect step. Its state is "started" while the tool runs, "done" after it
succeeds, "again" if it may be retried, and "uncertain" until a user reports whether an interrupted call took effect.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from kit_core.text.markdown import truncate_middle
from kit_worker.agent.interface import AgentTool, ToolError
from kit_worker.agent.tools.project_tools import ToolTimeoutError, invoke_project_tool
from kit_worker.flows.context import FlowContext, UncertainEffectError
from kit_worker.flows.models import FlowProgress, StepResult

_MAX_STAGE_TEXT_LENGTH = 8000
_MAX_AGENT_RESULT_LENGTH = 30_000


async def _record_uncertain_effect(tool_name: str, context: FlowContext, effect_key: str) -> UncertainEffectError:
    """Record the step `effect_key` as uncertain, and return the error to raise."""
    await context.step_log.record_step(effect_key, "uncertain", kind="effect")
    return UncertainEffectError(f"a person to say whether the tool {tool_name} took effect before it was interrupted")


async def raise_on_uncertain_effect(context: FlowContext, step_key: str) -> None:
    """Raise UncertainEffectError if the step `step_key` has an interrupted tool call.

    A resumed agent might repeat that call with different arguments, which would not be recognized as a duplicate.
    """
    prefix = f"{step_key}/"
    for key in context.step_log.list_step_keys():
        if key.startswith(prefix) and (step := context.step_log.get_step(key)) and step[0] in ("started", "uncertain"):
            tool_name = key.removeprefix(prefix).partition(":")[0]
            raise await _record_uncertain_effect(tool_name, context, key)


async def _call_tool(tool_name: str, tool_input: Any, context: FlowContext, effect_key: str) -> Any:
    """Return the tool's output. For a tool that `writes`, reuse the output that is recorded under `effect_key`."""
    tool = context.definitions.config.tools.get(tool_name)
    if tool is None:
        raise ToolError(f"The project no longer has the tool {tool_name}.")
    await context.checkout.wait_until_ready()
    if not tool.writes:
        return await invoke_project_tool(tool_name, tool, tool_input, context.checkout.sandbox)
    state, output = context.step_log.get_step(effect_key) or ("again", None)
    if state == "done":
        return output
    if state != "again":
        raise await _record_uncertain_effect(tool_name, context, effect_key)
    await context.step_log.record_step(effect_key, "started", kind="effect")
    try:
        output = await invoke_project_tool(tool_name, tool, tool_input, context.checkout.sandbox)
    except ToolTimeoutError:
        raise await _record_uncertain_effect(tool_name, context, effect_key) from None
    except ToolError:
        await context.step_log.record_step(effect_key, "again", kind="effect")
        raise
    await context.step_log.record_step(effect_key, "done", output, kind="effect")
    return output


async def run_project_tool_stage(
    tool_name: str, progress: FlowProgress, context: FlowContext, step_key: str
) -> StepResult:
    """Call the tool with the output of the previous tool stage, or else with the run's input."""
    tool_input = {} if progress.output is None else progress.output
    try:
        output = await _call_tool(tool_name, tool_input, context, f"{step_key}/{tool_name}")
    except ToolError as error:
        return StepResult().copy_with_failure(str(error))
    text = json.dumps(output)
    await context.transcript_writer.write_entry(step_key, "output", text, {"command": tool_name})
    return StepResult(output=output, text=truncate_middle(text, _MAX_STAGE_TEXT_LENGTH))


def build_project_tools(context: FlowContext, step_key: str) -> list[AgentTool]:
    """Return the project's tools for the agent of the step `step_key`. Calls with equal arguments are one effect."""

    async def handle_call(tool_name: str, arguments: Mapping[str, Any]) -> str:
        digest = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:12]
        output = await _call_tool(tool_name, arguments, context, f"{step_key}/{tool_name}:{digest}")
        return truncate_middle(json.dumps(output), _MAX_AGENT_RESULT_LENGTH)

    tools = context.definitions.config.tools
    return [AgentTool(name, tool.description, tool.input, partial(handle_call, name)) for name, tool in tools.items()]
