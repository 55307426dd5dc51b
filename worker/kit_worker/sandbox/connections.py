"""Relays bytes between streams and channels, and propagates back-pressure and half-closes in both directions."""

import asyncio
import socket
from contextlib import closing, suppress

import structlog

from kit_worker.async_tasks import run_in_background
from kit_worker.guest.helper import CHUNK_BYTES
from kit_worker.sandbox.interface import ConnectionHandler, SandboxError
from kit_worker.sandbox.multiplexer import MultiplexedChannel

log = structlog.get_logger()

type StreamPair = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_HANDLER_GRACE_SECONDS = 5


async def copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy `reader` to `writer` until EOF or a connection error, then half-close `writer`."""
    with suppress(OSError):
        while data := await reader.read(CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        if writer.can_write_eof() and not writer.is_closing():
            writer.write_eof()


async def relay_streams(client: StreamPair, server: StreamPair) -> None:
    """Copy in both directions until `server` sends EOF, then close `server`."""
    client_reader, client_writer = client
    server_reader, server_writer = server
    with closing(server_writer):
        async with run_in_background(copy_stream(client_reader, server_writer)):
            await copy_stream(server_reader, client_writer)


async def serve_channel(channel: MultiplexedChannel, handler: ConnectionHandler) -> None:
    """Run `handler` for the sandbox's connection on `channel`, which a socket pair adapts to asyncio streams."""
    relay_socket, handler_socket = socket.socketpair()
    relay, run_handler = _relay_channel(channel, relay_socket), _run_handler(handler, handler_socket)
    async with run_in_background(relay, run_handler) as (_, handler_task):
        await channel.closed_event.wait()
        # The client has disconnected, but the handler may not have read its last bytes yet.
        await asyncio.wait([handler_task], timeout=_HANDLER_GRACE_SECONDS)


async def _relay_channel(channel: MultiplexedChannel, relay_socket: socket.socket) -> None:
    """Copy between `channel` and `relay_socket` in both directions until `channel` is closed."""
    reader, writer = await asyncio.open_connection(sock=relay_socket)
    with closing(writer):
        async with run_in_background(_copy_channel(channel, writer)):
            with suppress(OSError):
                while data := await reader.read(CHUNK_BYTES):
                    await channel.send_data(data)
            await channel.send_data(b"", should_end=True)
            await channel.closed_event.wait()


async def _copy_channel(channel: MultiplexedChannel, writer: asyncio.StreamWriter) -> None:
    """Copy `channel` to `writer`, then half-close `writer`. If `writer` closes first, discard the remaining data."""
    with suppress(OSError, SandboxError):
        while chunk := await channel.receive_chunk():
            if not writer.is_closing():
                writer.write(chunk.data)
                with suppress(OSError):
                    await writer.drain()
    with suppress(OSError):
        if not writer.is_closing():
            writer.write_eof()


async def _run_handler(handler: ConnectionHandler, handler_socket: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=handler_socket)
    with closing(writer):
        try:
            await handler(reader, writer)
        except OSError, asyncio.IncompleteReadError:
            pass
        except Exception:
            log.exception("sandbox connection handler failed")
