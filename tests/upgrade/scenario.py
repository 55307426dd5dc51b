"""Takes an installation into as many stored states as possible, and kills its worker in the middle of its work.

Each state is a named case. `test_continuation.py` has what each case must do after an upgrade.
"""

import json
import signal
import threading
from datetime import UTC, datetime, timedelta

from kit_simulator.model import call_tool, combine_replies, reply_with_error, reply_with_refusal, reply_with_text
from tests.upgrade.agents import UNNAMED_CASE, commit_file, format_title, set_status
from tests.upgrade.installation import TIMEOUT_SECONDS, wait_until
from tests.upgrade.maintainer import Maintainer

START_TIME = datetime(2026, 3, 2, 8, tzinfo=UTC)
SWEEP_INTERVAL = timedelta(minutes=10)
MAX_REQUEST_COUNT = 4
# The operator's settings, which are the same after the upgrade.
SETTINGS = {"KIT_MODEL": "anthropic/claude-sonnet-4-6", "KIT_BUDGET_JOB_REQUESTS": str(MAX_REQUEST_COUNT)}
RECORDING_SETTINGS = {"KIT_CONCURRENCY": "12", "KIT_SWEEP_SECONDS": str(SWEEP_INTERVAL.total_seconds())}

CONFIG_PATH = ".slopkit/config.ts"
TEST_COMMAND = "! grep -rs BUG src"
ECHO_TOOL = {"description": "Prints its input.", "command": ["cat"]}
# It outlasts its timeout, so its effect becomes uncertain.
SEND_TOOL = {"description": "Sends a message.", "command": ["sleep", "600"], "writes": True, "timeoutSeconds": 1}
AUTOMATION_CONFIG = {
    "docs": "merge",
    "modes": {"idle": True, "plan": True},
    "schedules": [
        {"id": "tidy", "cron": "0 0,9 * * *", "title": format_title("schedule"), "prompt": "Remove dead code."},
        {"id": "yearly", "cron": "0 0 1 1 *", "title": format_title("yearly-schedule"), "prompt": "Update the year."},
    ],
    "watches": [
        {"id": "feed", "command": ["cat", "feed.json"], "flow": "handle", "intervalSeconds": 21600},
        {"id": "broken", "command": ["false"], "flow": "handle", "intervalSeconds": 604800},
        {"id": "suspended", "command": ["cat", "feed.json"], "flow": "handle", "intervalSeconds": 21600},
    ],
}
READ_README = call_tool("read", path="README.md")


def format_config(**config):
    return {CONFIG_PATH: f"export default {json.dumps({'docs': 'off'} | config, indent=2)};\n"}


def format_feed(*cases):
    events = [{"id": case, "title": format_title(case)} for case in cases]
    return {"feed.json": json.dumps({"cursor": len(events), "events": events}) + "\n"}


def format_work_item(case, front_matter="", body="Do the work."):
    return (f"---\n{front_matter}\n---\n" if front_matter else "") + f"# {format_title(case)}\n\n{body}\n"


def format_task(case, front_matter="", body="Do the work."):
    return {f".slopkit/plans/issues/tasks/{case}/TASK.md": format_work_item(case, front_matter, body)}


def format_spec(case):
    return {f".slopkit/specs/{case}/SPEC.md": format_work_item(case)}


def commit_epic(case, spec):
    return commit_file(f".slopkit/plans/epics/{case}/EPIC.md", format_work_item(case, f"spec: {spec}"), "Split")


