"""The built-in agent's tools for files and the shell. They access the checkout only through the sandbox.

The title, the docstring and the fields of every arguments class are sent to the model as the tool's definition.
"""

import difflib
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from kit_core.text.redaction import REDACTED
from kit_worker.agent.interface import AgentInvocation, AgentTool, ToolError

MAX_READ_LENGTH = 50_000
MAX_READ_LINE_LENGTH = 2_000
MAX_OUTPUT_BYTES = 30_000
MAX_MATCH_COUNT = 200
MAX_MATCH_LINE_LENGTH = 250
_BINARY_DETECTION_BYTES = 8000  # as in git: a NUL byte in this prefix marks a file as binary

# These are not `type` statements, which Pydantic would emit as `$ref`s in the tools' schemas.
ProcessArgument = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
FilePath = Annotated[ProcessArgument, Field(description="Relative to the repository's root, or absolute.")]


class _StrictArguments(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ReadArguments(_StrictArguments, title="Read"):
    """Read a text file, with line numbers, or list a folder. Ask for several files in one response."""

    path: FilePath
    offset: int = Field(1, ge=0, description="The first line to show, counting from 1.")
    limit: int = Field(2000, ge=1, description="How many lines to show.")


class SearchArguments(_StrictArguments, title="Search"):
    """Find lines that match a regular expression, as path:line:text. Skips binary files and what git ignores."""

    pattern: ProcessArgument = Field(description="A Perl-style regular expression. Start with (?i) to ignore case.")
    path: ProcessArgument = Field(".", description="A file or folder in the repository.")
    glob: ProcessArgument | None = Field(
        None, description="Only files whose names match, such as *.py or tests/**/*.ts."
    )


class EditArguments(_StrictArguments, title="Edit"):
    """Replace one exact piece of text in a file. Read the file first, and leave the line numbers out."""

    path: FilePath
    old: str = Field(min_length=1, description="Text that occurs exactly once. Include nearby lines to make it unique.")
    new: str


class WriteArguments(_StrictArguments, title="Write"):
    """Create a file, with any missing folders, or replace all of one. To change a part of a file, use edit."""

    path: FilePath
    content: str


class ShellArguments(_StrictArguments, title="Shell"):
    """Run a shell command and get its output and exit code. Each call starts afresh in the repository's root, with no
    input or terminal, so start and use a server in one call. Long output loses its middle."""

    command: str = Field(min_length=1, max_length=100_000, pattern=r"^[^\x00]*$")
    timeout: float = Field(300, gt=0, le=3600, description="In seconds.")


def build_workspace_tools(invocation: AgentInvocation) -> list[AgentTool]:
    """Return the tools for `invocation.sandbox`. A call waits until the checkout is ready."""

    def build_tool[ArgumentsT: BaseModel](
        name: str, arguments_type: type[ArgumentsT], handler: Callable[[AgentInvocation, ArgumentsT], Awaitable[str]]
    ) -> AgentTool:
        async def handle_call(arguments: ArgumentsT) -> str:
            await invocation.wait_until_ready()
            try:
                return await handler(invocation, arguments)
            except (OSError, UnicodeError) as error:
                raise ToolError(str(error)) from None

        return AgentTool.from_model(name, arguments_type, handle_call)

    return [
        build_tool("read", ReadArguments, _read_path),
        build_tool("search", SearchArguments, _search_files),
        build_tool("edit", EditArguments, _edit_file),
        build_tool("write", WriteArguments, _write_file),
        build_tool("shell", ShellArguments, _run_shell_command),
    ]


def _truncate_line(line: str, max_length: int) -> str:
    return line if len(line) <= max_length else f"{line[:max_length]}… [{len(line):,} characters]"


async def _read_path(invocation: AgentInvocation, arguments: ReadArguments) -> str:
    try:
        data = await invocation.sandbox.read_file(arguments.path)
    except IsADirectoryError:
        listing = await invocation.sandbox.run_command(
            ["ls", "-Ap", "--", arguments.path], should_skip_prefix=True, max_output_bytes=MAX_OUTPUT_BYTES
        )
        return listing.output
    if b"\0" in data[:_BINARY_DETECTION_BYTES]:
        raise ToolError(f"{arguments.path} is a binary file of {len(data):,} bytes.")
    if not data:
        return "(an empty file)"
    lines = data.splitlines()
    first_number = max(arguments.offset, 1)
    if first_number > len(lines):
        raise ToolError(f"{arguments.path} has only {len(lines)} lines.")
    output_lines = []
    output_length = 0
    line_number = first_number
    for line_number, line in enumerate(lines[first_number - 1 : first_number - 1 + arguments.limit], first_number):
        output_lines.append(f"{line_number}\t{_truncate_line(line.decode(errors='replace'), MAX_READ_LINE_LENGTH)}")
        output_length += len(output_lines[-1]) + 1
        if output_length > MAX_READ_LENGTH:
            break
    if line_number < len(lines):
        output_lines.append(
            f"[Lines {first_number}-{line_number} of {len(lines)}. Go on with offset {line_number + 1}.]"
        )
    return "\n".join(output_lines)


def _expand_braces(glob: str) -> list[str]:
    """Expand the first pair of braces, which git's globs do not support: `*.{ts,tsx}` gives `*.ts` and `*.tsx`."""
    match = re.fullmatch(r"([^{]*)\{([^{}]*)\}(.*)", glob)
    if not match:
        return [glob]
    prefix, alternatives, suffix = match.groups()
    return [f"{prefix}{alternative}{suffix}" for alternative in alternatives.split(",")]


async def _search_files(invocation: AgentInvocation, arguments: SearchArguments) -> str:
    """Search with `git grep`, the only search program that every sandbox has."""
    sandbox = invocation.sandbox
    pathspecs = [f":(literal){arguments.path}"]
    if arguments.glob:
        pathspecs = [f":(glob){arguments.path.rstrip('/')}/**/{glob}" for glob in _expand_braces(arguments.glob)]
    grep_argv = ["git", "-c", "core.quotePath=false", "grep", "-nIP", "--untracked", "--no-color"]
    grep_argv += ["-e", arguments.pattern, "--", *pathspecs]
    result = await sandbox.run_command(grep_argv, should_skip_prefix=True, timeout=60, should_split_stderr=True)
    if result.has_timed_out:
        raise ToolError("The search took over a minute. Narrow it.")
    if result.exit_code == 1 and not result.stderr:
        list_argv = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *pathspecs]
        listing = await sandbox.run_command(list_argv, should_skip_prefix=True, timeout=60, max_output_bytes=100)
        if not listing.output:
            raise ToolError("Nothing was searched: no file that git does not ignore has that path and glob.")
        return "No matches."
    if not result.is_success:
        raise ToolError(result.stderr)
    matches = result.output.splitlines()
    output_lines = [_truncate_line(line, MAX_MATCH_LINE_LENGTH) for line in matches[:MAX_MATCH_COUNT]]
    if len(matches) > MAX_MATCH_COUNT:
        output_lines.append("[There are more matches. Narrow the search.]")
    return "\n".join(output_lines)


