"""Prints the progress and prompts of `kit try` to standard error, so that standard output holds only the result.

Control characters and escape sequences are removed from the output of agents and commands.
"""

import asyncio
import re
import sys
import threading
import time
from contextlib import suppress
from typing import ClassVar

from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown, TableElement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kit_worker.agent.transcript import TranscriptEntry

_CONTROL_SEQUENCE_PATTERN = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NUMERIC_ENTITY_PATTERN = re.compile(r"&#(?=\w+;)")
_MAX_ENTRY_LINE_LENGTH = 200
_LINE_PREFIX_WIDTH = 17  # the elapsed time and the source


def strip_control_characters(text: str) -> str:
    return _CONTROL_SEQUENCE_PATTERN.sub("", text)


class _WrappingTableElement(TableElement):
    """Wraps long words. Rich would truncate them, and test names often differ only in their suffix."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for renderable in super().__rich_console__(console, options):
            if isinstance(renderable, Table):
                for column in renderable.columns:
                    column.overflow = "fold"
            yield renderable


class _WrappingMarkdown(Markdown):
    elements: ClassVar = {**Markdown.elements, "table_open": _WrappingTableElement}


def build_terminal_markdown(text: str) -> Markdown:
    """Parse the untrusted Markdown `text` for display, without control characters or hyperlinks."""
    # A numeric entity can encode a control character. A word joiner keeps it from being decoded.
    sanitized_text = _NUMERIC_ENTITY_PATTERN.sub("&\u2060#", strip_control_characters(text))
    return _WrappingMarkdown(sanitized_text, hyperlinks=False)


class ProgressTerminal:
    def __init__(self) -> None:
        self.is_interactive = sys.stdin is not None and sys.stdin.isatty()
        self.role = "kit"  # the role that is running
        self._console = Console(stderr=True, highlight=False)
        self._start_time = time.monotonic()

    def print_progress(self, source: str, text: str, style: str = "") -> None:
        """Print `text` after the elapsed time and `source`, which is a role or "kit"."""
        minutes, seconds = divmod(int(time.monotonic() - self._start_time), 60)
        line = Text.assemble(
            (f"{minutes:2}:{seconds:02} ", "dim"), (f"{source:<10} ", "cyan"), (strip_control_characters(text), style)
        )
        with suppress(OSError):  # a closed terminal must not abort the run before its commits are saved
            self._console.print(line, soft_wrap=True)

    def print_markdown(self, text: str) -> None:
        with suppress(OSError):
            self._console.print(Padding(build_terminal_markdown(text), (0, 0, 0, _LINE_PREFIX_WIDTH)))

    def print_transcript_entry(self, entry: TranscriptEntry) -> None:
        """Print a one-line summary of `entry`, if it is a tool call, a text, a notice or a command's result."""
        first_line = entry.text.strip().partition("\n")[0][:_MAX_ENTRY_LINE_LENGTH]
        if entry.kind == "tool_call":
            self.print_progress(self.role, first_line, "dim")
        elif entry.kind == "text" and first_line:
            self.print_progress(self.role, first_line)
        elif entry.kind == "notice":
            self.print_progress("kit", first_line, "dim")
        elif entry.kind == "output" and "exit_code" in entry.data:
            self.print_progress("kit", f"ran `{entry.data['command']}`: exit code {entry.data['exit_code']}")

    async def prompt_user(self, prompt: str) -> str | None:
        """Print `prompt` and return the next line of standard input, or None at the end of input."""
        self._console.print(Text(f"{prompt} ", "bold"), end="")
        loop = asyncio.get_running_loop()
        lines: asyncio.Queue[bytes] = asyncio.Queue()

        def read_line() -> None:
            line = b""
            with suppress(OSError), open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
                line = stdin.readline()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lines.put_nowait, line)

        # A daemon thread, because after Ctrl-C the process would wait for a thread of the loop's executor.
        threading.Thread(target=read_line, daemon=True).start()
        line = await lines.get()
        return line.decode(errors="replace").strip() if line else None
