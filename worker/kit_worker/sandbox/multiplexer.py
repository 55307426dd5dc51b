"""Multiplexes flow-controlled channels over the stream to the helper. `guest/helper.py` defines the protocol.

The helper is untrusted. Whatever it sends, the worker buffers at most one window per channel, accepts a bounded number
of connections, and yields to the event loop after each frame. A protocol violation terminates the sandbox.
"""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kit_worker.guest.helper import (
    CHUNK_BYTES,
    CLOSE,
    CREDIT,
    DATA,
    END,
    HEADER,
    MAX_CONNECTION_COUNT,
    OPEN,
    PING,
    STDERR,
    WINDOW_BYTES,
    compute_frame_cost,
    count_connections,
    is_connection_id,
)
from kit_worker.sandbox.interface import HelperStream, SandboxError

_PINGS_PER_TIMEOUT = 6
_MAX_IDLE_FRAME_COUNT = 100_000  # between two pings; a frame is idle if it is not delivered to an open channel


class Chunk(NamedTuple):
    frame_type: int  # DATA or STDERR
    data: bytes


class MultiplexedChannel:
    """One request to the helper, or one TCP connection that the helper accepted."""

    def __init__(self, multiplexer: ChannelMultiplexer, channel_id: int) -> None:
        self._multiplexer = multiplexer
        self._receive_queue: asyncio.Queue[Chunk | None] = asyncio.Queue()  # None marks EOF
        self._buffered_bytes = 0
        self._send_credit_bytes = WINDOW_BYTES
        self._send_wakeup = asyncio.Event()
        self._has_received_eof = False
        self.channel_id = channel_id
        self.closed_event = asyncio.Event()
        self.reply = b""  # the payload of the helper's CLOSE frame
        self.on_connection: Callable[[MultiplexedChannel], None] | None = None  # set on a `listen` request's channel

    @property
    def is_closed(self) -> bool:
        return self.closed_event.is_set()

    def handle_frame(self, frame_type: int, payload: bytes) -> None:
        """Apply a frame from the helper. Raises ValueError if the protocol does not allow it in the current state."""
        if frame_type in (DATA, STDERR) and not self._has_received_eof and self._buffered_bytes < WINDOW_BYTES:
            self._buffered_bytes += compute_frame_cost(len(payload))
            self._receive_queue.put_nowait(Chunk(frame_type, payload))
        elif frame_type == CREDIT and 0 < int(payload) <= WINDOW_BYTES - self._send_credit_bytes:
            self._send_credit_bytes += int(payload)
            self._send_wakeup.set()
        elif frame_type == END and not self._has_received_eof:
            self._enqueue_eof()
        elif frame_type == CLOSE:
            self.reply = payload
            self.set_closed()
        else:
            raise ValueError(f"unexpected frame of type {frame_type} on channel {self.channel_id}")

    def _enqueue_eof(self) -> None:
        self._has_received_eof = True
        self._receive_queue.put_nowait(None)

    def set_closed(self) -> None:
        """Mark the channel as closed and wake its sender and receiver, without notifying the helper."""
        self.closed_event.set()
        self._send_wakeup.set()
        self._enqueue_eof()

    async def receive_chunk(self) -> Chunk | None:
        """Return the next chunk, or None at EOF. Raises SandboxError if the stream failed before the helper replied."""
        chunk = await self._receive_queue.get()
        if chunk is None:
            if not self.reply:
                self._multiplexer.raise_if_failed()
            return None
        cost_bytes = compute_frame_cost(len(chunk.data))
        self._buffered_bytes -= cost_bytes
        if not self.is_closed:
            await self._multiplexer.send_frame(CREDIT, self.channel_id, b"%d" % cost_bytes)
        return chunk

    async def send_data(self, data: bytes, *, should_end: bool = False) -> None:
        """Send `data` as credit allows, followed by EOF if `should_end`.

        If the channel closes first, the rest is discarded, and `receive_chunk` or `reply` reports the reason.
        """
        for offset in range(0, len(data), CHUNK_BYTES):
            while self._send_credit_bytes <= 0 and not self.is_closed:
                self._send_wakeup.clear()
                await self._send_wakeup.wait()
            if self.is_closed:
                return
            payload = data[offset : offset + CHUNK_BYTES]
            self._send_credit_bytes -= compute_frame_cost(len(payload))
            await self._multiplexer.send_frame(DATA, self.channel_id, payload)
        if should_end and not self.is_closed:
            await self._multiplexer.send_frame(END, self.channel_id)

    def close(self) -> None:
        """Unregister the channel, and tell the helper to cancel it if it is still open."""
        self._multiplexer.channels.pop(self.channel_id, None)
        if not self.is_closed:
            self.set_closed()
            self._multiplexer.enqueue_frame(CLOSE, self.channel_id)


