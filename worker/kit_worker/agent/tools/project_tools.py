"""Runs a project's own tool in the sandbox, and validates its input and output."""

import json
from collections.abc import Mapping
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry

from kit_core.domain.config import ProjectTool
from kit_core.text.markdown import truncate_middle
from kit_worker.agent.interface import ToolError
from kit_worker.sandbox.interface import Sandbox

MAX_TOOL_OUTPUT_BYTES = 1_000_000
MAX_TOOL_OUTPUT_DEPTH = 64  # the code that validates, redacts and stores a value is recursive


class ToolTimeoutError(ToolError):
    """The tool timed out. Unlike after a nonzero exit code, its side effect may have happened."""


def find_schema_violation(value: Any, schema: Mapping[str, Any]) -> str | None:
    """Return the JSON path and the message of the most relevant violation of `schema`, or None for a valid `value`."""
    # The empty registry keeps a `$ref` from making the worker fetch a URL.
    error = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value))
    return None if error is None else f"{error.json_path}: {truncate_middle(error.message, 500)}"


def _exceeds_max_depth(value: Any) -> bool:
    nodes = [value]
    for _ in range(MAX_TOOL_OUTPUT_DEPTH):
        children: list[Any] = []
        for node in nodes:
            if isinstance(node, dict | list):
                children += node.values() if isinstance(node, dict) else node
        nodes = children
    return bool(nodes)


async def invoke_project_tool(name: str, tool: ProjectTool, value: Any, sandbox: Sandbox, *, noun: str = "tool") -> Any:
    """Run `tool` with `value` as JSON on stdin, and return the JSON value that it prints. Errors call it a `noun`.

    Raises ToolTimeoutError on a timeout, and ToolError if the tool fails or its input or output is invalid.
    """
    if violation := find_schema_violation(value, tool.input):
        raise ToolError(f"The input of the {noun} {name} does not fit its schema at {violation}")
    stdin = json.dumps(value).encode()
    result = await sandbox.run_command(
        tool.command,
        stdin=stdin,
        timeout=tool.timeout_seconds,
        should_split_stderr=True,
        max_output_bytes=MAX_TOOL_OUTPUT_BYTES,
    )
    output_excerpt = truncate_middle(result.stderr or result.output, 4000)
    if result.has_timed_out:
        raise ToolTimeoutError(f"The {noun} {name} ran out of time.\n{output_excerpt}")
    if not result.is_success:
        raise ToolError(f"The {noun} {name} exited with {result.exit_code}.\n{output_excerpt}")
    try:
        output = json.loads(result.output)
    except (ValueError, RecursionError) as error:
        excerpt = truncate_middle(result.output, 1000)
        raise ToolError(f"The {noun} {name} printed no JSON ({error}).\n{excerpt}") from None
    if _exceeds_max_depth(output):
        raise ToolError(f"The output of the {noun} {name} is nested more than {MAX_TOOL_OUTPUT_DEPTH} levels deep.")
    if violation := find_schema_violation(output, tool.output):
        raise ToolError(f"The output of the {noun} {name} does not fit its schema at {violation}")
    return output
