"""Adapts the WebSocket of a pod exec to a `HelperStream`.

Each direction reads its next chunk only after the previous one was accepted, so a slow reader applies back-pressure to
the sender and the worker's buffers stay bounded.
"""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from kit_core.errors import KitError
from kit_worker.guest.helper import CHUNK_BYTES
from kit_worker.guest.pod_runtime import EXIT_REASON_PREFIX
from kit_worker.sandbox.backends.kubernetes import manifests, pods
from kit_worker.sandbox.backends.kubernetes.api import KubernetesObject, NamespaceClient
from kit_worker.sandbox.backends.kubernetes.pod_status import get_pod_failure_reason

# In the exec protocol, the first byte of a WebSocket message identifies its stream.
_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = b"\x00", b"\x01", b"\x02", b"\x03", b"\xff"
_STDERR_TAIL_BYTES = 2000
_STATUS_DELAY_SECONDS = 15  # The kubelet reports a container's termination some time after its streams have closed.
_EXIT_TIMEOUT_SECONDS = 10


class PodStream:
    """The `HelperStream` of an exec in `pod`. It also records the exec's stderr and final status."""

    def __init__(
        self,
        namespace: NamespaceClient,
        pod: KubernetesObject,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.reader = reader
        self.writer = writer
        self._namespace = namespace
        self._pod = pod
        self._stderr_tail = b""
        self._exec_status: KubernetesObject = {}

    @property
    def has_exited_cleanly(self) -> bool:
        """Whether the exec exited with 0, which confirms that every command in the pod has been killed."""
        return self._exec_status.get("status") == "Success"

    async def get_exit_reason(self) -> str:
        """Return the reason from `pod_runtime.py`, or else from the pod's status, stderr or the exec's status."""
        stderr = self._stderr_tail.decode(errors="replace").strip()
        if EXIT_REASON_PREFIX in stderr:
            return stderr.rpartition(EXIT_REASON_PREFIX)[2]
        with suppress(KitError):
            async for _ in pods.poll_with_backoff(0 if self.has_exited_cleanly else _STATUS_DELAY_SECONDS):
                if failure_reason := get_pod_failure_reason(await pods.refresh_pod(self._namespace, self._pod)):
                    return failure_reason
        return stderr or str(self._exec_status.get("message", "the connection to its pod ended"))

    async def receive_output(
        self, websocket: aiohttp.ClientWebSocketResponse, stdout_writer: asyncio.StreamWriter
    ) -> None:
        """Copy stdout from `websocket` to `stdout_writer`, and record stderr, until the final status arrives."""
        try:
            async for message in websocket:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    break
                stream_id, data = message.data[:1], message.data[1:]
                if stream_id == _STDOUT and not stdout_writer.is_closing():
                    with suppress(ConnectionError):  # The reader has closed, but the status must still be received.
                        stdout_writer.write(data)
                        await stdout_writer.drain()
                elif stream_id == _STDERR:
                    self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
                elif stream_id == _STATUS and data:
                    self._exec_status = json.loads(data)
                    break
        finally:
            stdout_writer.close()


async def _send_stdin(stdin_reader: asyncio.StreamReader, websocket: aiohttp.ClientWebSocketResponse) -> None:
    """Copy `stdin_reader` to the exec's stdin on `websocket`, then close that stdin."""
    with suppress(ConnectionError):
        while data := await stdin_reader.read(CHUNK_BYTES):
            await websocket.send_bytes(_STDIN + data)
    with suppress(ConnectionError):
        await websocket.send_bytes(_CLOSE + _STDIN)


@asynccontextmanager
async def attach_to_pod(namespace: NamespaceClient, pod: KubernetesObject) -> AsyncIterator[PodStream]:
    """Start the helper in `pod`, never in a replacement of the same name. The stream's first byte signals readiness."""
    command = [*manifests.POD_RUNTIME_ARGV, "serve", pod["metadata"]["uid"]]
    async with namespace.execute_command(pod["metadata"]["name"], command) as websocket:
        stream_socket, relay_socket = socket.socketpair()
        stream = PodStream(namespace, pod, *await asyncio.open_connection(sock=stream_socket))
        stdin_reader, stdout_writer = await asyncio.open_connection(sock=relay_socket)
        send_task = asyncio.create_task(_send_stdin(stdin_reader, websocket))
        receive_task = asyncio.create_task(stream.receive_output(websocket, stdout_writer))
        try:
            yield stream
        finally:
            stream.writer.transport.abort()
            try:
                await asyncio.wait([receive_task], timeout=_EXIT_TIMEOUT_SECONDS)
            finally:
                send_task.cancel()
                receive_task.cancel()
                stdout_writer.transport.abort()
