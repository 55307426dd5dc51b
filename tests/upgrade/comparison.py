"""Compares a `--json` output with the one that a release printed. New keys are allowed.

A value's path has the keys that lead to it, joined by dots and without list indexes: `jobs.cost.usd`.
"""

import math
import re
import string

# Text for users, which may be reworded. It must stay non-empty and keep each match of FACT.
SENTENCE_PATH = re.compile(
    r"(^|\.)(reason|waits_for|waiting|answer|became|said|error|config_error|dropped|design|message|lines"
    r"|cost\.text|today\.text|events\.summary|attention\.title)$|\.models\..*\.text$|^models\..*\.text$"
)
FACT = re.compile(
    r"""
    [!\#]\d+                                    # a merge request or an issue
    | (?<=[Jj]ob\ )\d+
    | \b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8}\b   # a commit
    | \b(?:kit|status|design)::[\w-]+
    | @kit\ (?:grant|resume|retry)
    | \b(?:maintainer|operator)\b               # who acted
    | \bgroup/\w+
    | \b\d\d:\d\d\b
    | \$\d+\.\d+ | \b\d[\d,]*(?=\ (?:minutes|tokens|model\ requests))
    | cycleLimit
    """,
    re.VERBOSE,
)
# The size of an HTML report, which changes with its wording.
VOLATILE_PATH = re.compile(r"^bytes$")

# A system job's new flow, by its recorded flow and its lane without the iid.
RENAMED_FLOWS = frozendict(
    {
        ("look", "!"): "reconcile",
        ("look", "#"): "reconcile_issue",
        ("look", "healing"): "healing",
        ("landed", "landed"): "default_branch_update",
        ("adopt", "#"): "issue_to_task",
    }
)
RENAMED_LANES = frozendict(landed="default_branch")
RENAMED_CAUSE_FIELDS = frozendict(
    note="note_id",
    direct="is_direct",
    failed="has_failed",
    before="before_sha",
    tick="tick_at",
    by="username",
    watch="watch_id",
)
REPLACED_CAUSE_DATA = (({"turn": True}, {"trigger": "status"}), ({"plan": True}, {"trigger": "plan"}))
# The part of a wait step's key that precedes its two counters.
RENAMED_WAIT_STEPS = frozendict(
    {
        "wait.more-budget.": "wait.budget",
        "wait.valid-files": "wait.invalid_config",
        "wait.`declined`-(!5),": "wait.closed_blockers",
    }
)


def _convert_job(job):
    if not isinstance(job, dict) or not {"flow", "lane"} <= job.keys():
        return job
    if job.get("state") == "running" and "attempt" in job:  # migration 0004 fences the release's worker
        job = job | {"attempt": job["attempt"] + 1}
    flow, lane = job["flow"], job["lane"]
    new_flow = RENAMED_FLOWS.get((flow, lane.rstrip(string.digits)), flow)
    return job | {"flow": new_flow, "lane": RENAMED_LANES.get(lane, lane)}


def _convert_cause_data(data):
    for old_data, new_data in REPLACED_CAUSE_DATA:
        if data == old_data:
            return new_data
    return {RENAMED_CAUSE_FIELDS.get(field, field): value for field, value in data.items()}


def _convert_step_key(key):
    name, *counters = key.rsplit(".", 2)
    return ".".join([RENAMED_WAIT_STEPS.get(name, name), *counters])


# Values that the changelog documents as changed, by path. Each function maps the recorded value to today's.
CHANGED_VALUES = frozendict(
    {
        r"^(|housekeeping|jobs|running)$": _convert_job,
        r"^(jobs\.)?causes\.data$": _convert_cause_data,
        r"^steps\.key$": _convert_step_key,
    }
)


def list_differences(recorded, actual, path="", location=""):
    """Return a line for each value of `recorded` that `actual` lacks or has changed. `location` has the indexes."""
    for pattern, convert_value in CHANGED_VALUES.items():
        if re.search(pattern, path):
            recorded = convert_value(recorded)
    if SENTENCE_PATH.search(path) and recorded and _is_text(recorded):
        return _compare_sentences(recorded, actual, location)
    if isinstance(recorded, dict) and isinstance(actual, dict):
        differences = [f"{location}.{key} is missing" for key in recorded if key not in actual]
        for key in recorded.keys() & actual.keys():
            differences += list_differences(
                recorded[key], actual[key], f"{path}.{key}".lstrip("."), f"{location}.{key}"
            )
        return sorted(differences)
    if isinstance(recorded, list) and isinstance(actual, list):
        if len(recorded) != len(actual):
            return [f"{location} had {len(recorded)} elements, and has {len(actual)}"]
        return [
            difference
            for index, elements in enumerate(zip(recorded, actual, strict=True))
            for difference in list_differences(*elements, path, f"{location}[{index}]")
        ]
    return [] if _is_same_value(recorded, actual, path) else [f"{location} was {recorded!r}, and is {actual!r}"]


def _is_text(value):
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(line, str) for line in value))


def _compare_sentences(recorded, actual, location):
    if type(actual) is not type(recorded) or not _is_text(actual) or not any(actual):
        return [f"{location} was {recorded!r}, and is {actual!r}"]
    recorded_text, actual_text = (text if isinstance(text, str) else "\n".join(text) for text in (recorded, actual))
    return [
        f"{location} no longer names {fact!r}: {actual_text!r}"
        for fact in sorted(set(FACT.findall(recorded_text)))
        if not re.search(rf"(?<!\d){re.escape(fact)}(?!\d)", actual_text)
    ]


def _is_same_value(recorded, actual, path):
    if VOLATILE_PATH.search(path):
        return type(actual) is type(recorded) and bool(actual)
    if isinstance(recorded, bool) or isinstance(actual, bool):
        return recorded is actual
    if isinstance(recorded, int | float) and isinstance(actual, int | float):
        return math.isclose(recorded, actual)  # a sum of floats depends on the order of the rows
    return recorded == actual
