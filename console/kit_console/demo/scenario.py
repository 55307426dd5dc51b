"""Acts as the demo's user through GitLab's API: submits one task, then pushes a spec and merges its results."""

import time
from collections import Counter
from collections.abc import Iterator
from threading import Event

import gitlab
from gitlab.v4.objects import ProjectMergeRequest
from rich.console import Console

from kit_console.demo.activity import TimelinePrinter, get_latest_bot_note, is_ready_to_merge
from kit_console.demo.environment import DemoEnvironment
from kit_core.errors import KitError
from kit_simulator.sample import FIRST_TASK, SPEC, SPEC_PATH

_POLL_INTERVAL_SECONDS = 0.3
_SCRIPTED_MODEL_TIMEOUT_SECONDS = 180
_REAL_MODEL_TIMEOUT_SECONDS = 1800


def run_demo_scenario(environment: DemoEnvironment, stop_event: Event) -> None:
    """Run the scenario and print its timeline.

    Raises KitError if a merge request is blocked, a part of the scenario times out, or `stop_event` is set.
    """
    console = Console(highlight=False)
    scenario = _Scenario(environment, console, stop_event)
    model_description = environment.model or "scripted: its responses are fixed and cost nothing"
    console.print(f"[bold]Kit Agency[/] on a simulated GitLab. The model is {model_description}.")
    console.print("The acceptor, Postgres, the worker, the sandbox, git and the tests are real.\n")
    task_iid = scenario.run_task()
    scenario.run_spec(task_iid)
    console.print("To explore it yourself, run [bold]kit demo --serve[/].")


class _Scenario:
    def __init__(self, environment: DemoEnvironment, console: Console, stop_event: Event) -> None:
        client = gitlab.Gitlab(environment.gitlab.url, private_token=environment.users["maintainer"].token, timeout=30)
        self._project = client.projects.get(environment.project.id)
        self._environment = environment
        self._console = console
        self._timeline = TimelinePrinter(console)
        self._stop_event = stop_event

    def run_task(self) -> int:
        """Open a merge request for a task, wait until it is ready to merge, and return its iid."""
        self._project.branches.create({"branch": "discounts", "ref": "main"})
        iid: int = self._project.mergerequests.create(
            {
                "source_branch": "discounts",
                "target_branch": "main",
                "title": f"Draft: {FIRST_TASK.title}",
                "description": FIRST_TASK.description,
            }
        ).iid
        self._project.mergerequests.update(iid, {"add_labels": "kit::task"})
        self._timeline.print_entry("you", f"open !{iid} “{FIRST_TASK.title}” and label it kit::task")

        merge_request = next(ready[0] for ready in self._poll_ready_merge_requests() if ready)
        approvers = ", ".join(approval["user"]["username"] for approval in merge_request.approvals.get().approved_by)
        self._timeline.print_entry("gitlab", f"!{iid} is approved by {approvers} at {merge_request.sha[:8]}", "green")
        self._timeline.print_status_note(merge_request)
        self._timeline.print_entry("you", f"leave !{iid} for later, and write a spec")
        return iid

    def run_spec(self, task_iid: int) -> None:
        """Push a spec and merge each ready merge request, except `task_iid` and the docs, until no work remains."""
        action = {"action": "create", "file_path": SPEC_PATH, "content": SPEC}
        self._project.commits.create(
            {"branch": "checkout", "start_branch": "main", "commit_message": "Add a spec", "actions": [action]}
        )
        self._timeline.print_entry("you", f"push {SPEC_PATH} on a branch; from here on you only read and merge")

        merged_counts: Counter[str] = Counter()  # by label
        docs_iid = None
        for ready_merge_requests in self._poll_ready_merge_requests():
            for merge_request in ready_merge_requests:
                if "kit::docs" in merge_request.labels:
                    docs_iid = merge_request.iid
                elif merge_request.iid != task_iid:
                    self._project.mergerequests.get(merge_request.iid).merge(sha=merge_request.sha)
                    self._timeline.print_entry("you", f"merge !{merge_request.iid}", "green")
                    merged_counts.update(merge_request.labels)
            if (
                merged_counts["kit::task"]
                and (docs_iid or self._is_idle_without_docs())
                and not self._has_open_issues()
            ):
                break

        merged_summary = (
            f"{merged_counts['kit::spec']} spec, {merged_counts['kit::epic']} epics, {merged_counts['kit::task']} tasks"
        )
        docs_summary = f"Barbara's docs wait in !{docs_iid}." if docs_iid else "Barbara found nothing to change."
        self._console.print(f"\n[bold green]Merged: {merged_summary}.[/] {docs_summary}")

    def _poll_ready_merge_requests(self) -> Iterator[list[ProjectMergeRequest]]:
        """On each poll, print new activity and yield the open merge requests that are ready to merge."""
        timeout_seconds = _REAL_MODEL_TIMEOUT_SECONDS if self._environment.model else _SCRIPTED_MODEL_TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            if self._stop_event.wait(_POLL_INTERVAL_SECONDS):
                raise KitError("the demo was stopped before its scenario finished")
            ready_merge_requests = []
            for merge_request in self._project.mergerequests.list(state="opened", sort="asc", get_all=True):
                self._timeline.print_new_activity(merge_request)
                if "status::blocked" in merge_request.labels:
                    reason = get_latest_bot_note(merge_request)
                    raise KitError(f"the demo's merge request !{merge_request.iid} is blocked:\n{reason}")
                if "status::approved" in merge_request.labels and is_ready_to_merge(merge_request):
                    ready_merge_requests.append(merge_request)
            yield ready_merge_requests
        raise KitError(f"the demo's scenario timed out after {timeout_seconds} seconds")

    def _has_open_issues(self) -> bool:
        return bool(self._project.issues.list(state="opened", get_all=True))

    def _is_idle_without_docs(self) -> bool:
        """Return whether all jobs have finished without opening a docs merge request."""
        if self._environment.has_active_jobs():
            return False
        return not self._project.mergerequests.list(labels="kit::docs", get_all=True)
