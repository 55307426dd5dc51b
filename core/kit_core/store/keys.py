"""Every key of the key-value store, with the type of its value. A name that ends in a colon is a family."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from kit_core.domain.usage import UsageLimit
from kit_core.policy.healing import HealingState
from kit_core.policy.modes import IdleRun
from kit_core.policy.scheduling import SchedulingLimits
from kit_core.policy.watches import WatchProgress
from kit_core.store.key_value import Key


@dataclass(frozen=True, slots=True)
class WorkerHeartbeat:
    seen: float  # the database's clock, as a Unix time
    sharing: SchedulingLimits


@dataclass(frozen=True, slots=True)
class SweepCursor:
    at: datetime
    branches: dict[str, str] | None = None  # each branch's head, or None before the first sweep


@dataclass(frozen=True, slots=True)
class ScheduleCursor:
    since: datetime | None = None  # when the schedule was first seen, until its first tick
    last: datetime | None = None  # the last tick


@dataclass(frozen=True, slots=True)
class DocsCursor:
    sha: str  # the last commit that needs no further docs pass
    at: datetime | None = None  # when the last pass ran


@dataclass(frozen=True, slots=True)
class TrainReservation:
    """The merge request that the train is verifying, which the others wait for `until` a deadline."""

    iid: int | None = None
    until: datetime | None = None


@dataclass(frozen=True, slots=True)
class BranchSyncResult:
    valid: bool
    lines: list[str]  # the output for the CI job
    state: str = ""  # a digest of all that the sync depended on


# In the installation's scope:
INSTALLATION_ID_KEY = Key("id", str)
INSTALLATION_PAUSED_KEY = Key("paused", bool)  # present while everything is paused
OWN_ACCOUNT_IDS_KEY = Key("own_ids", list[int])
FORMER_ACCOUNT_IDS_KEY = Key("former_ids", list[int])
WORKER_HEARTBEAT_KEY = Key("workers", WorkerHeartbeat)
PROVIDER_PAUSE_KEYS = Key("paused:", datetime)  # by provider

# In a project's scope:
ACCEPTED_VARIABLES_KEY = Key("accepted_variables", list[str])  # absent until the CI variables have been checked
FLOWS_KEY = Key("flows", dict[str, dict[str, Any]])  # each flow as JSON, for the console, which has no repository
WORK_ITEMS_KEY = Key("items", list[dict[str, Any]])  # likewise for the console
BASELINE_KEY = Key("baseline", str)  # the default branch's head when the project was connected
SWEEP_KEY = Key("sweep", SweepCursor)
SYNC_KEY = Key("sync", dict[str, BranchSyncResult])  # by branch
SPLITS_KEY = Key("split", dict[str, str])  # the commit at which each path was last split
DOCS_KEY = Key("docs", DocsCursor)
HEALING_KEY = Key("healing", HealingState)
IDLE_KEY = Key("idle", IdleRun)
TRAIN_KEY = Key("train", TrainReservation)
REPORTED_TOPICS_KEY = Key("topics", dict[str, datetime])  # when each topic was last reported on a commit
GRANT_KEYS = Key("grant:", UsageLimit)  # by lane
SCHEDULE_KEYS = Key("schedule:", ScheduleCursor)  # by schedule id
WATCH_KEYS = Key("watch:", WatchProgress)  # by watch id
SEEN_EVENT_KEYS = Key("seen:", bool)  # by a watch's event key
