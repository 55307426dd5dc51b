"""Reads the log of a failed CI job."""

from kit_core.domain.gitlab import PipelineJob
from kit_core.gitlab.errors import RequestRefusedError
from kit_core.text.ci_logs import extract_failure_excerpt
from kit_worker.jobs.context import JobContext


async def read_failure_excerpt(context: JobContext, ci_job: PipelineJob) -> str:
    try:
        return extract_failure_excerpt(await context.gitlab.get_job_log(ci_job.id))
    except RequestRefusedError:  # an external commit status has no log
        return f"No log is available. See {ci_job.web_url}"
