"""Validates a program's model request: it must name the job's model, and must not make the provider use the network."""

from collections.abc import Iterator
from typing import Any

type JsonObject = dict[str, Any]

# Any other type of tool runs at the provider, which would bypass the sandbox's allow-list and the usage limiter.
_CLIENT_TOOL_TYPE_PREFIXES = (
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "bash_",
    "text_editor_",
    "memory_",
)
# These fields select other models or hosts, or start work that continues unmetered after the response.
_FORBIDDEN_FIELDS = ("models", "fallbacks", "mcp_servers", "container", "plugins", "web_search_options", "background")
_CONTENT_FIELDS = ("messages", "input", "content", "output", "source", "image_url", "file")
_URL_FIELDS = ("url", "image_url", "file_url")


def _iter_content_objects(body: JsonObject) -> Iterator[JsonObject]:
    """Yield `body` and every object that is nested in it under `_CONTENT_FIELDS`."""
    stack: list[Any] = [body]
    while stack:
        value = stack.pop()
        if isinstance(value, list):
            stack += value
        elif isinstance(value, dict):
            yield value
            if value.get("type") != "tool_use":  # its `input` holds a tool's arguments, which may be anything
                stack += [value[key] for key in _CONTENT_FIELDS if key in value]


def _is_client_tool(tool: object) -> bool:
    """Return True if `tool` defines a tool that the program executes, not the provider."""
    if not isinstance(tool, dict):
        return False
    tool_type = str(tool.get("type") or "custom")
    if tool_type == "tool_search":
        return tool.get("execution") == "client"
    return tool_type.startswith(_CLIENT_TOOL_TYPE_PREFIXES)


def find_request_violation(body: JsonObject, allowed_model_names: tuple[str, ...]) -> str | None:
    """Return the reason to reject the request `body`, or None if it is allowed."""
    if body.get("model") not in allowed_model_names:
        return f"This job may use only the model {allowed_model_names[0]}."
    for field in _FORBIDDEN_FIELDS:
        if body.get(field) not in (None, False, []):
            return f"The field {field} is not allowed."
    for content in _iter_content_objects(body):
        tools = content.get("tools") or []
        if not all(map(_is_client_tool, tools if isinstance(tools, list) else [tools])):
            return "A tool that runs at the provider, such as web search, is not allowed."
        urls = (content.get(key) for key in _URL_FIELDS)
        if any(isinstance(url, str) and not url.startswith("data:") for url in urls):
            return "The provider may not fetch a URL. Send the content itself."
    return None
