"""Measures the input tokens that miss the provider's prompt cache, over a task with three review cycles.

The scripted model applies the providers' documented caching rules to the worker's requests. Each request advances the
cache's clock by a minute. The baseline is the same product, script and caching, but deletes each session after its
turn, so that every cycle sends the whole context again.

The saving depends on what a model rereads, so there are two scripts: one reads each file once per session, and one
reads every file in every cycle.
"""

import itertools
import time
from functools import partial

from benchmarks import harness
from benchmarks.installation import MODEL, SMALL_PROJECT_FILES, Installation, call_set_status, run_installation
from kit_simulator.model import Conversation, Reply, call_tool, combine_replies, select_next_reply

REVIEW_CYCLE_COUNT = 3
MODELS = (MODEL, "openai/gpt-6.1-sol")
MISSED_COLUMN = "Tokens that missed"
TASK_TEXT = "Apply each discount before tax, and round the total once. " * 30


def build_module_source(name: str, function_count: int) -> str:
    return "".join(
        f"def {name}_{index}(cart):\n    return sum(line.price * {index} for line in cart)\n\n"
        for index in range(function_count)
    )


SOURCES = {
    f"shop/{name}.py": build_module_source(name, 80) for name in ("cart", "tax", "price", "stock", "receipt", "order")
}


class ReviewScript:
    """Each role reads six files of 240 lines. The change has 300 lines, and each round of review adds 30."""

    def __init__(self, installation: Installation, *, should_delete_sessions: bool, should_reread: bool) -> None:
        self._installation = installation
        self._should_delete_sessions = should_delete_sessions
        self._should_reread = should_reread
        self._review_count = 0

    def __call__(self, conversation: Conversation) -> Reply:
        role, review_count = conversation.role, self._review_count
        if self._should_delete_sessions:
            self._installation.execute_sql("DELETE FROM sessions WHERE name <> %s", role)
        has_read_files = len(conversation.prompts) > 1 and not self._should_reread
        replies = [] if has_read_files else [combine_replies(*(call_tool("read", path=path) for path in SOURCES))]
        if role == "developer":
            content = build_module_source(f"discount{review_count}", 10 if review_count else 100)
            replies.append(call_tool("write", path=f"shop/discount{review_count}.py", content=content))
            replies += [call_tool("shell", command="git add -A && git commit -qm Work"), call_set_status("review")]
        elif role == "reviewer" and review_count < REVIEW_CYCLE_COUNT - 1:
            replies.append(
                call_tool("report_finding", severity="blocking", title=f"Fault {review_count}", body=TASK_TEXT[:400])
            )
            replies.append(call_set_status("changes-requested"))
        else:
            replies.append(
                call_set_status({"planner": "developing", "reviewer": "testing"}.get(role, "approved"), TASK_TEXT[:800])
            )
        reply = select_next_reply(conversation, *replies)
        self._review_count += role == "reviewer" and reply is replies[-1]
        return reply


def measure_task(
    installation: Installation,
    clock_minutes: list[int],
    model: str,
    *,
    should_delete_sessions: bool,
    should_reread: bool,
) -> harness.Sample:
    clock_minutes[0] += 24 * 60  # expires the cache entries of the previous run
    installation.model.script = ReviewScript(
        installation, should_delete_sessions=should_delete_sessions, should_reread=should_reread
    )
    project = installation.add_project(
        SMALL_PROJECT_FILES | SOURCES | {".slopkit/config.ts": f'export default {{ model: "{model}" }}\n'}
    )
    start_time, approved_count = time.monotonic(), installation.count_approved()
    installation.start_task(installation.open_merge_request(project, TASK_TEXT))
    installation.drain_queue()
    assert installation.count_approved() == approved_count + 1
    turns = [
        list(requests)
        for _, requests in itertools.groupby(
            installation.list_model_requests(start_time), lambda request: request.conversation.role
        )
    ]
    assert len(turns) == 2 + 2 * REVIEW_CYCLE_COUNT
    usages = [request.usage for turn in turns for request in turn]
    later_missed_tokens = sum(request.usage.input - request.usage.cached for turn in turns[3:-1] for request in turn)
    [(usd,)] = installation.execute_sql("SELECT sum(usd) FROM spend WHERE project_id = %s", project.id)
    input_tokens = sum(usage.input for usage in usages)
    return {
        MISSED_COLUMN: input_tokens - sum(usage.cached for usage in usages),
        "Of them, in rounds 2 and 3": later_missed_tokens,
        "Tokens sent": input_tokens,
        "US cents": 100 * usd,
    }


def main(round_count: int = 1) -> None:
    clock_minutes = [0]

    def advance_cache_clock() -> float:
        clock_minutes[0] += 1
        return 60 * clock_minutes[0]

    with run_installation(cache_clock=advance_cache_clock) as installation:
        for model, should_reread in itertools.product(MODELS, (False, True)):
            contenders = {
                name: partial(
                    measure_task,
                    installation,
                    clock_minutes,
                    model,
                    should_delete_sessions=should_delete_sessions,
                    should_reread=should_reread,
                )
                for name, should_delete_sessions in (("Kit Agency", False), ("A fresh session each round", True))
            }
            results = harness.run_interleaved(contenders, round_count)
            title = f"{model}, reading {'all in each round' if should_reread else 'each file once'}"
            print(harness.format_table(title, results))
            print(harness.format_comparison(results, MISSED_COLUMN, goal=2, is_higher_better=False), end="\n\n")