PROJECT_FILES = {
    # Merge requests that wait for a user. `test_reindex.py` uses only this project.
    "group/reviews": {
        **format_config(test=TEST_COMMAND, approvePlans=True, agents={"reviewer": {"effort": "high"}}),
        ".slopkit/agents/reviewer.md": "Check rounding first.\n",
        ".slopkit/skills/money/SKILL.md": "---\nname: money\ndescription: For prices.\n---\nUse whole cents.\n",
    },
    "group/jobs": {
        **format_config(
            test=TEST_COMMAND,
            budget={"job": {"usd": 5}},
            agents={"auditor": {"model": "openai-chat/unpriced-model"}},
            tools={"echo": ECHO_TOOL, "send": SEND_TOOL},
        ),
        ".slopkit/agents/auditor.md": "---\ncommits: false\n---\nYou audit changes.\n",
        ".slopkit/flows/echo.yaml": "input: { type: object }\nstages: [{ name: echo, action: { tool: echo } }]\n",
        ".slopkit/flows/write.yaml": "stages: [{ name: write, action: agent }]\n",
        ".slopkit/flows/notify.yaml": """stages:
  - name: checks
    action:
      parallel: [{ name: left, action: { exec: ["true"] } }, { name: right, action: { exec: ["false"] } }]
      quorum: 1
  - { name: send, action: { tool: send } }
  - { name: echo, action: { tool: echo } }
""",
    },
    "group/pipelines": format_config(test="pipeline", train=["docs"]),
    "group/automation": {
        **format_config(**AUTOMATION_CONFIG),
        **format_feed("baseline-event"),
        ".slopkit/flows/handle.yaml": "input: { type: object }\nstages: [{ name: handle, action: agent }]\n",
    },
    "group/specs": format_config(docs="merge"),
    "group/paused": format_config(),
    "group/night": format_config(hours={"start": "00:00", "end": "02:00"}),
    "group/daily": format_config(budget={"day": {"tokens": 100}}),
    "group/invalid": {CONFIG_PATH: "export default { cycleLimit: 'many' };\n"},
}


class BlockedReply:
    """A reply that the model does not send until `release_reply` is called."""

    def __init__(self, reply):
        self._reply, self._is_requested, self._is_released = reply, threading.Event(), threading.Event()

    def __call__(self):
        self._is_requested.set()
        self._is_released.wait(TIMEOUT_SECONDS)
        return self._reply

    def wait_for_request(self):
        wait_until(self._is_requested.is_set, "a model request", timeout_seconds=60)

    def release_reply(self):
        self._is_released.set()


