"""Add job kinds and reason codes, and give stored tables, columns, jobs and JSON fields their standard names.

It also fences every running attempt, so that a worker of the previous release cannot write the old names afterwards.
"""

import json
from collections.abc import Mapping

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_IS_ISSUABLE_LANE = "lane ~ '[!#][0-9]+$'"
_RENAME_FLOWS = f"""
    UPDATE {{table}} SET
        flow = CASE
            WHEN flow = 'landed' THEN 'default_branch_update'
            WHEN flow = 'adopt' THEN 'issue_to_task'
            WHEN lane = 'healing' THEN 'healing'
            WHEN starts_with(lane, '#') THEN 'reconcile_issue'
            ELSE 'reconcile' END,
        lane = CASE lane WHEN 'landed' THEN 'default_branch' ELSE lane END
    WHERE role = '' AND flow IN ('look', 'landed', 'adopt') AND (lane IN ('healing', 'landed') OR {_IS_ISSUABLE_LANE})
"""
_SET_KINDS = f"""
    UPDATE jobs SET kind = CASE
        WHEN starts_with(lane, 'run:') THEN 'flow_run'
        WHEN role <> '' AND {_IS_ISSUABLE_LANE} THEN 'turn'
        WHEN lane IN ('split', 'healing') THEN lane
        ELSE flow END,
    reason_code = CASE
        WHEN starts_with(reason, 'Cancelled by') THEN 'cancelled_by_user'
        WHEN starts_with(reason, 'more budget') THEN 'budget' END
"""
# The old worker's next write fails the fence. The job stays running until its lease expires, so that a request which
# that worker has already sent reaches GitLab before another worker resumes the job.
_FENCE_RUNNING_ATTEMPTS = "UPDATE jobs SET attempt = attempt + 1 WHERE state = 'running'"
# Several old keys of a job can have one new key, as for two closed blockers. Only the first is renamed.
# An unfinished effect counts as done: its note's marker has the old key, so a retry would post the note again.
_RENAME_WAIT_STEPS = """
    UPDATE steps SET
        key = renamed.new_key,
        state = CASE WHEN starts_with(steps.key, 'wait.') THEN 'done' ELSE state END,
        finished_at = CASE WHEN starts_with(steps.key, 'wait.') THEN coalesce(finished_at, started_at)
            ELSE finished_at END
    FROM (
        SELECT min(id) AS id, regexp_replace(key, :pattern, :replacement) AS new_key
        FROM steps WHERE key ~ :pattern GROUP BY job_id, new_key
    ) renamed
    WHERE steps.id = renamed.id
"""
# The key of a note on a wait had the first two words of the wait's message, and now has its reason code.
_WAIT_CODES = {
    r"more-budget\.": "budget",
    "valid-files": "invalid_config",
    "valid-work": "invalid_work_items",
    "its-blockers": "open_blockers",
    "the-running": "running_hours",
    "the-project's": "pipeline_running",
    "a-person": "uncertain_effect",
    "a-Maintainer": "variable_check",
    "`.*": "closed_blockers",
}
_CAUSE_FIELDS = {
    "note": "note_id",
    "direct": "is_direct",
    "fetch": "should_fetch",
    "confidential_issue": "confidential_issue_iid",
    "failed": "has_failed",
    "before": "before_sha",
    "item": "work_item_id",
    "tick": "tick_at",
    "by": "username",
    "watch": "watch_id",
    "paused": None,
}
_STATE_FIELDS = {
    "read_label": "last_label_event_id",
    "people": "user_label_event_ids",
    "own_label_events": "own_label_event_ids",
    "read_note": "last_read_note_id",
    "entered": "entered_event_id",
    "round": "turn_index",
    "restarts": "restart_count",
    "asked": "question_turn_key",
    "awaits_design": "design_turn_key",
    "trouble": "repair_reason",
    "repairs": "repair_count",
    "blocked_for": "block_reason",
    "source": "source_branch",
    "target": "target_branch",
    "head_at": "head_seen_at",
    "patch": "patch_id",
    "progress": "has_unreviewed_work",
    "weakened": "weakened_tests",
    "seen": "delivered_context",
    "ci": "ci_state",
    "repaired": "repaired_head",
    "approval": None,  # now read from GitLab
    "approval_refused": "is_approval_refused",
    "gate": "posted_gate",
    "own_gate": "own_gate_state",
    "gate_pipeline": "gate_pipeline_id",
    "reported_ci": "reported_wait",
}
_RENAME_DELIVERED_CONTEXT = """
    UPDATE merge_requests SET workflow_state = jsonb_set(workflow_state, '{delivered_context}', (
        SELECT coalesce(jsonb_object_agg(
            key,
            value - 'note' - 'task'
                || jsonb_build_object('last_note_id', value -> 'note', 'task_digest', coalesce(value ->> 'task', ''))
        ), '{}') FROM jsonb_each(workflow_state -> 'delivered_context')
    )) WHERE workflow_state -> 'delivered_context' IS NOT NULL
"""
# The suffix was a CI state or "untested", and is now a reason code.
_CONVERT_REPORTED_WAITS = """
    UPDATE merge_requests SET workflow_state = workflow_state || jsonb_build_object('reported_wait', concat(
        split_part(workflow_state ->> 'reported_wait', ':', 1), ':',
        CASE split_part(workflow_state ->> 'reported_wait', ':', 2) WHEN 'untested' THEN 'test_result_missing'
            ELSE 'pipeline_' || split_part(workflow_state ->> 'reported_wait', ':', 2) END
    )) WHERE workflow_state ->> 'reported_wait' IS NOT NULL
"""
_START_FIELDS_BY_KIND = {
    "turn": {
        "target": "target_sha",
        "patch": "patch_id",
        "mark": "status_event_id",
        "turn": "turn_key",
        "legal": "allowed_statuses",
        "owes": "requires_verdict",
        "progress": "has_unreviewed_work",
        "causes": "cause_keys",
    },
    "split": {"default": "default_sha"},
    "docs": {"landed": "commit_subjects"},
}
_HEALING_FIELDS = {
    "answered": "handled_sha",
    "checks": "failed_checks",
    "fix": "fix_iid",
    "triages": "triage_times",
    "tested": "test_result",
}


