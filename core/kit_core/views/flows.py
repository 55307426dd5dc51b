"""Builds the view of a flow: its stages, each with its recorded runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kit_core.domain.flow import BuiltinAction, Exec, Flow, Parallel, ReturnTo, Stage, ToolAction
from kit_core.domain.status import AUTHOR_ROLES, ROLE_FLOWS
from kit_core.policy.flow_execution import add_test_gate
from kit_core.views.types import FlowView, StageView, StepView

_ROLES_BY_FLOW = frozendict({flow: role for role, flow in ROLE_FLOWS.items()})


def build_flow_view(
    name: str, definition: Mapping[str, Any], *, role: str = "", steps: Sequence[StepView] = (), job_state: str = ""
) -> FlowView:
    """Build the view of the flow `definition`, including the final test stage that the worker adds.

    `role`, `steps` and `job_state` are those of the job that runs the flow. Without them, every stage is pending.
    """
    role = role or _ROLES_BY_FLOW.get(name, "developer")
    flow = add_test_gate(Flow.model_validate(definition), role, should_keep_commits=role in AUTHOR_ROLES)
    runs_by_stage: dict[str, list[StepView]] = defaultdict(list)
    for step in steps:
        if step["kind"] == "stage":
            stage_name, _, _run_number = step["key"].rpartition(".")
            runs_by_stage[stage_name].append(_build_run_view(step, job_state))
    unstarted_state = "skipped" if job_state in ("done", "failed", "cancelled") else "pending"

    def build_stage_view(stage: Stage) -> StageView:
        runs = runs_by_stage[stage.name]
        action_kind, action_description = _describe_action(stage, role)
        parallel_stages = stage.action.parallel if isinstance(stage.action, Parallel) else []
        return {
            "name": stage.name,
            "kind": action_kind,
            "does": action_description,
            "state": runs[-1]["state"] if runs else unstarted_state,
            "return_to": stage.fail_action.return_to if isinstance(stage.fail_action, ReturnTo) else None,
            "config": stage.model_dump(mode="json", exclude_defaults=True),
            "runs": runs,
            "parallel": [build_stage_view(parallel_stage) for parallel_stage in parallel_stages],
        }

    return {
        "name": name,
        "description": flow.description,
        "input": flow.input,
        "stages": [build_stage_view(stage) for stage in flow.stages],
    }


def _build_run_view(step: StepView, job_state: str) -> StepView:
    """Return `step` with a stage state in place of its step state, and a `result` that is always a dictionary."""
    if step["state"] != "done":
        return {**step, "state": "running" if job_state == "running" else "interrupted", "result": {}}
    result = step["result"] if isinstance(step["result"], dict) else {}
    if result.get("skipped"):
        return {**step, "state": "skipped", "result": result}
    return {**step, "state": "passed" if result.get("passed", True) else "failed", "result": result}


def _describe_action(stage: Stage, job_role: str) -> tuple[str, str]:
    """Return the kind of the action of `stage`, and a short description of that action."""
    match stage.action:
        case Exec(exec=command):
            return "exec", " ".join(command)
        case BuiltinAction(builtin=name):
            return "builtin", name
        case ToolAction(tool=name):
            return "tool", name
        case Parallel(parallel=members, quorum=quorum):
            return "parallel", f"{quorum or len(members)} of {len(members)} must pass"
    return "agent", stage.role or job_role
