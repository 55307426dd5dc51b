"""Implements `kit tool check`, which invokes a project tool as a worker does, on a copy of the working tree."""

import asyncio
import json
from pathlib import Path
from typing import Any

from kit_console.inspection.resume import read_json_file
from kit_console.local_run.repository import open_local_checkout
from kit_console.terminal.output import escape_control_characters
from kit_core.domain.diagnostics import format_unknown_name
from kit_core.errors import KitError
from kit_worker.agent.interface import ToolError
from kit_worker.agent.tools.project_tools import invoke_project_tool
from kit_worker.verification.command_results import format_command_result


def run_tool_check_command(name: str, fixture: Path | None, repository: Path) -> None:
    try:
        output = asyncio.run(_invoke_tool(name, read_json_file(fixture) if fixture else {}, repository))
    except ToolError as error:
        raise KitError(escape_control_characters(str(error).strip())) from None
    print(json.dumps(output, indent=2))


async def _invoke_tool(name: str, tool_input: Any, repository: Path) -> Any:
    async with open_local_checkout(repository, should_include_working_tree=True) as local_checkout:
        tools, checkout = local_checkout.definitions.config.tools, local_checkout.checkout
        if name not in tools:
            raise KitError(format_unknown_name("tool", name, tools))
        await checkout.wait_until_ready()
        if checkout.setup_result and not checkout.setup_result.is_success:
            raise ToolError(format_command_result("The project's `setup`", checkout.setup_result))
        return await invoke_project_tool(name, tools[name], tool_input, checkout.sandbox)
