"""The location and tool names of the real agent programs."""

from pathlib import Path

from kit_simulator.model import call_tool

PROGRAMS_DIRECTORY = Path(__file__).parents[2] / ".tools/programs"


def call_program_shell(conversation, command):
    """Return a reply that runs `command` with the shell tool of the program that sent `conversation`."""
    if "exec_command" in conversation.tools:
        return call_tool("exec_command", cmd=command)
    name = next(tool for tool in conversation.tools if tool.lower() == "bash")
    return call_tool(name, command=command, description="Run it")
