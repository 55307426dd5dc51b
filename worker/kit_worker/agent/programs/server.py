"""The HTTP server for an agent program: serves the model gateway, and the worker's tools over MCP and plain HTTP.

The token is valid for one run of the program, and the port is reachable only inside that program's sandbox.
"""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from pydantic_ai.models import Model
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from kit_worker.agent.gateway.proxy import ModelGateway, build_error_response
from kit_worker.agent.interface import AgentInvocation
from kit_worker.agent.tools.calls import ToolResult, execute_tool_call, parse_json_object
from kit_worker.async_tasks import run_in_background
from kit_worker.sandbox import http

MAX_REQUEST_BYTES = 32 << 20  # the limit of Anthropic's API
MAX_CONCURRENT_REQUEST_COUNT = 16  # bounds the memory that a program can make the worker use


class ProgramServer:
    """An ASGI application. After a fatal error it sets `error` and `stopped_event`, and the program must be killed."""

    def __init__(self, invocation: AgentInvocation, model: Model, model_timeout_seconds: float) -> None:
        self._invocation = invocation
        self.token = "kit-" + secrets.token_hex(24)
        self.error: Exception | None = None
        self.stopped_event = asyncio.Event()
        self.gateway = ModelGateway(invocation, model, model_timeout_seconds, self._record_fatal_error)
        self._tool_call_lock = asyncio.Lock()
        self._request_semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUEST_COUNT)
        mcp_server: Server[Any] = Server("kit", on_list_tools=self._handle_mcp_list, on_call_tool=self._handle_mcp_call)
        self._mcp_manager = StreamableHTTPSessionManager(mcp_server, json_response=True, stateless=True)
        routes = [
            Route("/v1/{endpoint:path}", self.gateway.handle_request, methods=["POST"]),
            Route("/mcp", StreamableHTTPASGIApp(self._mcp_manager), methods=["POST"]),
            Route("/tools", self._handle_http_list),
            Route("/tools/{name}", self._handle_http_call, methods=["POST"]),
        ]
        self._app = Starlette(routes=routes)

    @asynccontextmanager
    async def start_server(self) -> AsyncIterator[str]:
        """Serve for the duration of the block, and yield the base URL that is valid inside the sandbox."""
        mcp_started_event = asyncio.Event()

        # This needs its own task, since the manager's task group would wrap our exceptions in an ExceptionGroup.
        async def run_mcp_manager() -> None:
            async with self._mcp_manager.run():
                mcp_started_event.set()
                await asyncio.Future()

        async with (
            self.gateway,
            run_in_background(run_mcp_manager()),
            http.serve_asgi_app(self._invocation.sandbox, self, max_body_bytes=MAX_REQUEST_BYTES) as base_url,
        ):
            await mcp_started_event.wait()
            yield base_url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._has_valid_token(Headers(scope=scope)):
            await build_error_response(401, "The key is not this job's.")(scope, receive, send)
            return
        async with self._request_semaphore:
            await self._app(scope, receive, send)

    def _has_valid_token(self, headers: Headers) -> bool:
        tokens = (headers.get("x-api-key", ""), headers.get("authorization", "").removeprefix("Bearer "))
        return any(hmac.compare_digest(token.encode(), self.token.encode()) for token in tokens)

    def _record_fatal_error(self, error: Exception) -> None:
        self.error = self.error or error
        self.stopped_event.set()

    async def _call_tool(self, name: str, arguments: Mapping[str, Any] | None) -> ToolResult:
        """Execute one call at a time. Any exception other than ToolError ends the turn."""
        async with self._tool_call_lock:
            try:
                if not self.error:
                    return await execute_tool_call(self._invocation, self._invocation.tools, name, arguments)
            except Exception as error:
                self._record_fatal_error(error)
        return ToolResult("This turn has ended.", is_error=True)

    def _list_tool_definitions(self) -> list[dict[str, Any]]:
        return [
            {"name": tool.name, "description": tool.description, "inputSchema": {**tool.schema}}
            for tool in self._invocation.tools
        ]

    async def _handle_http_list(self, _request: Request) -> Response:
        return JSONResponse(self._list_tool_definitions())

    async def _handle_http_call(self, request: Request) -> Response:
        result = await self._call_tool(request.path_params["name"], parse_json_object(await request.body()))
        return PlainTextResponse(result.text, 422 if result.is_error else 200)

    async def _handle_mcp_list(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[types.Tool.model_validate(tool) for tool in self._list_tool_definitions()])

    async def _handle_mcp_call(self, _context: object, request: types.CallToolRequestParams) -> types.CallToolResult:
        result = await self._call_tool(request.name, request.arguments or {})
        content = types.TextContent(type="text", text=result.text)
        return types.CallToolResult(content=[content], is_error=result.is_error)
