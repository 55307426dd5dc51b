"""Decides which stage of a flow runs next.

The position in the flow is derived from the recorded steps and is never stored, so the two cannot disagree.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kit_core.domain.flow import BuiltinAction, BuiltinCheck, Flow, Parallel, ReturnTo, Stage

TEST_GATE_STAGE = "kit-test"


@dataclass(frozen=True, slots=True)
class RecordedStep:
    """The part of a step's result that determines the next step."""

    has_passed: bool
    is_halting: bool = False  # the flow ends here, for example because the agent asked a user a question


@dataclass(frozen=True, slots=True)
class NextStage:
    """The stage to run next."""

    stage: Stage
    run_number: int  # 1 for the first run of `stage` in this flow run
    is_after_failure: bool  # the previous step failed and returned to `stage`, whose prompt includes the failure

    @property
    def key(self) -> str:
        """The key under which the step is recorded."""
        return f"{self.stage.name}.{self.run_number}"


@dataclass(frozen=True, slots=True)
class FlowEnd:
    """No stage remains to run."""

    has_passed: bool


def get_next_step(flow: Flow, steps: Sequence[RecordedStep]) -> NextStage | FlowEnd:
    """Replay `steps` against the stages of `flow` and their `fail_action`, and return the position reached."""
    stage_names = [stage.name for stage in flow.stages]
    run_counts: Counter[int] = Counter()
    return_counts: Counter[int] = Counter()
    stage_index = 0
    is_after_failure = False
    for step in steps:
        run_counts[stage_index] += 1
        fail_action = flow.stages[stage_index].fail_action
        if step.is_halting:
            return FlowEnd(has_passed=False)
        if step.has_passed or fail_action == "continue":
            stage_index += 1
            is_after_failure = False
        elif isinstance(fail_action, ReturnTo) and return_counts[stage_index] < fail_action.attempts:
            return_counts[stage_index] += 1
            stage_index = stage_names.index(fail_action.return_to)
            is_after_failure = True
        else:
            return FlowEnd(has_passed=False)
    if stage_index >= len(flow.stages):
        return FlowEnd(has_passed=True)
    return NextStage(flow.stages[stage_index], run_counts[stage_index] + 1, is_after_failure)


def list_leaf_stages(stage: Stage) -> Sequence[Stage]:
    """Return the members of a parallel `stage`, or else `stage` itself."""
    return stage.action.parallel if isinstance(stage.action, Parallel) else [stage]


def flatten_stages(flow: Flow) -> list[Stage]:
    """Return the stages of `flow` in order, with every parallel stage replaced by its members."""
    return [leaf_stage for stage in flow.stages for leaf_stage in list_leaf_stages(stage)]


def is_own_agent(stage: Stage, role: str) -> bool:
    """Return True if `stage` runs the agent of `role`, the role that runs the flow."""
    return stage.action == "agent" and stage.role in (None, role)


def has_verdict_check(stage: Stage) -> bool:
    """Return True if the `result_check` of `stage` is its agent's verdict, in either spelling."""
    return stage.result_check in ("verdict", BuiltinCheck(builtin="verdict"))


def add_test_gate(flow: Flow, role: str, *, should_keep_commits: bool) -> Flow:
    """Return `flow` with a final stage that runs the project's `test`.

    A flow whose last stage is already a built-in check that can fail it is returned unchanged. If
    `should_keep_commits`, a failure of the added stage returns to the last agent stage of `role`, at most twice.
    """
    last_stage = flow.stages[-1]
    if (
        isinstance(last_stage.action, BuiltinAction)
        and last_stage.fail_action != "continue"
        and last_stage.result_check == "none"
    ):
        return flow
    author_stage_names = [stage.name for stage in flow.stages if should_keep_commits and is_own_agent(stage, role)]
    fail_action = ReturnTo(return_to=author_stage_names[-1], attempts=2) if author_stage_names else "fail"
    gate = Stage.model_validate({"name": TEST_GATE_STAGE, "action": {"builtin": "test"}, "fail_action": fail_action})
    return flow.model_copy(update={"stages": [*flow.stages, gate]})
