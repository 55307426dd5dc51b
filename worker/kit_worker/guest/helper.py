"""The helper: the process in every sandbox that runs commands, transfers files and relays connections for the worker.

It runs in users' images and starts once per job, so it is a single file for Python 3.7 and later, with one thread and
few imports. It buffers at most one window per channel, keeps its stream inaccessible to commands, and kills all of
them when the worker closes the stream or stops sending heartbeats.

The protocol on stdin and stdout is a sequence of frames, each a `HEADER` and a payload:

    OPEN      From the worker: starts a request, as JSON whose "do" is start, run, read, write, listen or watch_disk.
              From the helper: announces a TCP connection, with the channel ID of its `listen` request.
    DATA      Bytes of stdin, stdout, a file or a connection. STDERR is the same for a separate stderr.
    END       EOF in the sender's direction.
    CREDIT    Returns consumed window to the sender, as a decimal number of bytes.
    CLOSE     From the helper: completes a channel, with the reply as JSON. From the worker: cancels it.
    PING      A heartbeat from the worker on channel 0, which the helper echoes.

Each channel's work is a generator (a `Task`), which the event loop in `Helper.run_event_loop` resumes.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import resource
import select
import signal
import socket
import stat
import struct
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False  # Importing `typing` would slow the start.
if TYPE_CHECKING:
    from collections.abc import Generator, Iterable, Iterator
    from typing import Any

    # A task yields the poll events that it waits for, by file descriptor. It is also resumed when its channel is in
    # `Helper.runnable_channels`, and at its channel's deadline.
    Task = Generator[dict[int, int], None, None]

HEADER = struct.Struct("!BII")  # frame type, channel ID, payload length
OPEN, DATA, STDERR, END, CREDIT, CLOSE, PING = range(7)
CHUNK_BYTES = 65536  # the maximum payload that the helper sends in a frame
WINDOW_BYTES = 8 * CHUNK_BYTES  # what one side may send on a channel before it must wait for CREDIT
MAX_CONNECTION_COUNT = 128
MEGABYTE = 1 << 20
TAKEOVER_FD_VARIABLE = "KIT_HOLD_FD"  # names a descriptor that becomes readable when another worker needs the volume
DEDICATED_USER_VARIABLE = "KIT_OWN_USER"  # set if RLIMIT_NPROC counts only this sandbox's processes
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_DEFAULT_HEARTBEAT_TIMEOUT_SECONDS = 120  # until the `start` request sets it
_POLL_INTERVAL_SECONDS = 0.1
_FIRST_SCAN_DELAY_SECONDS = 10
_SCAN_INTERVAL_SECONDS = 60
_SCAN_BATCH_SIZE = 200  # directory entries per iteration of the event loop
_MIN_FILE_BYTES = 4096  # so that the disk limit also bounds the number of inodes
_SPARE_PROCESS_COUNT = 32
_STREAM_CLOSED_REASON = "the worker closed it"


def compute_frame_cost(payload_bytes: int) -> int:
    """Return the window that a frame with `payload_bytes` consumes. The overhead also bounds the number of frames."""
    return payload_bytes + 256


def is_connection_id(channel_id: int) -> bool:
    """Whether `channel_id` is a TCP connection's. The helper assigns even IDs, and the worker's requests odd ones."""
    return channel_id % 2 == 0


def count_connections(channel_ids: Iterable[int]) -> int:
    return sum(map(is_connection_id, channel_ids))


class TruncatingBuffer:
    """Keeps `max_bytes` of a byte stream of any length: half from its start and half from its end."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.total_bytes = 0
        self.head = bytearray()
        self.tail = bytearray()

    def add_bytes(self, data: bytes) -> None:
        self.total_bytes += len(data)
        head_capacity = self.max_bytes // 2 - len(self.head)
        self.head += data[:head_capacity]
        self.tail += data[head_capacity:]
        del self.tail[: max(0, len(self.head) + len(self.tail) - self.max_bytes)]

    def get_bytes(self) -> bytes:
        """Return the kept bytes, with a marker in the middle if any were omitted."""
        omitted_bytes = self.total_bytes - self.max_bytes
        marker = b"\n[... %d bytes left out ...]\n" % omitted_bytes if omitted_bytes > 0 else b""
        return b"".join((self.head, marker, self.tail))