def _rename_json_fields(table: str, column: str, new_names: Mapping[str, str | None], condition: str = "true") -> None:
    """Rename the top-level fields of `column` in the rows that match `condition`. A new name of None drops a field."""
    statement = sa.text(f"""
        UPDATE {table} SET {column} = (
            SELECT coalesce(jsonb_object_agg(coalesce(names ->> field.key, field.key), field.value), '{{}}')
            FROM jsonb_each({column}) AS field, CAST(:names AS jsonb) AS names
            WHERE names -> field.key IS DISTINCT FROM 'null'
        ) WHERE {column} <> '{{}}' AND {condition}
    """)
    op.execute(statement.bindparams(names=json.dumps(new_names)))


def _rename_table(old_name: str, new_name: str) -> None:
    op.rename_table(old_name, new_name)
    op.execute(f"ALTER INDEX {old_name}_pkey RENAME TO {new_name}_pkey")


def _upgrade_schema() -> None:
    _rename_table("marks", "key_values")
    _rename_table("duties", "periodic_tasks")
    op.drop_column("periodic_tasks", "lease_until")
    op.drop_column("periodic_tasks", "worker")
    _rename_table("turns", "claim_order")
    op.alter_column("claim_order", "turn", new_column_name="sequence")
    op.execute("ALTER INDEX ix_turns_turn RENAME TO ix_claim_order_sequence")
    op.alter_column("merge_requests", "memory", new_column_name="workflow_state")
    op.alter_column("merge_requests", "needs_person", new_column_name="requires_human")
    op.add_column("events", sa.Column("edited_note_id", sa.BigInteger()))
    op.add_column("causes", sa.Column("dropped_code", sa.Text()))

    op.alter_column("jobs", "setbacks", new_column_name="backoff_count")
    op.alter_column("jobs", "woken", new_column_name="is_wake_pending")
    op.add_column("jobs", sa.Column("kind", sa.Text()))
    op.add_column("jobs", sa.Column("reason_code", sa.Text()))
    op.execute("ALTER INDEX one_unstarted_twin RENAME TO one_unstarted_job")
    op.execute("ALTER INDEX waiting_chores RENAME TO waiting_system_jobs")
    # Postgres 15 cannot change a generated column's expression. Dropping the column also drops its index.
    op.drop_column("jobs", "pool")
    pool = "CASE WHEN starts_with(lane, 'commands') THEN 'command' WHEN role = '' THEN 'system' ELSE 'agent' END"
    op.add_column("jobs", sa.Column("pool", sa.Text(), sa.Computed(pool, persisted=True), nullable=False))
    op.execute(
        "CREATE INDEX waiting_heads ON jobs (pool, project_id, mention DESC, id) WHERE head AND state = 'waiting'"
    )


def _upgrade_rows() -> None:
    for table in ("jobs", "causes"):
        op.execute(_RENAME_FLOWS.format(table=table))
    op.execute(_SET_KINDS)
    op.execute(_FENCE_RUNNING_ATTEMPTS)
    op.execute("UPDATE causes SET dropped_code = 'internal_note' WHERE starts_with(dropped, 'internal note')")
    op.execute(
        "UPDATE events SET edited_note_id = CAST(split_part(summary, ' ', 2) AS bigint)"
        " WHERE summary ~ '^note [0-9]+ edited on '"
    )
    for words, code in _WAIT_CODES.items():
        pattern = rf"^((?:creates-thread\.|resolve\.)?wait\.){words}(\.\d+\.\d+)$"
        replacement = rf"\1{code}\2"
        op.execute(sa.text(_RENAME_WAIT_STEPS).bindparams(pattern=pattern, replacement=replacement))

    for field, trigger in (("turn", "status"), ("plan", "plan")):
        op.execute(
            f"UPDATE causes SET data = jsonb_build_object('trigger', '{trigger}') WHERE data -> '{field}' = 'true'"
        )
    _rename_json_fields("causes", "data", _CAUSE_FIELDS)
    _rename_json_fields("merge_requests", "workflow_state", _STATE_FIELDS)
    op.execute(_RENAME_DELIVERED_CONTEXT)
    op.execute(_CONVERT_REPORTED_WAITS)
    for kind, new_names in _START_FIELDS_BY_KIND.items():
        condition = f"steps.key = 'start' AND job_id IN (SELECT id FROM jobs WHERE kind = '{kind}')"
        _rename_json_fields("steps", "result", new_names, condition)
    _rename_json_fields("key_values", "value", _HEALING_FIELDS, "name = 'healing'")


def upgrade() -> None:
    _upgrade_schema()
    _upgrade_rows()
    op.alter_column("jobs", "kind", nullable=False)
