"""Prepares a flow for a job: its definition, checkout, step log, transcript and usage limits."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kit_core.domain.diagnostics import format_unknown_name
from kit_core.domain.flow import Flow
from kit_core.errors import KitError
from kit_core.policy.commits import protect_file
from kit_core.store.queue import save_flow_definition
from kit_core.store.steps import load_checkpoint
from kit_worker.flows.context import FlowContext
from kit_worker.flows.models import FlowInput
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.transcript_writer import PostgresTranscriptWriter
from kit_worker.jobs.usage_limiter import PostgresUsageLimiter


async def load_job_flow(context: JobContext, name: str) -> Flow:
    """Return the flow `name`. A job keeps the definition that it started with, whatever is merged meanwhile."""
    flows = (await context.project.refresh_definitions()).flows
    if context.job.definition:
        return Flow.model_validate(context.job.definition)
    if name not in flows:
        raise KitError(format_unknown_name("flow", name, flows))
    async with context.dependencies.db.begin() as conn:
        await save_flow_definition(conn, context.job, flows[name].model_dump(mode="json", exclude_defaults=True))
    return flows[name]


@asynccontextmanager
async def open_flow_context(
    context: JobContext,
    flow_input: FlowInput,
    *,
    target_sha: str,
    spec_id: str | None = None,
    protected_path: str | None = None,
) -> AsyncIterator[FlowContext]:
    """Open the lane's checkout at the head of `flow_input`. The agent may not change the file `protected_path`."""
    dependencies, job, project = context.dependencies, context.job, context.project
    definitions = await project.refresh_definitions()
    transcript_writer = PostgresTranscriptWriter(dependencies.db, job, dependencies.clock, dependencies.secrets)
    checkpoint = None
    if job.attempt > 1:
        async with context.begin_read() as conn:
            checkpoint = await load_checkpoint(conn, job.id)
    async with dependencies.checkouts.open_checkout(
        project.repo,
        job.project_id,
        job.lane,
        start_sha=flow_input.head,
        target_sha=target_sha,
        branch=flow_input.branch,
        target_branch=flow_input.target_branch,
        default_sha=await project.get_default_sha(),
        config=protect_file(definitions.config, protected_path) if protected_path else definitions.config,
        job_key=job.unique_key,
        checkpoint=checkpoint,
        project_path=project.metadata.path,
        ci_path=project.metadata.ci_config_path,
        log=lambda text: transcript_writer.write_entry("checkout", "notice", text),
    ) as checkout:
        yield FlowContext(
            run_key=job.unique_key,
            flow_input=flow_input,
            definitions=definitions,
            default_model=dependencies.default_model,
            repo=project.repo,
            checkout=checkout,
            step_log=context.steps,
            transcript_writer=transcript_writer,
            usage_limiter=PostgresUsageLimiter(
                dependencies.db, job, dependencies.clock, dependencies.budgets, definitions.config.budget, spec_id
            ),
        )