class ChannelMultiplexer:
    """The worker's end of `stream`. The caller runs `read_frames` and `send_pings` as background tasks."""

    def __init__(self, stream: HelperStream, heartbeat_timeout_seconds: float) -> None:
        self._stream = stream
        self._heartbeat_timeout_seconds = heartbeat_timeout_seconds
        self._request_ids = itertools.count(1, 2)  # The helper uses the even IDs, for connections.
        self._failure_reason: str | None = None
        self._unanswered_ping_count = 0
        self._idle_frame_count = 0
        self.channels: dict[int, MultiplexedChannel] = {}

    def raise_if_failed(self) -> None:
        if self._failure_reason:
            raise SandboxError(f"The sandbox stopped: {self._failure_reason}")

    def abort_stream(self, reason: str) -> None:
        """Close the stream and every channel. Later requests fail with the `reason` of the first call."""
        self._failure_reason = self._failure_reason or reason
        for channel in self.channels.values():
            channel.set_closed()
        if not self._stream.writer.is_closing():
            self._stream.writer.transport.abort()

    def enqueue_frame(self, frame_type: int, channel_id: int, payload: bytes = b"") -> None:
        """Append a frame to the stream's write buffer without waiting."""
        if not self._stream.writer.is_closing():
            self._stream.writer.write(HEADER.pack(frame_type, channel_id, len(payload)) + payload)

    async def send_frame(self, frame_type: int, channel_id: int, payload: bytes = b"") -> None:
        """Queue a frame, and wait until the write buffer has drained."""
        self.enqueue_frame(frame_type, channel_id, payload)
        with suppress(OSError):  # `read_frames` detects and reports a broken stream.
            await self._stream.writer.drain()

    @contextmanager
    def open_channel(self, operation: str, **arguments: object) -> Iterator[MultiplexedChannel]:
        """Request `operation` with `arguments` on a new channel. Exiting cancels the request if it is unfinished."""
        self.raise_if_failed()
        channel = MultiplexedChannel(self, next(self._request_ids))
        self.enqueue_frame(OPEN, channel.channel_id, json.dumps({"do": operation, **arguments}).encode())
        self.channels[channel.channel_id] = channel
        try:
            yield channel
        finally:
            channel.close()

    async def read_frames(self) -> None:
        """Dispatch incoming frames until EOF or a protocol violation, then abort the stream."""
        reader = self._stream.reader
        try:
            while not self._failure_reason:
                frame_type, channel_id, length = HEADER.unpack(await reader.readexactly(HEADER.size))
                if length > CHUNK_BYTES:
                    raise ValueError(f"a payload of {length} bytes exceeds {CHUNK_BYTES}")
                payload = await reader.readexactly(length)
                self._unanswered_ping_count = 0
                await self._dispatch_frame(frame_type, channel_id, payload)
                await asyncio.sleep(0)
        except asyncio.IncompleteReadError, OSError:
            self.abort_stream(await self._stream.get_exit_reason())
        except ValueError:
            self.abort_stream("its helper violated the protocol")

    async def _dispatch_frame(self, frame_type: int, channel_id: int, payload: bytes) -> None:
        channel = self.channels.get(channel_id)
        if frame_type != OPEN and channel and not channel.is_closed:
            channel.handle_frame(frame_type, payload)
            return
        self._idle_frame_count += 1
        if self._idle_frame_count > _MAX_IDLE_FRAME_COUNT:
            raise ValueError(f"more than {_MAX_IDLE_FRAME_COUNT} idle frames between two pings")
        if frame_type == OPEN:
            await self._accept_connection(channel_id, listener_id=int(payload))

    async def _accept_connection(self, channel_id: int, listener_id: int) -> None:
        """Pass a new connection to the channel `listener_id`, or close it if there is no listener or no capacity."""
        if not is_connection_id(channel_id) or channel_id in self.channels:
            raise ValueError(f"channel {channel_id} is reserved or already open")
        listener = self.channels.get(listener_id)
        # The limit is twice the helper's, because a handler can briefly outlive its connection.
        if listener and listener.on_connection and count_connections(self.channels) < 2 * MAX_CONNECTION_COUNT:
            channel = self.channels[channel_id] = MultiplexedChannel(self, channel_id)
            listener.on_connection(channel)
        else:
            await self.send_frame(CLOSE, channel_id)

    async def send_pings(self) -> None:
        """Ping the helper periodically, and abort the stream after about two heartbeat timeouts without any frame.

        Unanswered pings are counted, not timed, so that a stall of the worker process is not attributed to the helper.
        """
        while self._unanswered_ping_count <= 2 * _PINGS_PER_TIMEOUT:
            await asyncio.sleep(self._heartbeat_timeout_seconds / _PINGS_PER_TIMEOUT)
            self._unanswered_ping_count += 1
            self._idle_frame_count = 0
            self.enqueue_frame(PING, 0)
        self.abort_stream("its helper no longer responds")
