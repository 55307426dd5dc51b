"""The model script for every role in the demo. Like a real model, it reads only the conversation."""

import re
import shlex
import zlib

from kit_simulator.model import Conversation, Reply, call_tool, reply_with_text, select_next_reply
from kit_simulator.sample.project import EPICS, TASKS, Task

FALLBACK_REPLY = (
    "I am the demo's scripted model, so I cannot think about this. Start the demo with `--model` for a real one."
)


def generate_reply(conversation: Conversation) -> Reply:
    if "mr_set_status" not in conversation.tools:  # a job on the default branch, with no merge request
        replies = (
            _build_documenter_replies() if conversation.role == "documenter" else _build_split_replies(conversation)
        )
        return select_next_reply(conversation, *replies)
    if "owe a verdict" not in conversation.prompt:
        return reply_with_text(FALLBACK_REPLY)
    task = _find_task(conversation)
    builders_by_role = {
        "planner": _build_planner_replies,
        "reviewer": _build_reviewer_replies,
        "tester": _build_tester_replies,
    }
    build_replies = builders_by_role.get(conversation.role or "", _build_developer_replies)
    return select_next_reply(conversation, *build_replies(task, conversation))


def _find_task(conversation: Conversation) -> Task:
    """Return the sample task whose title is in the prompt, or a placeholder for any other title."""
    titles = re.findall(r"<task>\n# (?:Draft: )?(.*)", "\n".join(conversation.prompts))
    title = titles[-1] if titles else "Untitled"
    return next((task for task in TASKS if task.title == title), _build_placeholder_task(title))


def _build_placeholder_task(title: str) -> Task:
    module = f"placeholder_{zlib.crc32(title.encode()):08x}"
    test = ("test_title", f"self.assertEqual({module}.TITLE, {title!r})")
    code = f'"""Written by the scripted model, in place of real work."""\n\nTITLE = {title!r}\n'
    return Task(title, FALLBACK_REPLY, module, code, {"The placeholder names its task": test})


def _build_planner_replies(task: Task, _: Conversation) -> list[Reply]:
    plan = f"1. Add `{task.path}`.\n2. Cover each acceptance criterion in `{task.test_path}`."
    return [call_tool("search", pattern="def "), call_tool("mr_set_status", status="developing", summary=plan)]


def _build_developer_replies(task: Task, conversation: Conversation) -> list[Reply]:
    is_revision = "`changes-requested`, and you owe" in conversation.prompt
    is_flawed = task.flawed_code is not None and not is_revision
    message = "Address the review" if is_revision else task.title
    revision_comment = ""
    if is_revision and not task.flawed_code:
        # The task has only one version of its code, so this comment gives the revision a change to commit.
        revision_comment = f"\n# Revised at the request of a review ({len(conversation.prompts)}).\n"
    return [
        call_tool("write", path=task.path, content=task.flawed_code if is_flawed else task.code + revision_comment),
        call_tool("write", path=task.test_path, content=task.render_test_module(len(task.tests) - is_flawed)),
        call_tool("shell", command=f"python3 -m unittest; git add -A && git commit -m {shlex.quote(message)}"),
        call_tool("mr_set_status", status="review", summary=f"`{task.path}` is written, with tests."),
    ]


def _build_reviewer_replies(task: Task, conversation: Conversation) -> list[Reply]:
    read_call = call_tool("read", path=task.path)
    if (
        task.flawed_code
        and conversation.tool_calls
        and task.code.splitlines()[1].strip() not in conversation.tool_calls[0].result
    ):
        return [
            read_call,
            call_tool("report_finding", severity="blocking", path=task.path, **task.finding),
            call_tool("mr_set_status", status="changes-requested", summary="One acceptance criterion is not met."),
        ]
    next_status = "testing" if "- `testing`:" in conversation.prompt else "approved"
    return [read_call, call_tool("mr_set_status", status=next_status, summary="Nothing blocking is left.")]


def _build_tester_replies(task: Task, conversation: Conversation) -> list[Reply]:
    has_numbered_criteria = f"\n1. {next(iter(task.tests))}" in conversation.text
    proofs = [
        call_tool(
            "prove_criterion",
            criterion=str(number) if has_numbered_criteria else criterion,
            test=name,
            command=f"python3 -m unittest tests.test_{task.module}.Test.{name}",
            files=[task.test_path],
        )
        for number, (criterion, (name, _)) in enumerate(task.tests.items(), 1)
    ]
    return [*proofs, call_tool("mr_set_status", status="approved", summary="I named the test for each criterion.")]


def _build_split_replies(conversation: Conversation) -> list[Reply]:
    """Return the replies that split a spec into epics or an epic into tasks. An unknown one gets one placeholder."""
    parent = re.search(r"This is the (spec|epic) `(.+?)`, in (.+?)/\w+\.md", "\n".join(conversation.prompts))
    if parent is None or "has been split into so far" in conversation.prompt:
        return [reply_with_text(FALLBACK_REPLY)]
    kind, name, directory = parent.groups()
    if kind == "spec":
        epics = list(EPICS) if name == "checkout" else [(f"{name}-epic", f"All of {name}")]
        template = "---\nspec: {}\n---\n# {}\n\nThis is one part of the spec.\n"
        files = {f".slopkit/plans/epics/{epic}/EPIC.md": template.format(name, title) for epic, title in epics}
    else:
        sample_tasks = [tasks for (epic, _), tasks in EPICS.items() if epic == name]
        tasks = (
            {task.module: task for task in sample_tasks[0]}
            if sample_tasks
            else {f"{name}-task": _build_placeholder_task(f"Do {name}")}
        )
        files = {f"{directory}/tasks/{task_id}/TASK.md": _render_task_file(task) for task_id, task in tasks.items()}
    writes = (call_tool("write", path=path, content=content) for path, content in files.items())
    commit = call_tool("shell", command=f"git add -A && git commit -m {shlex.quote(f'Split {name}')}")
    return [*writes, commit, reply_with_text(f"I cut it into {len(files)}.")]


def _render_task_file(task: Task) -> str:
    front_matter = f"---\nblocked_by: [{task.blocked_by}]\n---\n" if task.blocked_by else ""
    return f"{front_matter}# {task.title}\n\n{task.description}\n"


def _build_documenter_replies() -> list[Reply]:
    list_command = "{ echo '# Modules'; echo; ls shop | sed -n 's/^\\([a-z].*\\)\\.py$/- `shop.\\1`/p'; } > MODULES.md"
    return [
        call_tool("shell", command=f"{list_command}; git add -A && git commit -m 'List the modules'"),
        reply_with_text("MODULES.md now lists every module of the shop."),
    ]
