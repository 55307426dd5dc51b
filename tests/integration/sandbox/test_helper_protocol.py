"""The worker's side of the protocol, against a fake helper that sends invalid frames over a socket pair."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from kit_worker.async_tasks import run_in_background
from kit_worker.guest.helper import CHUNK_BYTES, CLOSE, CREDIT, DATA, END, HEADER, MAX_CONNECTION_COUNT, OPEN, PING
from kit_worker.sandbox.interface import SandboxError
from kit_worker.sandbox.multiplexer import ChannelMultiplexer
from kit_worker.sandbox.remote import RemoteSandbox


def encode_frame(frame_type, channel_id, payload=b""):
    return HEADER.pack(frame_type, channel_id, len(payload)) + payload


@asynccontextmanager
async def connect_to_fake_helper(helper_output, heartbeat_timeout_seconds=600):
    """Yield a multiplexer and a sandbox whose helper sends `helper_output`. The first request has channel ID 1."""
    worker_socket, helper_socket = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=worker_socket)
    _, helper_writer = await asyncio.open_connection(sock=helper_socket)
    multiplexer = ChannelMultiplexer(SimpleNamespace(reader=reader, writer=writer), heartbeat_timeout_seconds)
    with closing(writer), closing(helper_writer):
        async with run_in_background(multiplexer.read_frames(), multiplexer.send_pings()):
            helper_writer.write(helper_output)
            yield multiplexer, RemoteSandbox(multiplexer, memory_mb=1, max_process_count=1)


@pytest.mark.parametrize(
    "helper_output",
    [
        pytest.param(HEADER.pack(DATA, 1, 1 << 31), id="oversized-frame"),
        pytest.param(encode_frame(DATA, 1, bytes(CHUNK_BYTES)) * 20, id="window-exceeded"),
        pytest.param(encode_frame(DATA, 1) * 5000, id="too-many-empty-frames"),
        pytest.param(encode_frame(CREDIT, 1, b"999"), id="excess-credit"),
        pytest.param(encode_frame(END, 1) * 2, id="duplicate-end"),
        pytest.param(encode_frame(OPEN, 1, b"1"), id="channel-id-in-use"),
        pytest.param(encode_frame(99, 1), id="unknown-frame-type"),
        pytest.param(encode_frame(PING, 0) * 100_001, id="too-many-idle-frames"),
    ],
)
async def test_protocol_violation_stops_the_sandbox(helper_output):
    async with connect_to_fake_helper(helper_output) as (multiplexer, sandbox):
        with multiplexer.open_channel("read") as channel:
            await channel.closed_event.wait()
        with pytest.raises(SandboxError, match="violated the protocol"):
            await sandbox.run_command("true")


@pytest.mark.parametrize(
    "reply", [b"", b"[]", b'{"exit_code": "no"}', b"[" * 50_000], ids=["empty", "array", "wrong-type", "deeply-nested"]
)
async def test_invalid_reply_raises_sandbox_error(reply):
    async with connect_to_fake_helper(encode_frame(CLOSE, 1, reply)) as (_, sandbox):
        with pytest.raises(SandboxError, match="invalid reply"):
            await sandbox.run_command("true")


async def test_worker_enforces_size_limits_that_the_helper_ignores():
    helper_output = encode_frame(DATA, 1, b"x" * CHUNK_BYTES) * 4 + encode_frame(CLOSE, 1, b"{}")
    async with connect_to_fake_helper(helper_output) as (_, sandbox):
        result = await sandbox.run_command("true", max_output_bytes=100)
        assert len(result.output) < 300
        assert not result.is_success
    async with connect_to_fake_helper(helper_output) as (_, sandbox):
        with pytest.raises(OSError, match="larger than 100"):
            await sandbox.read_file("file", max_bytes=100)


async def test_connection_count_is_limited():
    open_frames = b"".join(encode_frame(OPEN, channel_id, b"1") for channel_id in range(2, 2000, 2))
    accepted_channels = []
    async with connect_to_fake_helper(open_frames + encode_frame(CLOSE, 1)) as (multiplexer, _):
        with multiplexer.open_channel("listen") as listener:
            listener.on_connection = accepted_channels.append
            await listener.closed_event.wait()
    assert len(accepted_channels) == 2 * MAX_CONNECTION_COUNT


async def test_heartbeat_timeout_stops_the_sandbox():
    async with connect_to_fake_helper(b"", heartbeat_timeout_seconds=0.05) as (_, sandbox):
        with pytest.raises(SandboxError, match="no longer responds"):
            await sandbox.read_file("file")
