"""Chooses the `--json` commands that a recording holds, and runs them on a restored database with no worker."""

import json
import re
import subprocess
from contextlib import chdir

from tests.upgrade.agents import parse_case
from tests.upgrade.installation import run_kit

VALIDATED_PROJECTS = ("group/specs", "group/invalid")


class CommandRunner:
    """The clock stands at the time of the recording, so an output does not depend on when it is produced."""

    def __init__(self, recording, directory, database_url):
        self._directory, self._time = directory, recording.stopped_at
        self._environment = {
            **recording.manifest["settings"],
            "LOGNAME": "operator",
            "KIT_DATABASE_URL": database_url,
            "KIT_DATA_DIR": str(directory / "kit"),
        }
        repositories = recording.read_json("repositories")
        for path in VALIDATED_PROJECTS:
            (directory / path).mkdir(parents=True)
            script = "git init -q && git fast-import --quiet && git checkout -qf main"
            subprocess.run(["sh", "-c", script], input=repositories[path].encode(), cwd=directory / path, check=True)

    def run_command(self, command):
        """Run `kit COMMAND --json`. Returns its `exit_code`, and as `documents` the JSON values that it printed."""
        with chdir(self._directory):
            result = run_kit([*command.split(), "--json"], self._environment, lambda: self._time)
        if not result.stdout:
            return {"exit_code": result.returncode, "documents": [], "error": result.stderr}
        text = result.stdout.replace(str(self._directory.resolve()), "/directory")
        lines = text.splitlines() if command.startswith("logs") else [text]
        return {"exit_code": result.returncode, "documents": [json.loads(line) for line in lines]}


def list_commands(recording, runner):
    """Return the read-only commands, followed by those that change the database. They must run in this order."""
    gitlab_states, job_ids = recording.read_json("gitlab"), recording.manifest["job_ids"]
    paths = [state["path_with_namespace"] for state in gitlab_states]
    references = {
        (sigil, parse_case(issuable["title"])): f"{state['path_with_namespace']}{sigil}{issuable['iid']}"
        for state in gitlab_states
        for sigil, key in (("#", "issues"), ("!", "merge_requests"))
        for issuable in state[key]
    }
    merge_requests = {case: reference for (sigil, case), reference in references.items() if sigil == "!"}
    issues = [references["#", case] for case in ("approved", "retries-exhausted", "queued-issue")]
    work_items = ["group/specs:split-spec", "group/reviews:dependent"]
    jobs = _select_jobs(runner)
    [explanation] = runner.run_command("why")["documents"]
    delivery = next(event["delivery"] for event in explanation["events"] if event["delivery"])
    explained_cases = ("approved", "question", "plan", "blocked", "paused", "cancelled", "dependent", "over-budget")
    explained_cases += ("killed-in-stage", "failed-mention", "failed-pipeline", "guest-mention", "merged")
    shown_cases = (*explained_cases, "out-of-minutes", "train-first", "idle-proposal", "edited-note", "internal-note")
    transcripts = {job["flow"]: job["id"] for job in jobs if job["graph"] and job["steps"]}
    return [
        *("show", "why", "next", "project list", "watch list"),
        *(f"show {reference}" for reference in (*paths, *issues, *work_items)),
        *(f"show {merge_requests[case]}" for case in shown_cases),
        *(f"show {job['id']}" for job in jobs),
        *(f"why {merge_requests[case]}" for case in explained_cases),
        *(f"why {reference}" for reference in ("group/paused", "group/invalid", "group/unknown", delivery)),
        *(f"why {reference}" for reference in (*issues, *work_items)),
        *(f"why {job_id}" for job_id in {job["state"]: job["id"] for job in jobs}.values()),
        *(f"logs {job_id}" for job_id in transcripts.values()),
        f"logs {merge_requests['killed-in-stage']} --stage build --tail 5",
        f"report {merge_requests['approved']} --output report.html",
        "report group/specs:split-spec --output report.html",
        *(f"validate {path}" for path in VALIDATED_PROJECTS),
        f"resume {job_ids['paused-job']}",
        f"resume {job_ids['uncertain-call']} --run-again",
        f"retry {merge_requests['cancelled']}",
        f"grant {merge_requests['over-budget']} 2",
        f"pause {merge_requests['rate-limited']}",
        f"cancel {job_ids['queued-run']}",
        "run notify --project group/jobs --no-wait",
        "watch stop broken",
        "project pause group/night",
    ]


def _select_jobs(runner):
    """Return the views of all jobs, without those that repeat another's flow and state.

    An open job counts as a repeat only if its step keys and cause keys also have the same form.
    """

    def get_key_forms(rows):
        return frozenset(re.sub(r"[0-9a-f]{8,}|\d+", "", row["key"]) for row in rows)

    jobs = {}
    job_id, missing_count = 1, 0
    while missing_count < 50:  # a request that is merged into a queued job leaves a gap in the ids
        documents = runner.run_command(f"show {job_id}")["documents"]
        job_id, missing_count = job_id + 1, 0 if documents else missing_count + 1
        for job in documents:
            is_open = job["finished_at"] is None
            key_forms = (get_key_forms(job["steps"]), get_key_forms(job["causes"])) if is_open else None
            jobs.setdefault((job["lane"][0], job["flow"], job["state"], key_forms), job)
    return list(jobs.values())
