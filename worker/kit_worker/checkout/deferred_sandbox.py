"""A proxy for a sandbox that is still starting, so that the first model request need not wait for it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from kit_worker.sandbox.interface import CommandResult, ConnectionHandler
from kit_worker.sandbox.remote import RemoteSandbox


class DeferredSandbox:
    """Implements `Sandbox` by forwarding each call to the sandbox that `use_sandbox` yields once it has started.

    `env`, `command_prefix` and `python_argv` are complete only after a call has returned.
    """

    def __init__(self, use_sandbox: Callable[[], AbstractAsyncContextManager[RemoteSandbox]]) -> None:
        self._use_sandbox = use_sandbox
        self.env: dict[str, str] = {}
        self.command_prefix: list[str] = []
        self.python_argv: list[str] = []

    def attach_sandbox(self, sandbox: RemoteSandbox) -> None:
        """Share the attributes of the started `sandbox`, keeping the variables that were set on this proxy."""
        sandbox.env.update(self.env)
        self.env = sandbox.env
        self.command_prefix = sandbox.command_prefix
        self.python_argv = sandbox.python_argv

    async def run_command(self, command: str | Sequence[str], **options: Any) -> CommandResult:
        async with self._use_sandbox() as sandbox:
            return await sandbox.run_command(command, **options)

    async def read_file(self, path: str, **options: Any) -> bytes:
        async with self._use_sandbox() as sandbox:
            return await sandbox.read_file(path, **options)

    async def write_file(self, path: str, data: bytes, **options: Any) -> None:
        async with self._use_sandbox() as sandbox:
            await sandbox.write_file(path, data, **options)

    @asynccontextmanager
    async def expose_port(self, handler: ConnectionHandler, **options: Any) -> AsyncIterator[int]:
        async with self._use_sandbox() as sandbox, sandbox.expose_port(handler, **options) as port:
            yield port