class Scenario:
    def __init__(self, installation):
        self.installation, self.maintainer = installation, Maintainer(installation)
        self.add_replies, self.process_jobs = installation.agents.add_replies, installation.process_jobs
        self.projects = {
            path.removeprefix("group/"): installation.add_project(path, {"README.md": "A project.\n", **files})
            for path, files in PROJECT_FILES.items()
        }
        self.job_ids = {}  # by case, for the cases that commands name by a job id
        self.metrics = {}
        self._blocked_replies = []

    def run_scenario(self):
        installation = self.installation
        try:
            installation.start_server("up")
            self.record_automation()
            self.record_time_limit()
            self.record_reviews()
            self.record_stopped_turns()
            self.record_parked_jobs()
            self.record_failures()
            self.record_flow_runs()
            self.record_pipelines()
            self.record_splits()
            self.record_paused_project()
            self.prepare_queued_jobs()
            # After this sweep, the next one finds none of the cases above among the recently updated.
            installation.clock.advance_time(SWEEP_INTERVAL)
            self.process_jobs()
            self.record_rate_limit()
            self.record_running_jobs()
            self.metrics = installation.describe_metrics()
            installation.stop_server(signal.SIGKILL)
        finally:
            for reply in self._blocked_replies:
                reply.release_reply()
        installation.gitlab.faults.clear()
        installation.start_server("acceptor")
        self.record_queued_jobs()
        installation.gitlab.wait_for_hooks()
        installation.stop_server()

    def block_reply(self, reply=READ_README):
        self._blocked_replies.append(BlockedReply(reply))
        return self._blocked_replies[-1]

    def open_merge_request(self, project_name, case, status=None, kind="task"):
        return self.maintainer.open_merge_request(self.projects[project_name], case, status, kind)

    def push_files(self, project_name, branch, files, subject="Change files"):
        return self.maintainer.push_files(self.projects[project_name], branch, files, subject)

    def start_flow(self, case, flow):
        input_file = self.installation.directory / "input.json"
        input_file.write_text(json.dumps({"title": format_title(case)}))
        arguments = (flow, "--project", "group/jobs", "--input", input_file, "--no-wait")
        self.job_ids[case] = self.installation.run_kit_json("run", *arguments)["job"]

    def wait_for_request(self, case, role):
        installation = self.installation
        installation.process_jobs_until(lambda: installation.agents.has_request(case, role), f"the {role} of {case}")

    def has_bot_note(self, issuable):
        return any(note.author is self.installation.bot for note in list(issuable.notes.values()))

    def record_automation(self):
        """An idle proposal, watches, a documentation pass and a repair of the default branch."""
        installation, project = self.installation, self.projects["automation"]
        proposal = format_work_item("idle-proposal", "risk: medium")
        commit_proposal = commit_file(".slopkit/plans/idle/tasks/proposal/TASK.md", proposal, "Propose")
        self.add_replies(UNNAMED_CASE, "scaffolder", commit_proposal, reply_with_text("One proposal."))
        for path in PROJECT_FILES:
            installation.run_kit("connect", path, "--token", installation.maintainer.token)
        installation.run_kit("project", "activate", "group/reviews")
        self.wait_for_request("idle-proposal", "planner")
        installation.run_kit("watch", "pause", "suspended")

        self.add_replies("handled-event", "developer", reply_with_text("Handled."))
        self.push_files("automation", "main", format_feed("baseline-event", "handled-event"), "Documented change")
        self.process_jobs()

        triage = {"kind": "lint-fix", "title": format_title("healing"), "files": ["README.md"]}
        self.add_replies(
            "triage", "planner", reply_with_text(f"Line 1 is too long.\n\n```json\n{json.dumps(triage)}\n```")
        )
        self.add_replies("healing", "planner", call_tool("ask_human", question="Which line length applies?"))
        self.maintainer.add_pipeline(project, "main", "failed", f"{format_title('triage')}: README.md:1: too long")
        self.process_jobs()

    def record_time_limit(self):
        """The same six hours bring the schedule's first tick and the watch's second poll."""
        reply = self.block_reply()
        self.add_replies("out-of-minutes", "reviewer", reply)
        self.open_merge_request("jobs", "out-of-minutes", "review", "docs")
        reply.wait_for_request()
        self.installation.clock.advance_time(timedelta(hours=6))
        reply.release_reply()
        self.wait_for_request("schedule", "planner")
        self.wait_for_request("handled-event", "developer")

    def record_reviews(self):
        """A work item that is approved after one review cycle, and merge requests that wait for a user."""
        maintainer = self.maintainer
        finding = {"severity": "blocking", "title": "The rounding is wrong", "path": "src/approved.txt", "line": 1}
        proof = {"criterion": "1", "test": "file exists", "command": "test -e src/approved.txt"}
        self.add_replies(
            "approved",
            "reviewer",
            combine_replies(call_tool("report_finding", **finding), set_status("changes-requested", "One finding.")),
            set_status("testing", "The review of approved."),
            reply_with_text("The rounding is correct."),
        )
        self.add_replies(
            "approved",
            "tester",
            combine_replies(call_tool("prove_criterion", **proof), set_status("approved", "One proof.")),
        )
        criteria = "Add the file.\n\n## Acceptance criteria\n\n- The file exists"
        self.push_files("reviews", "approved", format_task("approved", "risk: low", criteria))
        self.process_jobs()
        maintainer.set_labels(maintainer.get_merge_request("approved"), add=["design::approved"])
        self.push_files("reviews", "dependent", format_task("dependent", "blocked_by: [approved]"))
        self.process_jobs()
        maintainer.set_labels(maintainer.get_merge_request("dependent"), add=["design::approved"])
        maintainer.add_note(maintainer.get_merge_request("approved"), "@kit-reviewer Is the rounding correct?")

        self.add_replies("question", "planner", call_tool("ask_human", question="Which colour?"))
        self.open_merge_request("reviews", "question", "planning")
        self.open_merge_request("reviews", "plan", "planning")
        self.add_replies("blocked", "reviewer", set_status("blocked", "The licence is missing."))
        self.open_merge_request("reviews", "blocked", "review", "docs")
        self.process_jobs()

    def record_stopped_turns(self):
        """Turns that a user pauses or cancels between two model requests."""
        for case, command in (("paused", "@kit pause"), ("cancelled", "@kit stop"), ("paused-job", None)):
            reply = self.block_reply()
            self.add_replies(case, "reviewer", call_tool("shell", command=f"echo session of {case}"), reply)
            merge_request = self.open_merge_request("reviews" if command else "jobs", case, "review", "docs")
            reply.wait_for_request()
            if command:
                self.maintainer.add_note(merge_request, command)
            else:
                [job] = self.installation.run_kit_json("show", self.maintainer.get_reference(case))["jobs"]
                self.job_ids[case] = job["id"]
                self.installation.run_kit("pause", job["id"])
            self.process_jobs()

    def record_parked_jobs(self):
        """Jobs that wait for a grant, the next day, the running hours, a valid configuration or a closed blocker."""
        reads = [READ_README] * (MAX_REQUEST_COUNT - 1)
        self.add_replies("over-budget", "developer", commit_file("src/early.txt", "early", "Early work"), *reads)
        self.open_merge_request("jobs", "over-budget", "developing")
        self.add_replies("granted", "reviewer", READ_README, *reads)
        self.open_merge_request("jobs", "granted", "review", "docs")
        self.add_replies("daily-budget", "reviewer", READ_README)
        self.open_merge_request("daily", "daily-budget", "review", "docs")
        self.open_merge_request("night", "running-hours", "review", "docs")
        self.open_merge_request("invalid", "invalid-config", "review", "docs")

        self.add_replies("declined", "planner", set_status("blocked", "The task is obsolete."))
        self.push_files("jobs", "declined", format_task("declined"))
        self.process_jobs()
        self.push_files("jobs", "closed-blocker", format_task("closed-blocker", "blocked_by: [declined]"))
        self.process_jobs()
        self.maintainer.close_merge_request(self.maintainer.get_merge_request("declined"))

    def record_failures(self):
        """A mention that the model refuses, and a job that fails until its retries are used up."""
        self.add_replies("failed-mention", "reviewer", reply_with_refusal())
        self.maintainer.add_note(self.open_merge_request("jobs", "failed-mention"), "@kit-reviewer Is this safe?")

        # Only the job that opens the merge request adds an emoji to the note.
        issue = self.maintainer.open_issue(self.projects["reviews"], "retries-exhausted")
        path = f"/projects/{issue.project.id}/issues/{issue.iid}/notes/.*award_emoji"
        fault = self.installation.gitlab.faults.fail("POST", path, 400, times=None)
        self.maintainer.add_note(issue, "@kit-developer Fix this.")
        self.installation.process_jobs_until(lambda: self.has_bot_note(issue), "the report of the final failure")
        fault.cancel()

    def record_flow_runs(self):
        """Runs of `kit run`: one that opened a merge request, and two with an uncertain tool effect."""
        self.add_replies(
            "finished-run", "developer", commit_file("run.txt", "run", "Case finished-run"), reply_with_text("Done.")
        )
        self.add_replies("finished-run", "reviewer", call_tool("ask_human", question="Is the file needed?"))
        self.start_flow("finished-run", "write")
        self.start_flow("uncertain-stage", "notify")
        self.add_replies("uncertain-call", "developer", call_tool("send"))
        self.start_flow("uncertain-call", "write")
        self.process_jobs()

    def record_pipelines(self):
        """A reviewer that waits for a pipeline, and a merge train that verifies one merge request before another."""
        project = self.projects["pipelines"]
        self.open_merge_request("pipelines", "awaits-pipeline", "review")
        self.maintainer.add_pipeline(project, "awaits-pipeline", "running")
        for case in ("train-first", "train-second"):
            self.add_replies(case, "reviewer", set_status("approved"))
            self.open_merge_request("pipelines", case, "review", "docs")
            self.maintainer.add_pipeline(project, case, "success")
            self.process_jobs()  # the train may not merge into the protected branch, and reports that
        self.push_files("pipelines", "main", {"README.md": "A newer project.\n"})
        first = self.maintainer.get_merge_request("train-first")
        self.installation.process_jobs_until(lambda: len(first.versions) > 1, "the train to merge the target branch in")
        project.protections["main"].merge = 30
        self.maintainer.add_pipeline(project, "train-first", "running")

    def record_splits(self):
        """A finished split, and a split and a documentation pass that each ask for a grant in an issue."""
        self.add_replies(
            "split-spec", "scaffolder", commit_epic("queued-split", "split-spec"), reply_with_text("One epic.")
        )
        self.add_replies("queued-split", "reviewer", set_status("approved"))
        self.push_files("specs", "main", format_spec("split-spec"))
        self.process_jobs()
        self.add_replies("over-budget-split", "scaffolder", *[READ_README] * MAX_REQUEST_COUNT)
        self.add_replies("docs", "documenter", *[READ_README] * MAX_REQUEST_COUNT)
        self.push_files("specs", "main", format_spec("over-budget-split") | {"code.txt": "code\n"}, "Expensive change")

    def record_paused_project(self):
        """A paused project, in which a failed pipeline and a conflict each send an approved merge request back."""
        self.open_merge_request("paused", "failed-pipeline", "review")
        self.open_merge_request("paused", "conflict", "review")
        self.process_jobs()
        self.installation.run_kit("pause", "group/paused")
        self.maintainer.add_pipeline(self.projects["paused"], "failed-pipeline", "failed", "error: unused import")
        self.push_files("paused", "main", {"src/conflict.txt": "Other text.\n"})

    def prepare_queued_jobs(self):
        """Create what `record_queued_jobs` acts on."""
        self.push_files("reviews", "queued-notes", format_task("queued-notes"))
        for case in ("queued-mention", "queued-command"):
            self.open_merge_request("reviews", case)
        for case in ("edited-note", "cancelled-before-start", "queued-label"):
            self.open_merge_request("jobs", case)
        self.add_replies("queued-unblock", "reviewer", set_status("blocked", "The changelog is missing."))
        self.open_merge_request("jobs", "queued-unblock", "review", "docs")
        merge_request, guest = self.open_merge_request("jobs", "guest-mention"), self.installation.guest
        self.installation.gitlab.add_note(merge_request, guest, "@kit-reviewer Is this safe?")
        for case in ("queued-close", "queued-rebase", "merged"):
            self.add_replies(case, "reviewer", set_status("approved"))
            self.open_merge_request("jobs", case, "review", "docs")
        self.process_jobs()
        self.maintainer.accept_merge_request(self.maintainer.get_merge_request("merged"))
        self.maintainer.add_note(self.open_merge_request("jobs", "internal-note"), "@kit-tester Hi", internal=True)
        self.process_jobs()

    def record_rate_limit(self):
        """The auditor has a provider of its own, so no other case waits for this limit."""
        self.add_replies("rate-limited", "auditor", READ_README, reply_with_error(429, retry_after=3600))
        self.maintainer.add_note(self.open_merge_request("jobs", "rate-limited"), "@kit-auditor Is this licensed?")
        self.process_jobs()

    def record_running_jobs(self):
        """Leave jobs in the middle of a stage, or after a write to GitLab whose response has not arrived."""
        maintainer, gitlab = self.maintainer, self.installation.gitlab
        jobs_project, specs_project = self.projects["jobs"], self.projects["specs"]
        interruptions = []

        def interrupt_write(case, role, last_reply, path):
            """Lose the response to the first POST request to `path` that follows `last_reply`."""
            reply = self.block_reply(last_reply)
            self.add_replies(case, role, reply)
            interruptions.append((reply, path))

        def get_path(merge_request, suffix):
            return f"/projects/{jobs_project.id}/merge_requests/{merge_request.iid}/{suffix}$"

        # The test stage fails, so the first commit is in a checkpoint while the build stage runs again.
        before_comment, last_request = self.block_reply(), self.block_reply()
        commit_bug = commit_file("src/checkpoint.txt", "BUG", "Checkpointed work")
        self.add_replies("killed-in-stage", "developer", combine_replies(commit_bug, set_status("review")))
        self.add_replies("killed-in-stage", "developer", before_comment, READ_README, last_request)
        merge_request = self.open_merge_request("jobs", "killed-in-stage", "developing")
        before_comment.wait_for_request()
        maintainer.add_note(merge_request, "Keep the file short.")
        gitlab.wait_for_hooks()
        before_comment.release_reply()
        last_request.wait_for_request()

        merge_request = self.open_merge_request("jobs", "killed-after-reply")
        path = get_path(merge_request, r"discussions/\w+/notes")
        interrupt_write("killed-after-reply", "reviewer", reply_with_text("It is safe."), path)
        maintainer.add_note(merge_request, "@kit-reviewer Is this safe?")

        finding = call_tool(
            "report_finding", severity="nit", title="A typo", path="src/killed-after-finding.txt", line=1
        )
        for case, reply, suffix in (
            ("killed-after-finding", combine_replies(finding, set_status("approved")), "discussions"),
            ("killed-after-approval", set_status("approved"), "approve"),
            ("killed-after-block", set_status("blocked", "The design is missing."), "notes"),
        ):
            merge_request = self.open_merge_request("jobs", case)
            interrupt_write(case, "reviewer", reply, get_path(merge_request, suffix))
            maintainer.set_labels(merge_request, add=["kit::docs", "status::review"])
        # The last one's status note has the same path as the note whose response must be lost.
        wait_until(lambda: self.has_bot_note(merge_request), "the status note")

        self.add_replies("killed-in-split", "scaffolder", commit_epic("split-child", "killed-in-split"))
        interrupt_write(
            "killed-in-split", "scaffolder", reply_with_text("One epic."), f"/projects/{specs_project.id}/issues$"
        )
        self.push_files("specs", "main", format_spec("killed-in-split"))

        reply = combine_replies(commit_file("src/pushed.txt", "pushed", "Pushed work"), set_status("review"))
        interrupt_write("killed-after-push", "developer", reply, "/jobs.git/git-receive-pack")
        self.open_merge_request("jobs", "killed-after-push", "developing")

        for reply, _ in interruptions:
            reply.wait_for_request()
        merge_request = self.open_merge_request("jobs", "killed-after-command")
        gitlab.faults.lose_reply("POST", get_path(merge_request, r"discussions/\w+/notes"), seconds=None)
        maintainer.add_note(merge_request, "@kit status")
        for reply, path in interruptions:
            gitlab.faults.lose_reply("POST", path, seconds=None)
            reply.release_reply()

        def count_lost_responses():
            return sum(request.fault == "lose_reply" for request in [*gitlab.requests, *gitlab.git_requests])

        # The worker's HTTP timeout is 65 seconds, after which it would retry.
        wait_until(lambda: count_lost_responses() > len(interruptions), "the interrupted writes", timeout_seconds=50)

    def record_queued_jobs(self):
        """Act while only the acceptor runs, so that each job stays queued."""
        installation, maintainer = self.installation, self.maintainer
        get_merge_request = maintainer.get_merge_request
        maintainer.add_note(get_merge_request("queued-mention"), "@kit-tester Is this tested?")
        maintainer.add_note(get_merge_request("queued-command"), "@kit status")
        maintainer.add_note(maintainer.get_issue("queued-notes"), "A comment for the notes file.")
        maintainer.open_issue(self.projects["reviews"], "queued-issue", ["kit::task"])
        self.push_files("reviews", "queued-sync", format_task("queued-sync"))

        note = maintainer.add_note(get_merge_request("edited-note"), "A remark.")
        maintainer.edit_note(note, "@kit-reviewer A remark.")
        maintainer.close_merge_request(get_merge_request("queued-close"))
        maintainer.rebase_merge_request(get_merge_request("queued-rebase"))
        maintainer.set_labels(get_merge_request("queued-unblock"), remove=["status::blocked"])
        for case in ("queued-label", "cancelled-before-start"):
            maintainer.set_labels(get_merge_request(case), add=["kit::docs", "status::review"])
        installation.gitlab.wait_for_hooks()
        installation.run_kit("cancel", maintainer.get_reference("cancelled-before-start"))
        installation.run_kit("grant", maintainer.get_reference("granted"), "1")
        self.start_flow("queued-run", "echo")

        maintainer.accept_merge_request(get_merge_request("queued-split"))
        feed = format_feed("baseline-event", "handled-event", "new-event")
        self.push_files("automation", "main", feed, "Undocumented change")
        maintainer.add_pipeline(self.projects["automation"], "main", "failed", "README.md:1: too long")