def _reject_redaction_marker(invocation: AgentInvocation, path: str, old_content: str, new_content: str) -> None:
    """Raise ToolError if `new_content` adds `REDACTED` to a file that contains a secret.

    The agent sees the marker instead of the secret, and would overwrite the secret with it. In any other file the
    marker is an ordinary string.
    """
    marker_count = old_content.count(REDACTED)
    if (
        new_content.count(REDACTED) > marker_count
        and invocation.redact_secrets(old_content).count(REDACTED) > marker_count
    ):
        raise ToolError(
            f"{REDACTED} stands for text that is hidden from you, and must not be written to {path}. Edit around it."
        )


async def _edit_file(invocation: AgentInvocation, arguments: EditArguments) -> str:
    path, old_text, new_text = arguments.path, arguments.old, arguments.new
    # `surrogateescape` preserves bytes that are not UTF-8.
    old_content = (await invocation.sandbox.read_file(path)).decode(errors="surrogateescape")
    # `read` does not show line endings, so the arguments are converted for a file that uses only CRLF.
    if "\r\n" in old_content and old_content.count("\r\n") == old_content.count("\n"):
        old_text, new_text = (text.replace("\r\n", "\n").replace("\n", "\r\n") for text in (old_text, new_text))
    match_count = old_content.count(old_text)
    if match_count > 1:
        raise ToolError(f"The text occurs {match_count} times in {path}. Include nearby lines to make it unique.")
    if not match_count:
        hint = f"{REDACTED} stands for hidden text, so edit around it" if REDACTED in old_text else "read it again"
        raise ToolError(f"The text is not in {path}. It must match exactly, indentation included: {hint}.")
    new_content = old_content.replace(old_text, new_text)
    _reject_redaction_marker(invocation, path, old_content, new_content)
    await invocation.sandbox.write_file(path, new_content.encode(errors="surrogateescape"))
    diff_lines = difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), path, path, lineterm="")
    await invocation.write_entry("diff", "\n".join(diff_lines), {"path": path})
    line_number = old_content.count("\n", 0, old_content.index(old_text)) + 1
    return f"Edited {path} at line {line_number}."


async def _write_file(invocation: AgentInvocation, arguments: WriteArguments) -> str:
    if REDACTED in arguments.content:
        with suppress(FileNotFoundError):  # a new file has no secret to overwrite
            old_content = (await invocation.sandbox.read_file(arguments.path)).decode(errors="replace")
            _reject_redaction_marker(invocation, arguments.path, old_content, arguments.content)
    await invocation.sandbox.write_file(arguments.path, arguments.content.encode())
    return f"Wrote {arguments.path}."


async def _run_shell_command(invocation: AgentInvocation, arguments: ShellArguments) -> str:
    result = await invocation.sandbox.run_command(
        arguments.command, timeout=arguments.timeout, max_output_bytes=MAX_OUTPUT_BYTES
    )
    status = f"stopped after {arguments.timeout:g} seconds" if result.has_timed_out else f"exit code {result.exit_code}"
    return f"{result.output.rstrip()}\n[{status}]".lstrip("\n")
