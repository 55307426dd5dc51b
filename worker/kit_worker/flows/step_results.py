"""Reads and records the results of a flow's steps."""

from kit_worker.flows.context import FlowContext
from kit_worker.flows.models import StepResult
from kit_worker.verification.configuration import compute_config_digest


def get_recorded_step_result(context: FlowContext, key: str) -> StepResult | None:
    """Return the finished step `key`, unless it passed under a test configuration that has changed since."""
    state, stored_result = context.step_log.get_step(key) or (None, None)
    if state != "done":
        return None
    result = StepResult.model_validate(stored_result)
    is_current = result.config_digest in ("", compute_config_digest(context.definitions.config))
    return result if is_current or not result.passed else None


async def record_step_result(context: FlowContext, key: str, result: StepResult, *, kind: str = "stage") -> None:
    await context.step_log.record_step(key, "done", result.model_dump(mode="json", exclude_defaults=True), kind=kind)
    context.usage_limiter.record_progress()
