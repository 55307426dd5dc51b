"""Reads a merge request's head pipeline, which is the only one that GitLab's merge check considers."""

import asyncio
from collections.abc import Iterable

from kit_core.domain.gitlab import MergeRequest, Pipeline, PipelineJob, PipelineReport
from kit_core.gitlab.parsing import parse_pipeline, parse_pipeline_job
from kit_core.gitlab.transport import Json, Transport

MAX_CHILD_DEPTH = 2  # GitLab's limit on nested child pipelines.


async def get_head_pipeline(
    transport: Transport, project_id: int, merge_request: MergeRequest, head_sha: str
) -> PipelineReport | None:
    """Return the head pipeline of `merge_request`, with its jobs and child pipelines, if it ran on `head_sha`.

    GitLab keeps showing an earlier commit's pipeline until the new head has one.
    """
    base_path, head_pipeline = f"/projects/{project_id}", merge_request.pipeline
    if head_pipeline is None or not await _has_run_on_commit(transport, base_path, head_pipeline, head_sha):
        return None

    async def read_report(pipeline: Pipeline, depth: int) -> PipelineReport:
        # Only the commit's statuses include external ones, and only the jobs endpoint serves a child pipeline.
        jobs_path = f"pipelines/{pipeline.id}/jobs" if depth else f"repository/commits/{pipeline.sha}/statuses"
        rows, bridges = await asyncio.gather(
            transport.get_all_pages(f"{base_path}/{jobs_path}", pipeline_id=None if depth else pipeline.id),
            _list_bridges(transport, base_path, pipeline),
        )
        # Older versions ignore the `pipeline_id` parameter.
        rows = [row for row in rows if row.get("pipeline_id", pipeline.id) == pipeline.id]
        jobs = parse_latest_jobs([*rows, *bridges])
        downstream = (bridge.get("downstream_pipeline") for bridge in bridges if not bridge.get("allow_failure"))
        # A pipeline in another project counts only through its trigger job's status.
        children = [parse_pipeline(row) for row in downstream if row and row.get("project_id") == project_id]
        reports = [read_report(child, depth + 1) for child in children if depth < MAX_CHILD_DEPTH]
        return PipelineReport(pipeline, tuple(jobs), tuple(await asyncio.gather(*reports)))

    return await read_report(head_pipeline, 0)


def parse_latest_jobs(rows: Iterable[Json]) -> list[PipelineJob]:
    """Parse `rows`, and keep only the latest attempt of each job name."""
    jobs = sorted(map(parse_pipeline_job, rows), key=lambda job: job.id)
    return list({job.name: job for job in jobs}.values())


async def _has_run_on_commit(transport: Transport, base_path: str, pipeline: Pipeline, sha: str) -> bool:
    if pipeline.sha == sha:
        return True
    if not (pipeline.ref.startswith("refs/") and pipeline.ref.endswith("/merge")):
        return False
    # A merged-results pipeline runs on a merge commit that has `sha` as a parent.
    return sha in (await transport.get(f"{base_path}/repository/commits/{pipeline.sha}"))["parent_ids"]


async def _list_bridges(transport: Transport, base_path: str, pipeline: Pipeline) -> list[Json]:
    """Return the trigger jobs of `pipeline`, which GitLab's API calls bridges."""
    if pipeline.source == "external":
        return []
    return await transport.get_all_pages(f"{base_path}/pipelines/{pipeline.id}/bridges")
