"""Parses an agent program's output into the transcript. The output is untrusted, so it is validated and capped."""

import asyncio
import re
from dataclasses import asdict

from pydantic import TypeAdapter

from kit_worker.agent.interface import AgentInvocation
from kit_worker.agent.programs.interface import AgentProgram, ProgramEvent
from kit_worker.agent.tools.calls import log_tool_call, log_tool_result, parse_json_object

MAX_OUTPUT_LENGTH = 20_000_000
_EVENT_OVERHEAD_LENGTH = 1000  # charged per event, so that many small events also reach `MAX_OUTPUT_LENGTH`
_FLUSH_THRESHOLD_LENGTH = 20_000
_EVENTS_ADAPTER = TypeAdapter(list[ProgramEvent])


class ProgramOutputRecorder:
    """Records the output of one run of a program. Lines that are not events are buffered and written in batches."""

    def __init__(self, invocation: AgentInvocation, program: AgentProgram) -> None:
        self._invocation = invocation
        self._program = program
        self._buffered_lines: list[str] = []
        self._buffered_length = 0
        self._remaining_length = MAX_OUTPUT_LENGTH
        self._flush_lock = asyncio.Lock()  # keeps the batches in order
        self.session_id: str | None = None
        self.last_text = ""
        self.error_message = ""

    async def add_line(self, line: str) -> None:
        if self._remaining_length <= 0:
            return
        events = self._parse_line(line)
        self._remaining_length -= len(line) + 1 + _EVENT_OVERHEAD_LENGTH * len(events or ())
        if events is None:
            self._buffered_lines.append(line)
            self._buffered_length += len(line) + 1
        if events or self._buffered_length > _FLUSH_THRESHOLD_LENGTH or self._remaining_length <= 0:
            await self.flush_buffer()
        for event in events or ():
            await self._record_event(event)
        if self._remaining_length <= 0:
            await self._invocation.write_entry(
                "notice", f"The rest of the output is omitted: it exceeds {MAX_OUTPUT_LENGTH:,} characters."
            )

    async def flush_buffer(self) -> None:
        """Write the buffered lines to the transcript as one entry."""
        async with self._flush_lock:
            text = "\n".join(self._buffered_lines)
            self._buffered_lines = []
            self._buffered_length = 0
            if text.strip():
                await self._invocation.write_entry("output", text)

    def _parse_line(self, line: str) -> list[ProgramEvent] | None:
        """Return the events in `line`, or None if it is plain or malformed output."""
        if not (line.startswith("{") and (record := parse_json_object(line))):
            return None
        try:
            events = self._program.parse_events(record)
            return None if events is None else _EVENTS_ADAPTER.validate_python([asdict(event) for event in events])
        except LookupError, TypeError, AttributeError, ValueError, RecursionError:
            return None

    async def _record_event(self, event: ProgramEvent) -> None:
        invocation = self._invocation
        if event.kind == "session":
            if re.fullmatch(r"\w[\w-]{0,99}", event.text):  # the ID becomes a command-line argument of the next run
                self.session_id = event.text
        elif event.kind == "tool_call":
            await log_tool_call(invocation, event.tool, event.arguments)
        elif event.kind == "tool_result":
            await log_tool_result(invocation, event.tool, event.text, is_error=event.is_error)
        elif event.kind == "error":
            self.error_message = event.text
            await invocation.write_entry("notice", event.text)
        elif event.text.strip():
            if event.kind == "text":
                self.last_text = event.text
            await invocation.write_entry(event.kind, event.text)
