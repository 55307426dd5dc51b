"""Measures a tool call's round trip in the default sandbox, from one model request to the next.

This includes parsing the response, recording usage, writing the transcript, saving the session, running the tool and
building the next request. The case with a long session shows the costs that grow with the session.
"""

import itertools
import statistics
import time

from benchmarks import harness
from benchmarks.installation import SMALL_PROJECT_FILES, Installation, run_installation
from kit_simulator.gitlab.model import Project
from kit_simulator.model import Reply, call_tool, select_next_reply

CALL_COUNT = 30
TOOL_CALLS = {
    "`shell`": call_tool("shell", command="true"),
    "`read`": call_tool("read", path="README.md"),
    "`search`": call_tool("search", pattern="project"),
}
LONG_FILE_TEXT = "".join(f"Line {index} of a long file.\n" for index in range(150))


def measure_round_trips(
    installation: Installation, project: Project, reply: Reply, earlier_read_count: int = 0
) -> harness.Sample:
    replies = [*[call_tool("read", path="long.txt")] * earlier_read_count, *[reply] * (CALL_COUNT + 1)]
    installation.model.script = lambda conversation: select_next_reply(conversation, *replies)
    start_time = time.monotonic()
    installation.gitlab.add_note(
        installation.open_merge_request(project), installation.maintainer, "@kit-reviewer Look around."
    )
    installation.drain_queue()
    requests = installation.list_model_requests(start_time)[earlier_read_count + 1 :]
    assert not any(call.result.startswith("Error") for call in requests[-1].conversation.tool_calls)
    intervals = [after.received_at - before.received_at for before, after in itertools.pairwise(requests)]
    assert len(intervals) == CALL_COUNT
    return {"ms": 1000 * statistics.median(intervals), "Tokens in the session": requests[-1].usage.input}


def main(round_count: int = 3) -> None:
    with run_installation() as installation:
        project = installation.add_project(SMALL_PROJECT_FILES | {"long.txt": LONG_FILE_TEXT})
        contenders = {
            name: lambda reply=reply: measure_round_trips(installation, project, reply)
            for name, reply in TOOL_CALLS.items()
        }
        contenders["`shell`, after 80 reads"] = lambda: measure_round_trips(
            installation, project, TOOL_CALLS["`shell`"], 80
        )
        print(harness.format_table("A tool call", harness.run_interleaved(contenders, round_count)))