class ProcessInfo:
    """A snapshot of /proc/`pid`/stat."""

    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # the fields after the command name
        self.pid = pid
        self.parent_pid = int(fields[1])
        self.session_id = int(fields[3])
        self.thread_count = int(fields[17])
        self.memory_bytes = int(fields[21]) * resource.getpagesize()

    def measure_proportional_memory(self) -> None:
        """Replace the RSS in `memory_bytes` with the PSS, which is slow to read.

        RSS counts a shared page in every process, which overstates the memory of a forking server.
        """
        with suppress(OSError), open(f"/proc/{self.pid}/smaps_rollup", "rb") as file:
            sizes_kb = [int(line.split()[1]) for line in file if line.startswith((b"Pss_Anon:", b"Pss_Shmem:"))]
            if sizes_kb:
                self.memory_bytes = sum(sizes_kb) * 1024


def list_command_processes(session_id: int | None = None) -> list[ProcessInfo]:
    """Return the processes of the session `session_id` and their descendants, or by default all of the helper's."""
    all_processes = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            all_processes.append(ProcessInfo(int(name)))
    children_by_parent: dict[int, list[ProcessInfo]] = {}
    selected = []
    for process in all_processes:
        is_root = session_id in (process.session_id, process.pid) if session_id else process.parent_pid == os.getpid()
        if is_root:
            selected.append(process)
        else:
            children_by_parent.setdefault(process.parent_pid, []).append(process)
    for process in selected:  # A breadth-first traversal: the loop also visits the processes that it appends.
        selected.extend(children_by_parent.pop(process.pid, ()))
    return selected


def kill_processes(session_id: int | None = None) -> None:
    """Send SIGKILL to each process of `list_command_processes(session_id)` and to its process group."""
    for process in list_command_processes(session_id):
        # A signal to a process group is atomic, so a process cannot escape it by forking.
        for target in (-(session_id or process.pid), -process.pid, process.pid):
            with suppress(OSError):
                os.kill(target, signal.SIGKILL)


def scan_disk_usage(directories: list[str]) -> Iterator[int]:
    """Yield the bytes of each file under `directories`, and then those of the deleted files that are still open."""
    stack: list[tuple[str, int | None]] = [(directory, None) for directory in directories]
    while stack:
        directory, mode_to_restore = stack.pop()
        with suppress(OSError):
            if mode_to_restore is not None:
                os.chmod(directory, mode_to_restore)
                continue
            if not os.access(directory, os.R_OK | os.X_OK):
                stack.append((directory, stat.S_IMODE(os.stat(directory).st_mode)))
                os.chmod(directory, 0o700)
            with os.scandir(directory) as entries:
                for entry in entries:
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except OSError:
                        continue
                    is_directory = stat.S_ISDIR(status.st_mode)
                    if is_directory:
                        stack.append((entry.path, None))
                    link_count = 1 if is_directory else status.st_nlink or 1
                    yield max(512 * status.st_blocks, _MIN_FILE_BYTES) // link_count
    yield measure_deleted_files(directories)


