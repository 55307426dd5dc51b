"""Renders views as styled lines for a terminal. No text is parsed as Rich markup, and multi-line text is indented."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from kit_console.terminal.output import escape_control_characters
from kit_core.views.formatting import format_job_sentence, format_timestamp, summarize_job_reason
from kit_core.views.types import (
    ActivityView,
    AttentionItem,
    EvidenceView,
    ExplainedEventView,
    Explanation,
    InstallationView,
    IssuableView,
    JobDetailView,
    JobRow,
    JobView,
    ProjectDetailView,
    ProjectQueueView,
    ProjectView,
    StageView,
    TranscriptEntryView,
    WorkItemNode,
    WorkItemTreeView,
)

type Lines = Iterator[str | Text]
type _StyledText = tuple[str, str]  # a text and its Rich style

_STATE_STYLES = frozendict(
    {
        **dict.fromkeys(("running", "queued", "applied"), "cyan"),
        **dict.fromkeys(("done", "passed", "approved", "merged"), "green"),
        **dict.fromkeys(("failed", "blocked", "uncertain"), "red"),
        **dict.fromkeys(("waiting", "parked", "paused", "interrupted", "changes-requested"), "yellow"),
        **dict.fromkeys(("cancelled", "ignored", "duplicate", "skipped", "pending"), "dim"),
    }
)
_ENTRY_STYLES = frozendict(prompt="dim", thinking="dim italic", tool_call="cyan", tool_result="dim", notice="yellow")
_TRUNCATED_ENTRY_KINDS = ("prompt", "tool_result", "output", "diff")
_MAX_LINE_COUNT = 12
_MAX_LINE_LENGTH = 400


def _build_line(*parts: object) -> Text:
    """Concatenate the truthy `parts`, each of which is a value or a `_StyledText`.

    Newlines become spaces, so untrusted text cannot forge a line of output.
    """
    styled_parts = (part if isinstance(part, tuple) else (part, "") for part in parts if part)
    return Text.assemble(
        *((escape_control_characters(str(value)).replace("\n", " "), style) for value, style in styled_parts)
    )


def _style_state(state: str, width: int = 0) -> _StyledText:
    return f"{state:<{width}}", _STATE_STYLES.get(state, "")


def _render_section(title: str, lines: Iterable[Text]) -> Lines:
    """Yield `lines` indented under `title`, or nothing if `lines` is empty."""
    if body := list(lines):
        yield ""
        yield Text(title, "bold")
        yield from (Text("  ") + line for line in body)


def _render_block(text: str, style: str = "", indent: str = "  ") -> list[Text]:
    return [Text(indent) + Text(line, style) for line in escape_control_characters(text).rstrip().split("\n")]


def _format_location(view: JobRow | AttentionItem) -> str:
    """Return the project and lane of `view`, as in `group/project!12` or `group/project docs`."""
    lane = view["lane"] or ""
    separator = "" if not lane or lane.startswith(("!", "#")) else " "
    return f"{view['project'] or view['project_id']}{separator}{lane}"


def render_job_state(job: JobView) -> Text:
    return _build_line((format_job_sentence(job), _STATE_STYLES.get(job["state"], "")))


def _render_job_row(job: JobView, *, should_show_location: bool = True) -> Text:
    reason = job["waits_for"] or summarize_job_reason(job)
    return _build_line(
        f"{job['id']:>6}  ",
        _style_state(job["state"], 10),
        f"{job['role'] or job['flow']:<11} ",
        should_show_location and f"{_format_location(job)}  ",
        reason and (f"for {reason}  " if job["state"] == "parked" else f"{reason}  "),
        job["cost"]["tokens"] and (job["cost"]["text"], "dim"),
    )


def render_explanation(explanation: Explanation) -> Lines:
    yield _build_line((explanation["subject"], "bold"))
    yield from map(_build_line, explanation["answer"])
    yield from _render_section("Events", (line for event in explanation["events"] for line in _render_event(event)))
    cause_lines = (
        _build_line(f"{cause['key']} in job {cause['job_id']}: {cause['dropped']}") for cause in explanation["dropped"]
    )
    yield from _render_section("Not acted on", cause_lines)
    yield from _render_section(
        "Jobs", (_render_job_row(job, should_show_location=False) for job in explanation["jobs"])
    )


def _render_event(event: ExplainedEventView) -> Iterator[Text]:
    attribution = f" by {event['actor']}" if event["actor"] else ""
    yield _build_line((format_timestamp(event["at"]), "dim"), f"  {event['summary']}{attribution} ({event['source']})")
    yield _build_line("    ", _style_state(event["outcome"]), f": {event['reason']}")
    yield from (_build_line(f"    -> {clause}") for clause in event["became"])


def _render_activity(activity: ActivityView) -> Lines:
    worker_status = "Workers are running" if activity["workers"]["alive"] else ("No worker is running", "red")
    yield _build_line(worker_status, f". Today: {activity['today']['text']}.")
    yield from _render_section("Needs a person", map(_render_attention_item, activity["attention"]))
    yield from _render_section("Running", map(_render_job_row, activity["running"]))
    waiting_title = "Waiting (truncated)" if activity["more_open"] else "Waiting"
    yield from _render_section(waiting_title, map(_render_job_row, activity["waiting"]))
    delayed_jobs = [job for job in activity["housekeeping"] if job["reason"]]
    yield from _render_section("Delayed housekeeping", map(_render_job_row, delayed_jobs))
    yield from _render_section("Finished lately", map(_render_job_row, activity["recent"]))


def _render_attention_item(item: AttentionItem) -> Text:
    return _build_line(
        (_format_location(item), "bold"),
        item["job_id"] and f" job {item['job_id']}",
        f"  {item['title']}: {item['reason']}",
    )


def list_project_flags(project: ProjectView | ProjectQueueView) -> list[str]:
    """Return those of "active", "paused" and "config error" that apply to `project`."""
    flags = {"active": project["active"], "paused": project["paused"], "config error": project["config_error"]}
    return [name for name, value in flags.items() if value]


def _style_project_flags(project: ProjectView) -> _StyledText:
    return "".join(f"  [{flag}]" for flag in list_project_flags(project)), "yellow"


def render_installation(installation: InstallationView) -> Lines:
    yield from _render_activity(installation)
    project_lines = [
        _build_line(project["path"], _style_project_flags(project)) for project in installation["projects"]
    ]
    yield from _render_section("Projects", project_lines or [Text("None yet. `kit connect PROJECT` connects one.")])


def render_project(project: ProjectDetailView) -> Lines:
    yield _build_line((project["path"], "bold"), _style_project_flags(project), f"  {project['web_url']}")
    yield from _render_activity(project)
    spec_lines = (
        _build_line(
            f"{project['path']}:{spec['id']}  {spec['title']}  ({spec['tasks_done']} of {spec['tasks']} tasks done)"
        )
        for spec in project["specs"]
    )
    yield from _render_section("Specs", spec_lines)
    schedule_lines = (
        _build_line(f"{schedule['id']}  {schedule['cron']}  next: {schedule['next']}")
        for schedule in project["schedules"]
    )
    yield from _render_section("Schedules", schedule_lines)
    watch_lines = (
        _build_line(f"{watch['id']}  {watch['state']}  ", watch["error"] and (watch["error"], "red"))
        for watch in project["watches"]
    )
    yield from _render_section("Watches", watch_lines)
    failure_lines = (_build_line(f"{task['name']}: {task['error']}") for task in project["failing_duties"])
    yield from _render_section("Failing periodic tasks", failure_lines)


def render_work_item_tree(view: WorkItemTreeView) -> Lines:
    root = view["tree"]
    progress = f"{root['tasks_done']} of {root['tasks']} tasks done"
    yield _build_line((view["project"], "bold"), f"  {progress}. {view['cost']['text']}.")
    yield from _render_work_item_node(root, "", "")


def _render_work_item_node(node: WorkItemNode, prefix: str, child_indent: str) -> Lines:
    """Yield the line of `node` after `prefix`, and then the lines of its descendants after `child_indent`."""
    open_blockers = ", ".join(blocker["id"] for blocker in node["blockers"] if not blocker["done"])
    yield _build_line(
        prefix,
        (node["id"], "bold"),
        node["merge_request"] and f" !{node['merge_request']}",
        "  ",
        _style_state("done" if node["done"] else node["status"] or node["state"]),
        f"  {node['title']}",
        open_blockers and (f"  blocked by {open_blockers}", "yellow"),
        not open_blockers and node["waiting"] and (f"  waits for {node['waiting']}", "dim"),
    )
    for child in node["children"]:
        connector, continuation = ("└─ ", "   ") if child is node["children"][-1] else ("├─ ", "│  ")
        yield from _render_work_item_node(child, child_indent + connector, child_indent + continuation)


def render_issuable(issuable: IssuableView) -> Lines:
    merge_request = issuable["merge_request"]
    full_reference = f"{issuable['project']}{issuable['reference']}"
    yield _build_line(
        (full_reference, "bold"), merge_request and f"  {merge_request['title']}", f"  {issuable['web_url']}"
    )
    if merge_request:
        is_open = merge_request["state"] == "opened"
        state = (merge_request["status"] or "no status") if is_open else merge_request["state"]
        cycle = f"cycle {merge_request['cycles']} of {issuable['cycle_limit']}"
        yield _build_line(_style_state(state), f", {cycle}, {issuable['cost']['text']}")
        if merge_request["waiting"]:
            yield _build_line((f"Waits for {merge_request['waiting']}", "yellow"))
    if issuable["evidence"]:
        yield from _render_section("Evidence", _render_evidence(issuable["evidence"]))

    stalled_housekeeping = [job for job in issuable["housekeeping"] if job["state"] in ("paused", "parked", "failed")]
    jobs = sorted([*issuable["jobs"], *stalled_housekeeping], key=lambda job: job["id"])
    title = "Latest jobs" if issuable["more_jobs"] else "Jobs"
    yield from _render_section(title, (_render_job_row(job, should_show_location=False) for job in jobs))
    if not jobs:
        yield _build_line(f"No agent has had a job here. `kit why '{full_reference}'` says why.")


def _render_evidence(evidence: EvidenceView) -> Iterator[Text]:
    if (check := evidence["check"]) and check["command"]:
        label = f"`{check['command']}` on {check['sha'][:8]}"
        yield _render_outcome(label, has_passed=check["passed"], is_current=check["current"])
    if evidence["ci"] != "none":
        yield _build_line("pipeline: ", _style_state(evidence["ci"]))
    for verdict in evidence["verdicts"]:
        yield _render_outcome(verdict["status"], has_passed=verdict["passed"], is_current=verdict["current"])
    for proof in evidence["proofs"]:
        conclusion = "proven" if proof["before"] == "failed" else "still holds"
        yield _build_line((conclusion, "green") if proof["proves"] else ("no proof", "red"), f": {proof['criterion']}")
    for weakened_test in evidence["weakened"]:
        yield _build_line(("weakened", "red"), f": {weakened_test}")


def _render_outcome(label: str, *, has_passed: bool, is_current: bool) -> Text:
    state = _style_state("passed" if has_passed else "failed")
    return _build_line(f"{label}: ", state, not is_current and " (for an earlier commit)")


def render_job_details(job: JobDetailView) -> Lines:
    description = f"  {job['role'] or 'no agent'} / {job['flow']}  {_format_location(job)}  "
    yield _build_line((f"Job {job['id']}", "bold"), description, job["title"])
    yield render_job_state(job)
    timestamps = {"created": job["created_at"], "started": job["started_at"], "finished": job["finished_at"]}
    timeline = ", ".join(f"{name} {format_timestamp(timestamp)}" for name, timestamp in timestamps.items() if timestamp)
    yield _build_line((f"{timeline}; attempt {job['attempt']}, {job['failures']} failed", "dim"))
    if job["error"]:
        yield from _render_section("Last failure", _render_block(job["error"], indent=""))
    remedy = f"`kit resume {job['id']} --run-again` if it did not happen, or `--output FILE` if it did"
    yield from _render_section("Uncertain", (_build_line(f"{step['key']}: {remedy}") for step in job["uncertain"]))
    if job["graph"]:
        yield from _render_section("Flow", _render_stages(job["graph"]["stages"]))
    cause_lines = (
        _build_line(cause["key"], cause["dropped"] and f"  not acted on: {cause['dropped']}") for cause in job["causes"]
    )
    yield from _render_section("Causes", cause_lines)
    cost_lines = (_build_line(f"{model}: {cost['text']}") for model, cost in job["models"].items())
    yield from _render_section("Cost", cost_lines)


def _render_stages(stages: Sequence[StageView], indent: str = "") -> Iterator[Text]:
    for stage in stages:
        run_count = len(stage["runs"])
        yield _build_line(
            indent,
            _style_state(stage["state"], 12),
            f"{stage['name']}  ",
            (stage["does"], "dim"),
            run_count > 1 and f"  {run_count} runs",
        )
        if stage["state"] == "failed":
            failure = stage["runs"][-1]["result"].get("failure", "")
            yield from _render_block(failure, indent=f"{indent}    ")[:_MAX_LINE_COUNT]
        yield from _render_stages(stage["parallel"], f"{indent}  ")


def render_transcript_entries(
    entries: Sequence[TranscriptEntryView], previous_step: str | None, should_print_full_text: bool
) -> Lines:
    """Yield the lines of `entries`, with a heading wherever the step changes, starting from `previous_step`."""
    for entry in entries:
        if entry["step"] != previous_step:
            previous_step = entry["step"]
            yield _build_line((f"== {entry['step']}", "bold"))
        yield _render_entry_header(entry)
        if text := entry["text"].rstrip():
            if not should_print_full_text and entry["kind"] in _TRUNCATED_ENTRY_KINDS:
                text = _truncate_entry_text(text)
            yield from _render_block(text, _ENTRY_STYLES.get(entry["kind"], ""))


def _render_entry_header(entry: TranscriptEntryView) -> Text:
    data = entry["data"]
    time_of_day = entry["at"][11:19]
    outcome = ""
    if "exit_code" in data:
        outcome = f" (exit {data['exit_code']})"
    elif data.get("failed"):
        outcome = " (failed)"
    kind_label = f" {entry['kind'].replace('_', ' ')} "
    return _build_line((time_of_day, "dim"), (kind_label, "bold"), data.get("command") or data.get("name"), outcome)


def _truncate_entry_text(text: str) -> str:
    """Omit the middle lines of a long `text`, and the end of each long line."""
    lines = text.split("\n")
    if len(lines) > _MAX_LINE_COUNT + 1:
        edge_count = _MAX_LINE_COUNT // 2
        lines[edge_count:-edge_count] = [f"[{len(lines) - _MAX_LINE_COUNT} more lines; --full shows them]"]
    return "\n".join(line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}…" for line in lines)
