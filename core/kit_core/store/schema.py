"""The tables. Postgres enforces the invariants, so a unique index has a comment on the race that it prevents."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Computed,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

metadata = MetaData()
Timestamp = DateTime(timezone=True)
Json = JSONB(none_as_null=True)


def build_id_column() -> Column[int]:
    return Column("id", BigInteger, Identity(), primary_key=True)


def build_required_column(name: str, column_type: Any, default: str | None = None, **options: Any) -> Column[Any]:
    return Column(
        name, column_type, nullable=False, server_default=None if default is None else text(default), **options
    )


def build_job_id_column(**options: Any) -> Column[int]:
    return Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False, **options)


projects = Table(
    "projects",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),  # GitLab's
    build_required_column("path", Text),
    build_required_column("web_url", Text, "''"),
    Column("default_branch", Text),
    build_required_column("connected_at", Timestamp),  # nothing older is replayed
    # The project used `status::` labels before its connection, so only merge requests with a kind are handled.
    build_required_column("kinds_only", Boolean, "false"),
    Column("config", Json),  # the default branch's Config, as last valid
    build_required_column("roles", ARRAY(Text), "'{}'"),  # the project's own
    Column("config_sha", Text),
    Column("config_error", Text),
    build_required_column("paused", Boolean, "false"),  # the installation's pause is a row of `key_values`
    build_required_column("active", Boolean, "false"),
)

events = Table(
    "events",
    metadata,
    build_id_column(),
    Column("delivery", Text, unique=True),  # a repeated delivery is a duplicate, even on another acceptor
    Column("project_id", BigInteger),
    Column("lane", Text),
    build_required_column("source", Text),  # webhook, sweep, worker, schedule, person, ci
    build_required_column("summary", Text),
    Column("actor", Text),
    build_required_column("outcome", Text),  # queued, ignored, duplicate
    build_required_column("reason", Text),
    build_required_column("jobs", ARRAY(BigInteger), "'{}'"),
    build_required_column("at", Timestamp),
    build_required_column("is_internal", Boolean, "false"),  # an internal note, which `@kit` commands must not reveal
    Column("edited_note_id", BigInteger),  # the note whose edit this event reports
    Index("events_of_lane", "project_id", "lane", "id"),
)

jobs = Table(
    "jobs",
    metadata,
    build_id_column(),
    build_required_column("project_id", BigInteger),
    build_required_column("kind", Text),  # JobKind
    build_required_column("lane", Text),
    build_required_column("role", Text),
    build_required_column("flow", Text),
    # Each pool has its own slots in a worker, so no amount of agents' work delays a user's command.
    Column(
        "pool",
        Text,
        Computed(
            "CASE WHEN starts_with(lane, 'commands') THEN 'command' WHEN role = '' THEN 'system' ELSE 'agent' END",
            persisted=True,
        ),
        nullable=False,
    ),
    build_required_column("state", Text, "'waiting'"),  # JobState
    build_required_column("head", Boolean, "false"),
    build_required_column("mention", Boolean, "false"),
    build_required_column("attempt", Integer, "0"),  # counts claims; every write is fenced on it
    build_required_column("failures", Integer, "0"),
    build_required_column("backoff_count", Integer, "0"),  # consecutive failures and transient errors
    build_required_column("error", Text, "''"),  # the last failure
    build_required_column("is_wake_pending", Boolean, "false"),  # woken while running, so it must not park
    Column("retried_as", BigInteger),
    build_required_column("reason", Text, "''"),  # what it waits for, or how it ended
    Column("reason_code", Text),  # the ReasonCode of `reason`, valid while the job is parked or finished
    Column("stop", Text),  # pause or cancel: a request to the worker that runs it
    build_required_column("pauses", Json, "'{}'"),  # maps each PauseScope that has paused this job to the reason
    Column("run_at", Timestamp),
    Column("lease_until", Timestamp),
    Column("worker", Text),
    Column("definition", Json),  # the Flow that it started with
    Column("result", Json),
    build_required_column("created_at", Timestamp),
    Column("started_at", Timestamp),
    Column("finished_at", Timestamp),
    Index("jobs_of_lane", "project_id", "lane", "id"),
    Index("one_head_per_lane", "project_id", "lane", unique=True, postgresql_where=text("head")),
    # Only jobs that never started merge, or a crashed job could not wait beside an identical one.
    Index(
        "one_unstarted_job",
        *("project_id", "lane", "role", "flow"),
        unique=True,
        postgresql_where=text("state IN ('paused', 'waiting') AND attempt = 0"),
    ),
    # These hold open jobs only, so neither a backlog nor history slows a claim or the choice of a head.
    Index("lane_order", "project_id", "lane", "state", "id", postgresql_where=text("state IN ('paused', 'waiting')")),
    Index(
        "waiting_system_jobs",
        "project_id",
        "lane",
        "run_at",
        "id",
        postgresql_where=text("role = '' AND state = 'waiting'"),
    ),
    Index("waiting_mentions", "project_id", "lane", postgresql_where=text("mention AND state = 'waiting'")),
    Index(
        "waiting_heads",
        *("pool", "project_id", text("mention DESC"), "id"),
        postgresql_where=text("head AND state = 'waiting'"),
    ),
    Index("running_jobs", "project_id", postgresql_where=text("state = 'running'")),
    Index("parked_jobs", "run_at", postgresql_where=text("state = 'parked'")),
)

# The order of each project's last claim. Separate from `projects`, so that a claim never waits for a project's row.
claim_order = Table(
    "claim_order",
    metadata,
    Column("project_id", BigInteger, primary_key=True, autoincrement=False),
    build_required_column("sequence", BigInteger, index=True),
)

causes = Table(
    "causes",
    metadata,
    Column("project_id", BigInteger, primary_key=True),
    Column("lane", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("role", Text, primary_key=True),
    Column("flow", Text, primary_key=True),
    # No foreign key: a cause outlives its job, so it never runs twice.
    build_required_column("job_id", BigInteger, index=True),
    build_required_column("data", Json, "'{}'"),
    Column("position", BigInteger, Identity(), nullable=False),  # orders the causes of one instant
    Column("dropped", Text),  # why the worker rejected it
    Column("dropped_code", Text),  # the ReasonCode of `dropped`
    build_required_column("at", Timestamp),
)

steps = Table(
    "steps",
    metadata,
    build_id_column(),
    build_job_id_column(),
    build_required_column("key", Text),
    build_required_column("kind", Text),  # stage, effect, fact
    build_required_column("state", Text),  # started, done, uncertain
    Column("result", Json),
    build_required_column("started_at", Timestamp),
    Column("finished_at", Timestamp),
    Index("one_step_per_key", "job_id", "key", unique=True),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    build_job_id_column(primary_key=True),
    build_required_column("bundle", LargeBinary),  # the commits that the job has not pushed
)

sessions = Table(
    "sessions",
    metadata,
    Column("project_id", BigInteger, primary_key=True),
    Column("lane", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    build_required_column("target", Text),
    build_required_column("turn", Text),
    build_required_column("data", LargeBinary),
    build_required_column("at", Timestamp),
)

transcript = Table(
    "transcript",
    metadata,
    build_id_column(),
    build_job_id_column(),
    build_required_column("step", Text),
    build_required_column("kind", Text),
    build_required_column("text", Text),
    build_required_column("data", Json, "'{}'"),
    build_required_column("at", Timestamp),
    Index("transcript_of_job", "job_id", "id"),
)

spend = Table(
    "spend",
    metadata,
    build_id_column(),
    build_required_column("job_id", BigInteger, index=True),
    build_required_column("project_id", BigInteger),
    build_required_column("lane", Text),
    Column("spec", Text),  # the id of the spec that the work was split from
    build_required_column("role", Text),
    build_required_column("model", Text),
    build_required_column("input_tokens", BigInteger),  # cached ones included
    build_required_column("cached_tokens", BigInteger),
    build_required_column("output_tokens", BigInteger),
    Column("usd", Double),  # null for a model with no known price
    build_required_column("at", Timestamp, index=True),
    Index("spend_of_lane", "project_id", "lane"),
    Index("spend_of_spec", "project_id", "spec", postgresql_where=text("spec IS NOT NULL")),
)

# The sums of `spend`, written with each of its rows. The budget check before each model request reads these.
spend_days = Table(
    "spend_days",
    metadata,
    Column("day", Timestamp, primary_key=True),
    Column("project_id", BigInteger, primary_key=True),
    build_required_column("usd", Double),
    build_required_column("tokens", BigInteger),
    build_required_column("priced", BigInteger),  # of the requests
    build_required_column("requests", BigInteger),
)

# GitLab owns the status. This row caches it, and stores the verdicts and the wait reason.
merge_requests = Table(
    "merge_requests",
    metadata,
    Column("project_id", BigInteger, primary_key=True),
    Column("iid", BigInteger, primary_key=True),
    build_required_column("title", Text),
    build_required_column("web_url", Text),
    build_required_column("state", Text),  # opened, closed, merged
    Column("kind", Text),
    Column("status", Text),
    build_required_column("cycles", Integer, "0"),
    Column("waiting", Text),  # the recorded reason why no job runs
    build_required_column("requires_human", Boolean, "false"),
    Column("work_item", Text),
    build_required_column("workflow_state", Json, "'{}'"),  # MergeRequestState
    build_required_column("updated_at", Timestamp),
    Index("merge_requests_by_status", "state", "status"),
)

# Small named values that outlive jobs: a cursor, a last tick, a provider's pause. Project 0 is the installation.
key_values = Table(
    "key_values",
    metadata,
    Column("project_id", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    build_required_column("value", Json),
)

# When each periodic task is next due. The worker that advances `due_at` runs the task.
periodic_tasks = Table(
    "periodic_tasks",
    metadata,
    Column("project_id", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    build_required_column("due_at", Timestamp),
    Column("error", Text),  # of the last run
)