def measure_deleted_files(directories: list[str]) -> int:
    """Return the bytes of the deleted files that commands hold open on the file systems of `directories`."""
    devices = {os.stat(directory).st_dev for directory in directories if os.path.exists(directory)}
    sizes_by_inode = {}
    for process in list_command_processes():
        with suppress(OSError):
            for name in os.listdir(f"/proc/{process.pid}/fd"):
                status = os.stat(f"/proc/{process.pid}/fd/{name}")
                if not status.st_nlink and status.st_dev in devices:
                    sizes_by_inode[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return sum(sizes_by_inode.values())


class DiskMonitor:
    """Stops every command once the sandbox is over its disk limit, or its file system is down to the reserve.

    Reading the free space takes one system call, and is done on every tick. Scanning the files is slow, so it is done
    when the file system has grown by enough to put the sandbox over its limit, and otherwise rarely.
    """

    def __init__(self, channel: Channel, request: dict[str, Any]) -> None:
        self.channel = channel
        self.helper = channel.helper
        self.request = request
        self.root_fd = os.open(request["directories"][0], os.O_PATH)
        stats = os.fstatvfs(self.root_fd)
        self.capacity_bytes = stats.f_blocks * stats.f_frsize
        self.free_bytes = stats.f_bavail * stats.f_frsize
        self.growth_bytes = 0  # of the whole file system, since the last scan began
        self.is_stopped = False
        self.has_unscanned_writes = False

    def stop_commands(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            self.helper.runnable_channels.add(self.channel)
            kill_processes()

    def check_free_space(self) -> None:
        """Update `growth_bytes`, and stop the commands if free bytes or inodes are below the reserve."""
        stats, request = os.fstatvfs(self.root_fd), self.request
        previous_free_bytes, self.free_bytes = self.free_bytes, stats.f_bavail * stats.f_frsize
        self.growth_bytes += max(0, previous_free_bytes - self.free_bytes)
        reserve_bytes = min(request["max_reserve_bytes"], request["reserve_fraction"] * self.capacity_bytes)
        if self.free_bytes < reserve_bytes or stats.f_favail < min(request["reserve_inode_count"], stats.f_files):
            self.stop_commands()

    def record_activity(self) -> None:
        """Note that files may have changed. Call this before and after each request that can write."""
        self.has_unscanned_writes = True
        self.helper.runnable_channels.add(self.channel)
        self.check_free_space()

    def measure_usage(self) -> Generator[dict[int, int], None, int]:
        """Return the sandbox's disk usage in bytes. Yields to the event loop after each batch of files."""
        usage_bytes = self.growth_bytes = 0
        self.has_unscanned_writes = self.helper.has_children
        for index, size_bytes in enumerate(scan_disk_usage(self.request["directories"]), 1):
            usage_bytes += size_bytes
            if index % _SCAN_BATCH_SIZE == 0:
                self.channel.deadline = time.monotonic()
                yield {}
                self.check_free_space()
        return usage_bytes

    def watch_usage(self) -> Task:
        """Monitor the disk until the commands have been stopped, then reply with the sandbox's usage."""
        limit_bytes = self.request["limit_bytes"] or float("inf")
        usage_bytes = 0
        earliest_scan_time = 0.0
        periodic_scan_time = time.monotonic() + _FIRST_SCAN_DELAY_SECONDS
        while not self.is_stopped:
            now = time.monotonic()
            if self.has_unscanned_writes:  # also once after the last process has exited
                self.check_free_space()
            scan_time = earliest_scan_time if usage_bytes + self.growth_bytes > limit_bytes else periodic_scan_time
            needs_scan = self.has_unscanned_writes and self.request["limit_bytes"]
            if needs_scan and now >= scan_time:
                start_cpu_time = time.process_time()
                usage_bytes = yield from self.measure_usage()
                scan_seconds = time.process_time() - start_cpu_time
                # Scans use at most about 10% of a CPU near the limit, and 1% otherwise.
                earliest_scan_time = time.monotonic() + 10 * scan_seconds
                periodic_scan_time = time.monotonic() + max(_SCAN_INTERVAL_SECONDS, 100 * scan_seconds)
                if usage_bytes > limit_bytes:
                    self.stop_commands()
                continue
            if self.helper.has_children:
                self.channel.deadline = now + _POLL_INTERVAL_SECONDS
            else:
                self.channel.deadline = scan_time if needs_scan else None
            yield {}
        if usage_bytes <= limit_bytes:
            usage_bytes = yield from self.measure_usage()
        self.channel.reply = {"usage_bytes": usage_bytes, "capacity_bytes": self.capacity_bytes}


def open_regular_file(path: str, flags: int) -> int:
    """Open `path` with `flags` and return the descriptor. Raises OSError unless it is a regular file outside /proc.

    Through /proc, a path or a symlink could reach the helper's memory or its stream.
    """
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    status = os.fstat(fd)
    if stat.S_ISREG(status.st_mode) and status.st_dev != os.stat("/proc/self/").st_dev:
        return fd
    os.close(fd)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "Is a directory")
    raise OSError(errno.EINVAL, "Not an ordinary file")


def exec_command(request: dict[str, Any], stdio_fds: tuple[int, int, int]) -> None:
    """In a forked child, exec the command of `request` in a new session. Like a shell, exit with 127 on failure."""
    error_path = request["cwd"]  # the path that an error message names
    try:
        os.setsid()
        os.nice(5)  # A busy build must not keep the worker from renewing its leases.
        for target_fd, fd in enumerate(stdio_fds):
            os.dup2(fd, target_fd)
        for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would preserve that.
            signal.signal(signal_number, signal.SIG_DFL)
        os.chdir(request["cwd"])
        error_path = program = request["argv"][0]
        os.execvpe(program, request["argv"], {**os.environ, **request["env"], "PWD": request["cwd"]})
    except (OSError, ValueError) as error:
        os.write(2, f"{error_path}: {getattr(error, 'strerror', error)}\n".encode(errors="replace"))
    finally:
        os._exit(127)


class Channel:
    """One request from the worker, or one TCP connection. Its `task` ends when either side closes the channel."""

    task: Task

    def __init__(self, helper: Helper, channel_id: int) -> None:
        self.helper = helper
        self.channel_id = channel_id
        self.send_credit_bytes = WINDOW_BYTES
        self.input_chunks: list[bytes] = []  # received from the worker, and not yet written
        self.input_offset = 0  # the bytes of `input_chunks[0]` that have been written
        self.has_input_ended = False
        self.poll_events: dict[int, int] = {}  # what `task` last yielded
        self.deadline: float | None = None  # when to resume `task`; for a running command, when to kill it
        self.reply: dict[str, Any] = {}
        self.can_write_files = False

    def send_data(self, data: bytes, frame_type: int = DATA) -> Task:
        """Send `data` to the worker in frames of `frame_type`, and wait for credit as needed."""
        for offset in range(0, len(data), CHUNK_BYTES):
            while self.send_credit_bytes <= 0:
                yield {}
            payload = data[offset : offset + CHUNK_BYTES]
            self.send_credit_bytes -= compute_frame_cost(len(payload))
            self.helper.enqueue_frame(frame_type, self.channel_id, payload)

    def flush_input(self, fd: int) -> None:
        """Write as much of `input_chunks` as `fd` accepts without blocking, and return the credit to the worker."""
        with suppress(BlockingIOError):
            while self.input_chunks:
                chunk = self.input_chunks[0]
                self.input_offset += os.write(fd, chunk[self.input_offset :])
                if self.input_offset == len(chunk):
                    del self.input_chunks[0]
                    self.input_offset = 0
                    self.helper.enqueue_frame(CREDIT, self.channel_id, b"%d" % compute_frame_cost(len(chunk)))

    def run_command(self, request: dict[str, Any]) -> Task:
        """Run a command and send its output: as it arrives if `request["follow"]`, else truncated at the end."""
        helper = self.helper
        child_stdin_fd, stdin_fd = os.pipe()
        output_pipes = [os.pipe() for _ in range(2 if request["split"] else 1)]
        child_output_fds = [write_fd for _, write_fd in output_pipes]
        output_frame_types = {read_fd: frame_type for (read_fd, _), frame_type in zip(output_pipes, (DATA, STDERR))}
        buffers = {frame_type: TruncatingBuffer(request["max_output"]) for frame_type in output_frame_types.values()}
        is_stdin_open = True
        pid = 0
        try:
            try:
                pid = os.fork()
                if pid == 0:
                    exec_command(request, (child_stdin_fd, child_output_fds[0], child_output_fds[-1]))
            finally:
                for fd in (child_stdin_fd, *child_output_fds):
                    os.close(fd)
            helper.command_channels[pid] = self
            helper.has_children = True
            self.deadline = time.monotonic() + request["timeout"]
            for fd in (stdin_fd, *output_frame_types):
                os.set_blocking(fd, False)
            while True:
                has_exited = "exit_code" in self.reply
                if is_stdin_open:
                    try:
                        self.flush_input(stdin_fd)
                    except BrokenPipeError:
                        self.has_input_ended, self.input_chunks = True, []
                    if self.has_input_ended and not self.input_chunks:
                        os.close(stdin_fd)
                        is_stdin_open = False
                for fd, frame_type in list(output_frame_types.items()):
                    with suppress(BlockingIOError):
                        # After the exit, read the whole pipe once: a daemon that inherited it may never stop writing.
                        data = os.read(fd, MEGABYTE if has_exited else CHUNK_BYTES)
                        if not data:
                            del output_frame_types[fd]
                            os.close(fd)
                        elif request["follow"]:
                            yield from self.send_data(data, frame_type)
                        else:
                            buffers[frame_type].add_bytes(data)
                if has_exited:
                    break
                poll_events = dict.fromkeys(output_frame_types, select.POLLIN)
                if is_stdin_open and self.input_chunks:
                    poll_events[stdin_fd] = select.POLLOUT
                if "exit_code" not in self.reply:  # The command can exit while `send_data` waits for credit.
                    yield poll_events
            for frame_type, buffer in buffers.items():
                yield from self.send_data(buffer.get_bytes(), frame_type)
        finally:
            if helper.command_channels.pop(pid, None):
                kill_processes(pid)
            if is_stdin_open:
                os.close(stdin_fd)
            helper.discarded_fds.update(output_frame_types)

    def read_file(self, request: dict[str, Any]) -> Task:
        with open(open_regular_file(request["path"], os.O_RDONLY), "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > request["limit"]:
                raise OSError(errno.EFBIG, f"The file is larger than {request['limit']} bytes")
            for data in iter(lambda: file.read(CHUNK_BYTES), b""):
                yield from self.send_data(data)

    def write_file(self, request: dict[str, Any]) -> Task:
        os.makedirs(os.path.dirname(request["path"]), exist_ok=True)
        with open(open_regular_file(request["path"], os.O_WRONLY | os.O_CREAT), "wb", buffering=0) as file:
            file.truncate()
            if request["executable"]:
                os.fchmod(file.fileno(), 0o755)
            self.flush_input(file.fileno())
            while not self.has_input_ended:
                yield {}
                self.flush_input(file.fileno())

    def watch_disk(self, request: dict[str, Any]) -> Task:
        self.helper.disk_monitor = DiskMonitor(self, request)
        yield from self.helper.disk_monitor.watch_usage()

    def accept_connections(self, request: dict[str, Any]) -> Task:
        """Listen on the loopback port of `request`, send the bound port, and open a channel for each connection."""
        with socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", request["port"]))
            listener.listen(1024)
            yield from self.send_data(b"%d" % listener.getsockname()[1])
            listener.setblocking(False)
            while True:
                if count_connections(self.helper.channels) < MAX_CONNECTION_COUNT:
                    self.deadline = None
                    yield {listener.fileno(): select.POLLIN}
                    with suppress(BlockingIOError, ConnectionError):
                        self.helper.open_connection_channel(self.channel_id, listener.accept()[0])
                else:  # At the limit, new connections wait in the backlog.
                    self.deadline = time.monotonic() + _POLL_INTERVAL_SECONDS
                    yield {}

    def relay_connection(self, connection: socket.socket) -> Task:
        """Copy between `connection` and this channel until both directions have reached EOF."""
        with connection:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            is_reading = is_writing = True
            while True:
                self.flush_input(connection.fileno())
                if is_writing and self.has_input_ended and not self.input_chunks:
                    connection.shutdown(socket.SHUT_WR)
                    is_writing = False
                if is_reading and self.send_credit_bytes > 0:
                    with suppress(BlockingIOError):
                        data = connection.recv(CHUNK_BYTES)
                        yield from self.send_data(data)
                        if not data:
                            self.helper.enqueue_frame(END, self.channel_id)
                            is_reading = False
                if not (is_reading or is_writing):
                    return
                events = select.POLLIN if is_reading and self.send_credit_bytes > 0 else 0
                if self.input_chunks:
                    events |= select.POLLOUT
                yield {connection.fileno(): events} if events else {}


# By the "do" of a request. `Helper.handle_handshake` handles "start".
_REQUEST_HANDLERS = {
    "run": Channel.run_command,
    "read": Channel.read_file,
    "write": Channel.write_file,
    "watch_disk": Channel.watch_disk,
    "listen": Channel.accept_connections,
}


class Helper:
    """The event loop. It owns the stream, schedules the channels' tasks, and enforces the limits of the commands."""

    def __init__(self) -> None:
        self.takeover_fd = int(os.environ.pop(TAKEOVER_FD_VARIABLE, 0)) or None
        if self.takeover_fd:
            os.set_inheritable(self.takeover_fd, False)
        # Duplicated descriptors are closed on exec, so no command inherits the stream.
        self.input_fd, self.output_fd = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os.set_blocking(self.output_fd, False)
        self.input_buffer = bytearray()
        self.output_buffer = bytearray()
        self.channels: dict[int, Channel] = {}  # by channel ID
        self.command_channels: dict[int, Channel] = {}  # by the PID of a running command, which is also its session ID
        self.runnable_channels: set[Channel] = set()  # to be resumed in the next iteration
        self.discarded_fds: set[int] = set()  # read and discarded, so that background processes do not block on output
        self.last_connection_id = 0
        self.heartbeat_timeout_seconds: float = _DEFAULT_HEARTBEAT_TIMEOUT_SECONDS
        self.max_memory_bytes = self.max_thread_count = 0  # set by `handle_handshake`
        self.last_input_time = self.next_limit_check_time = time.monotonic()
        self.has_children = False
        self.disk_monitor: DiskMonitor | None = None

    def enqueue_frame(self, frame_type: int, channel_id: int, payload: bytes = b"") -> None:
        self.output_buffer += HEADER.pack(frame_type, channel_id, len(payload)) + payload

    def open_connection_channel(self, listener_id: int, connection: socket.socket) -> None:
        """Start to relay `connection`, and announce it to the worker's `listen` request `listener_id`."""
        self.last_connection_id += 2
        channel = self.channels[self.last_connection_id] = Channel(self, self.last_connection_id)
        channel.task = channel.relay_connection(connection)
        self.enqueue_frame(OPEN, channel.channel_id, b"%d" % listener_id)
        self.runnable_channels.add(channel)

    def handle_request(self, channel: Channel, request: dict[str, Any]) -> Task:
        """Run the handler of `request` on `channel`. After a disk stop, skip any request that can write."""
        operation = request["do"]
        channel.can_write_files = operation in ("run", "write") and not request.get("is_read_only")
        if channel.can_write_files and self.disk_monitor:
            self.disk_monitor.record_activity()
            if self.disk_monitor.is_stopped:
                return
        if operation == "start":
            channel.reply = self.handle_handshake(request)
        else:
            yield from _REQUEST_HANDLERS[operation](channel, request)

    def handle_handshake(self, request: dict[str, Any]) -> dict[str, str]:
        """Apply the limits and create the directories of the `start` request, and return the reply."""
        self.heartbeat_timeout_seconds = request["silence"]
        self.max_memory_bytes = request["memory_mb"] * MEGABYTE
        self.max_thread_count = request["processes"]
        if os.environ.pop(DEDICATED_USER_VARIABLE, None):
            # The kernel's limit is above the helper's, so that a command is killed with a reason and fork still works.
            process_limit = self.max_thread_count + _SPARE_PROCESS_COUNT
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NPROC)
            if hard_limit >= 0:
                process_limit = min(process_limit, hard_limit)
            resource.setrlimit(resource.RLIMIT_NPROC, (process_limit, process_limit))
        for directory in request["folders"]:
            with suppress(FileExistsError):
                os.mkdir(directory)
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        return {"python": sys.executable, "shell": shell, "path": os.environ.get("PATH", os.defpath)}

    def parse_frames(self) -> Iterator[tuple[int, int, bytes]]:
        """Consume each complete frame in `input_buffer`, and yield its type, channel ID and payload."""
        while len(self.input_buffer) >= HEADER.size:
            frame_type, channel_id, length = HEADER.unpack_from(self.input_buffer)
            frame_end = HEADER.size + length
            if len(self.input_buffer) < frame_end:
                return
            yield frame_type, channel_id, bytes(self.input_buffer[HEADER.size : frame_end])
            del self.input_buffer[:frame_end]

    def handle_frame(self, frame_type: int, channel_id: int, payload: bytes) -> None:
        if frame_type == PING:
            self.enqueue_frame(PING, 0)
        elif frame_type == OPEN:
            new_channel = self.channels[channel_id] = Channel(self, channel_id)
            new_channel.task = self.handle_request(new_channel, json.loads(payload))
        channel = self.channels.get(channel_id)
        if channel is None:
            return
        self.runnable_channels.add(channel)
        if frame_type == DATA:
            channel.input_chunks.append(payload)
        elif frame_type == END:
            channel.has_input_ended = True
        elif frame_type == CREDIT:
            channel.send_credit_bytes += int(payload)
        elif frame_type == CLOSE:
            self.channels.pop(channel_id).task.close()

    def resume_task(self, channel: Channel) -> None:
        """Run the task of `channel` until it yields. If it ends or fails, close the channel with its reply."""
        try:
            channel.poll_events = next(channel.task)
            return
        except StopIteration:
            pass
        except (OSError, ValueError) as error:
            error_number = getattr(error, "errno", None) or errno.EINVAL
            channel.reply = {"errno": error_number, "error": getattr(error, "strerror", None) or str(error)}
        if channel.can_write_files and self.disk_monitor:
            self.disk_monitor.record_activity()
            if channel.reply.get("errno") in (errno.ENOSPC, errno.EDQUOT):
                self.disk_monitor.stop_commands()
            channel.reply["is_disk_stopped"] = self.disk_monitor.is_stopped
        del self.channels[channel.channel_id]
        self.enqueue_frame(CLOSE, channel.channel_id, json.dumps(channel.reply).encode())

    def reap_children(self) -> None:
        """Reap every exited child, including adopted orphans, and record each command's exit code."""
        try:
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                channel = self.command_channels.pop(pid, None)
                if channel:
                    was_signalled = os.WIFSIGNALED(status)
                    channel.reply["exit_code"] = 128 + os.WTERMSIG(status) if was_signalled else os.WEXITSTATUS(status)
                    channel.deadline = None
                    self.runnable_channels.add(channel)
        except ChildProcessError:
            self.has_children = False

    def kill_session(self, session_id: int, limit_name: str) -> None:
        """Kill the session `session_id` for exceeding `limit_name`.

        The limit is reported in the reply of the session's command, or for a background session in those of all
        running commands.
        """
        if session_id in self.command_channels:
            channel = self.command_channels[session_id]
            channel.reply["limit"] = limit_name
            channel.deadline = None
        else:
            for channel in self.command_channels.values():
                channel.reply["background"] = limit_name
        kill_processes(session_id)

    def apply_limit(self, limit_name: str, max_usage: int, process_usages: list[tuple[int, int]]) -> None:
        """Kill the largest sessions until `process_usages`, pairs of session ID and usage, fit in `max_usage`."""
        usage_by_session: dict[int, int] = {}
        for session_id, usage in process_usages:
            usage_by_session[session_id] = usage_by_session.get(session_id, 0) + usage
        excess = sum(usage_by_session.values()) - max_usage
        for session_id in sorted(usage_by_session, key=usage_by_session.__getitem__, reverse=True):
            if excess <= 0:
                break
            self.kill_session(session_id, limit_name)
            excess -= usage_by_session[session_id]

    def check_resource_limits(self) -> None:
        """Enforce the limits on memory and threads, and schedule the next check."""
        start_cpu_time = time.process_time()
        processes = list_command_processes()
        if sum(process.memory_bytes for process in processes) > self.max_memory_bytes:
            for process in processes:
                process.measure_proportional_memory()
        memory_usages = [(process.session_id, process.memory_bytes) for process in processes]
        self.apply_limit("memory", self.max_memory_bytes, memory_usages)
        thread_usages = [(process.session_id, process.thread_count) for process in processes]
        self.apply_limit("threads", self.max_thread_count, thread_usages)
        # Checks use about 5% of a CPU at most, but are never more than a second apart.
        check_seconds = time.process_time() - start_cpu_time
        self.next_limit_check_time = time.monotonic() + min(1, max(_POLL_INTERVAL_SECONDS, 20 * check_seconds))

    def poll_descriptors(self) -> set[int]:
        """Block until a descriptor is ready, a deadline passes or a channel is runnable. Returns the ready ones."""
        poll_events = dict.fromkeys([self.input_fd, *self.discarded_fds], select.POLLIN)
        deadlines = [self.last_input_time + self.heartbeat_timeout_seconds]
        if self.takeover_fd:
            poll_events[self.takeover_fd] = select.POLLIN
        if self.output_buffer:
            poll_events[self.output_fd] = select.POLLOUT
        if self.has_children:
            deadlines.append(self.next_limit_check_time)
        for channel in self.channels.values():
            poll_events.update(channel.poll_events)
            if channel.deadline:
                deadlines.append(channel.deadline)
        poller = select.poll()
        for fd, events in poll_events.items():
            poller.register(fd, events)
        timeout_seconds = 0 if self.runnable_channels else max(0, min(deadlines) - time.monotonic())
        return {fd for fd, _ in poller.poll(timeout_seconds * 1000)}

    def resume_ready_tasks(self, ready_fds: set[int], now: float) -> None:
        runnable_channels, self.runnable_channels = self.runnable_channels, set()
        for channel in list(self.channels.values()):
            is_due = channel.deadline and channel.deadline <= now
            if channel in runnable_channels or ready_fds & channel.poll_events.keys() or is_due:
                self.resume_task(channel)

    def run_event_loop(self) -> str:
        """Serve the worker until the sandbox must terminate, and return the reason."""
        # SIGCHLD interrupts `poll` through this pipe.
        wakeup_read_fd, wakeup_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.discarded_fds.add(wakeup_read_fd)
        while True:
            ready_fds = self.poll_descriptors()
            now = time.monotonic()
            if self.takeover_fd in ready_fds:
                return "another worker took over its volume"
            for fd in ready_fds & self.discarded_fds:
                if not os.read(fd, CHUNK_BYTES):
                    self.discarded_fds.remove(fd)
                    os.close(fd)
            if self.input_fd in ready_fds:
                data = os.read(self.input_fd, WINDOW_BYTES)
                if not data:
                    return _STREAM_CLOSED_REASON
                self.last_input_time = now
                self.input_buffer += data
                for frame in self.parse_frames():
                    self.handle_frame(*frame)
            elif now > self.last_input_time + self.heartbeat_timeout_seconds:
                return "it received no heartbeat from the worker within KIT_SANDBOX_SILENCE_SECONDS"
            self.reap_children()
            for pid, channel in self.command_channels.items():
                if channel.deadline and now >= channel.deadline:
                    self.kill_session(pid, "time")
            if self.has_children and now >= self.next_limit_check_time:
                self.check_resource_limits()
            self.resume_ready_tasks(ready_fds, now)
            if self.output_buffer:
                with suppress(BlockingIOError):
                    del self.output_buffer[: os.write(self.output_fd, self.output_buffer)]


def main() -> None:
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # Commands inherit this, so the host's OOM killer selects one of them, never the worker.
    prctl = ctypes.CDLL(None).prctl
    # A command of the same user could ptrace a dumpable helper, or open its stream through /proc.
    if prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) or prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("prctl failed, so the helper cannot be protected from the commands")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 is immune to every signal for which it has no handler.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.umask(0o022)
    helper = Helper()
    try:
        exit_reason = helper.run_event_loop()
    except BrokenPipeError:
        exit_reason = _STREAM_CLOSED_REASON
    finally:
        while helper.has_children:
            kill_processes()
            time.sleep(0.002)
            helper.reap_children()
    os.write(2, exit_reason.encode() + b"\n")
    os._exit(0)


if __name__ == "__main__":
    main()
