"""Decides which jobs a worker claims, so that projects share the workers.

`get_throttle_reason` both prevents a claim and explains the wait, so the two cannot disagree.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.policy.pauses import PauseScope, get_project_pause_reason

SharingMode = Literal["round-robin", "priority", "focus"]
AGENT_POOL, SYSTEM_POOL, COMMAND_POOL = POOLS = ("agent", "system", "command")


@dataclass(frozen=True, slots=True)
class SchedulingLimits:
    """The operator's sharing mode, and limits on the number of running agent jobs."""

    mode: SharingMode = "round-robin"
    overall: int | None = None
    per_project: int | None = None


@dataclass(frozen=True, slots=True)
class PoolDemand:
    """One project's running and ready jobs in one pool."""

    pool: str
    project_id: int
    pause_scopes: tuple[PauseScope, ...] = ()
    is_active: bool = False  # the operator chose this project for the modes `priority` and `focus`
    limit: int | None = None  # the project's `parallelJobs`
    running_count: int = 0
    claim_sequence: int = 0  # higher for a project whose job was claimed more recently
    ready_jobs: Sequence[tuple[int, bool]] = ()  # each job's id and whether it is a mention, mentions first


@dataclass(frozen=True, slots=True)
class InstallationLoad:
    running_count: int = 0  # of agent jobs
    is_active_project_busy: bool = False


def compute_load(demands: Sequence[PoolDemand]) -> InstallationLoad:
    agent_demands = [demand for demand in demands if demand.pool == AGENT_POOL]
    is_active_project_busy = any(
        demand.is_active and not demand.pause_scopes and (demand.running_count or demand.ready_jobs)
        for demand in agent_demands
    )
    return InstallationLoad(sum(demand.running_count for demand in agent_demands), is_active_project_busy)


def get_throttle_reason(demand: PoolDemand, load: InstallationLoad, limits: SchedulingLimits) -> Reason | None:
    """Return why the next ready job of `demand` may not be claimed, or None if it needs only a free slot."""
    if demand.pool != AGENT_POOL:
        return None
    if demand.pause_scopes:
        return get_project_pause_reason(demand.pause_scopes)
    if limits.mode == "focus" and load.is_active_project_busy and not demand.is_active:
        # The active project is not named, since this project's members may have no access to it.
        return Reason(ReasonCode.FOCUS_ON_OTHER_PROJECT)
    for limit, setting in ((demand.limit, "parallelJobs"), (limits.per_project, "KIT_PROJECT_PARALLEL_JOBS")):
        if limit is not None and demand.running_count >= limit:
            return Reason(ReasonCode.PROJECT_CONCURRENCY, limit=limit, setting=setting)
    if limits.overall is not None and load.running_count >= limits.overall:
        return Reason(ReasonCode.INSTALLATION_CONCURRENCY, limit=limits.overall)
    return None


def select_jobs_to_claim(
    demands: Sequence[PoolDemand], slot_counts: Mapping[str, int], limits: SchedulingLimits
) -> list[int]:
    """Return the ids of the jobs that fill a worker's free slots, which `slot_counts` gives by pool.

    Mentions come first, then the active project if the mode prefers it, then the project with the fewest running
    jobs, then the project with the oldest claim.
    """
    load, free_counts = compute_load(demands), dict(slot_counts)
    claim_sequence = max((demand.claim_sequence for demand in demands), default=0)
    job_ids: list[int] = []

    def build_heap_entry(demand: PoolDemand, index: int) -> tuple[bool, bool, int, int, int, int, PoolDemand]:
        job_id, is_mention = demand.ready_jobs[index]
        is_preferred = demand.is_active and limits.mode != "round-robin"
        return not is_mention, not is_preferred, demand.running_count, demand.claim_sequence, job_id, index, demand

    heap = [build_heap_entry(demand, 0) for demand in demands if demand.ready_jobs]
    heapq.heapify(heap)
    while heap:
        *_, job_id, index, demand = heapq.heappop(heap)
        if free_counts.get(demand.pool, 0) <= 0 or get_throttle_reason(demand, load, limits):
            continue
        job_ids.append(job_id)
        free_counts[demand.pool] -= 1
        claim_sequence += 1
        if demand.pool == AGENT_POOL:
            load = InstallationLoad(load.running_count + 1, load.is_active_project_busy)
        if index + 1 < len(demand.ready_jobs):
            served_demand = replace(demand, running_count=demand.running_count + 1, claim_sequence=claim_sequence)
            heapq.heappush(heap, build_heap_entry(served_demand, index + 1))
    return job_ids
