"""The built-in agent's tools for files and the shell, called by the scripted model."""

from kit_simulator.model import call_tool, combine_replies


async def run_tool_calls(agent_harness, *calls):
    """Run a turn whose first response makes `calls`, and return the text of their results."""
    agent_harness.set_replies(combine_replies(*calls))
    await agent_harness.run_turn()
    return agent_harness.list_transcript_texts("tool_result")


async def test_read_paginates_a_file_and_lists_a_directory(agent_harness):
    await agent_harness.sandbox.write_file("d/n.txt", b"".join(b"line %d\r\n" % number for number in range(1, 30_001)))
    await agent_harness.sandbox.write_file("d/image", b"\x89PNG\0")
    page, long_page, offset_error, listing, binary_error, missing_error = await run_tool_calls(
        agent_harness,
        call_tool("read", path="d/n.txt", offset=2, limit=2),
        call_tool("read", path="d/n.txt", limit=30_000),
        call_tool("read", path="d/n.txt", offset=40_000),
        call_tool("read", path="d"),
        call_tool("read", path="d/image"),
        call_tool("read", path="nowhere"),
    )
    assert page == "2\tline 2\n3\tline 3\n[Lines 2-3 of 30000. Go on with offset 4.]"
    assert len(long_page) < 51_000
    assert "Go on with offset" in long_page
    assert "only 30000 lines" in offset_error
    assert listing.split() == ["image", "n.txt"]
    assert "binary" in binary_error
    assert "No such file" in missing_error


async def test_edit_requires_one_match_and_preserves_other_bytes(agent_harness):
    await agent_harness.sandbox.write_file("f", b"\xef\xbb\xbfcaf\xe9\r\none\r\ntwo\r\ntwo\r\n")
    ambiguous_error, no_match_error, success_result = await run_tool_calls(
        agent_harness,
        call_tool("edit", path="f", old="two", new="2"),
        call_tool("edit", path="f", old="three", new="3"),
        call_tool("edit", path="f", old="one\ntwo", new="1\n2"),
    )
    assert "occurs 2 times" in ambiguous_error
    assert "is not in f" in no_match_error
    assert success_result == "Edited f at line 2."
    assert await agent_harness.sandbox.read_file("f") == b"\xef\xbb\xbfcaf\xe9\r\n1\r\n2\r\ntwo\r\n"


async def test_search_includes_untracked_files_and_skips_ignored_files(agent_harness):
    await agent_harness.sandbox.run_command("git init -q; echo built > .gitignore")
    for path in ("top.py", "src/café.py", "src/notes.md", "built/out.py"):
        await agent_harness.sandbox.write_file(path, b"-x total42\n")
    all_matches, glob_matches, directory_matches, no_match_result, pattern_error = await run_tool_calls(
        agent_harness,
        call_tool("search", pattern=r"-x total\d+"),
        call_tool("search", pattern="total", glob="*.py"),
        call_tool("search", pattern="(?i)TOTAL", path="src", glob="*.md"),
        call_tool("search", pattern="absent"),
        call_tool("search", pattern="("),
    )
    assert [line.split(":")[0] for line in all_matches.splitlines()] == ["src/café.py", "src/notes.md", "top.py"]
    assert [line.split(":")[0] for line in glob_matches.splitlines()] == ["src/café.py", "top.py"]
    assert directory_matches == "src/notes.md:1:-x total42"
    assert no_match_result == "No matches."
    assert pattern_error.startswith("Error:")


async def test_shell_truncates_output_and_reports_the_exit_status(agent_harness):
    failure_result, long_result, binary_result, stdin_result, timeout_result = await run_tool_calls(
        agent_harness,
        call_tool("shell", command="echo no >&2; exit 3"),
        call_tool("shell", command="seq 1000000"),
        call_tool("shell", command=r"printf 'a\0b\377'"),
        call_tool("shell", command="cat"),
        call_tool("shell", command="sleep 100", timeout=0.2),
    )
    assert failure_result == "no\n[exit code 3]"
    assert len(long_result) < 31_000
    assert long_result.endswith("1000000\n[exit code 0]")
    assert "\0" not in binary_result
    assert stdin_result == "[exit code 0]"
    assert "stopped after 0.2 seconds" in timeout_result


async def test_search_expands_braces_and_reports_a_path_with_no_files(agent_harness):
    await agent_harness.sandbox.run_command("git init -q; echo needle > a.rs")
    braces_result, no_match_result, invalid_path_result = await run_tool_calls(
        agent_harness,
        call_tool("search", pattern="needle", glob="*.{toml,rs}"),
        call_tool("search", pattern="thread"),
        call_tool("search", pattern="needle", path="scr"),
    )
    assert braces_result == "a.rs:1:needle"
    assert no_match_result == "No matches."
    assert "Nothing was searched" in invalid_path_result


async def test_redaction_marker_cannot_overwrite_a_secret(agent_harness):
    original_content = b"a = 1\ntoken = glpat-" + b"x7Kq2mZ9vB4nR1tY6wLp3d"
    await agent_harness.sandbox.write_file("f", original_content)
    write_error, edit_error = await run_tool_calls(
        agent_harness,
        call_tool("write", path="f", content="a = 2\ntoken = [redacted]"),
        call_tool("edit", path="f", old="a = 1", new="a = [redacted]"),
    )
    assert "must not be written" in write_error
    assert "must not be written" in edit_error
    assert await agent_harness.sandbox.read_file("f") == original_content
