"""Runs an agent stage: builds the prompts and tools of the turn, and converts the agent's report to a step result."""

from dataclasses import dataclass, replace
from typing import Any

from kit_core.domain.flow import BuiltinAction, Flow, Stage
from kit_core.domain.status import Status
from kit_core.policy.flow_execution import NextStage, flatten_stages, has_verdict_check, is_own_agent
from kit_core.policy.model_selection import choose_agent
from kit_core.text.diffs import find_weakened_tests
from kit_core.text.markdown import truncate_middle
from kit_worker.agent.interface import AgentError, AgentInvocation
from kit_worker.agent.runner import invoke_agent
from kit_worker.flows.context import FlowContext
from kit_worker.flows.models import AgentReport, FlowInput, FlowProgress, StepResult
from kit_worker.flows.prompts import (
    build_action_prompt,
    build_initial_prompt,
    build_system_prompt,
    build_update_prompt,
    format_earlier_outputs,
    format_prompt_comments,
    format_setup_failure,
    format_stage_failure,
)
from kit_worker.flows.reporting_tools import ReportingTools
from kit_worker.flows.stages.project_tool import build_project_tools, raise_on_uncertain_effect
from kit_worker.verification.command_results import get_setup_failure

_ADVISORY_STATUSES = (Status.APPROVED, Status.CHANGES_REQUESTED)
_VERDICT_REMINDER_PROMPT = "You ended without a verdict, and the work cannot go on without one. Call mr_set_status now."
_RESUME_PROMPT = "The worker was interrupted. Your last tool call may not have finished. Check, and carry on."
_LOST_CHECKOUT_RESUME_PROMPT = (
    "The worker was interrupted, and this is another checkout. What you had not committed in this stage is gone, "
    "and your commits may be. Look at the checkout and its log, and do again what is missing."
)
_MISSING_PROGRAM_MESSAGE = (
    "the project's `setup` needs a program that the sandbox lacks. Name an image that has it in `sandbox.image`, or "
    "have the operator install it or add its directory to KIT_SANDBOX_MOUNTS. `kit try --check` tests this."
)


@dataclass(frozen=True, slots=True)
class _VerdictRules:
    """The verdicts that the agent of a stage may give."""

    allowed_statuses: tuple[Status, ...] = ()  # in addition to `blocked`
    is_required: bool = False
    is_advisory: bool = False  # the verdict only passes or fails the stage, and does not change the status


def _get_verdict_rules(flow: Flow, stage: Stage, flow_input: FlowInput) -> _VerdictRules:
    """Return the rules for `stage`. Only a stage with a verdict check, or the role's last, may request a status."""
    own_stages = [leaf_stage for leaf_stage in flatten_stages(flow) if is_own_agent(leaf_stage, flow_input.role)]
    allowed_statuses = flow_input.allowed_statuses
    if has_verdict_check(stage) and stage not in own_stages and Status.CHANGES_REQUESTED not in allowed_statuses:
        return _VerdictRules(_ADVISORY_STATUSES, is_required=True, is_advisory=True)
    if has_verdict_check(stage) or stage in own_stages[-1:]:
        return _VerdictRules(allowed_statuses, is_required=flow_input.requires_verdict and bool(allowed_statuses))
    return _VerdictRules()


async def _build_stage_input(role: str, progress: FlowProgress, context: FlowContext) -> FlowInput:
    """Return the flow's input as `role` sees it after the commits of the earlier stages."""
    flow_input = context.flow_input
    if progress.head != flow_input.head:
        diff = await context.repo.get_diff(flow_input.base, progress.head)
        flow_input = replace(
            flow_input,
            head=progress.head,
            diff=diff,
            weakened_tests=tuple(find_weakened_tests(diff)),
            changes_since_last_turn=None,
        )
    if role != flow_input.role:
        flow_input = replace(flow_input, changes_since_last_turn=None, triggering_comments=())
    return flow_input


class _NewInputSource:
    """Reports what happens during a turn to the agent: new comments, and a failure of `setup`."""

    def __init__(self, context: FlowContext, reporting_tools: ReportingTools, *, should_fetch_comments: bool) -> None:
        self._context = context
        self._reporting_tools = reporting_tools
        self._should_fetch_comments = should_fetch_comments
        self._has_reported_setup_failure = False

    async def fetch_new_input(self) -> str | None:
        """Return a prompt with the input that is new since the last call, and allow replies to the new comments."""
        paragraphs = []
        if self._should_fetch_comments and (comments := await self._context.fetch_new_comments()):
            self._reporting_tools.thread_ids += [comment.thread_id for comment in comments]
            paragraphs.append(f"People have commented while you worked:\n\n{format_prompt_comments(comments)}")
        if not self._has_reported_setup_failure and (failure := get_setup_failure(self._context.checkout)):
            self._has_reported_setup_failure = True
            paragraphs.append(format_setup_failure(failure))
        return _join_prompts(*paragraphs) or None


async def _wait_for_setup(context: FlowContext) -> None:
    """Wait for the checkout. Raise AgentError if a verdict is required and `setup` failed on a missing program."""
    await context.checkout.wait_until_ready()
    result = context.checkout.setup_result
    if context.flow_input.requires_verdict and result and result.exit_code == 127 and "not found" in result.output:
        raise AgentError(f"{_MISSING_PROGRAM_MESSAGE}\n{truncate_middle(result.output, 2000)}")


async def run_agent_stage(
    flow: Flow,
    next_stage: NextStage,
    progress: FlowProgress,
    context: FlowContext,
    *,
    is_sequential: bool,
    resumed_step: tuple[str, Any] | None,
) -> StepResult:
    """Run one turn of the agent of `next_stage`.

    `is_sequential` is False for a member of a parallel stage. `resumed_step` is the state and the saved report of an
    interrupted attempt at this step, if there was one.
    """
    stage, step_key, definitions = next_stage.stage, next_stage.key, context.definitions
    role = stage.role or context.flow_input.role
    # The primary agent uses the role's main session, receives new comments, and is the only one that may commit.
    is_primary = is_sequential and role == context.flow_input.role
    verdict_rules = _get_verdict_rules(flow, stage, context.flow_input)
    flow_input = await _build_stage_input(role, progress, context)

    async def save_report(report: AgentReport) -> None:
        await context.step_log.record_step(step_key, "started", report.model_dump(mode="json", exclude_defaults=True))

    report, resume_prompt = AgentReport(), _RESUME_PROMPT
    if resumed_step:
        await raise_on_uncertain_effect(context, step_key)
        await context.checkout.wait_until_ready()
        report = AgentReport.model_validate(resumed_step[1] or {})
        if flow_input.should_keep_commits and is_primary and not context.checkout.is_resumed:
            resume_prompt = _LOST_CHECKOUT_RESUME_PROMPT
            report.status = None

    thread_ids = [finding.thread for finding in flow_input.findings]
    thread_ids += [comment.thread_id for comment in (*flow_input.comments, *flow_input.triggering_comments)]
    reporting_tools = ReportingTools(
        flow_input, role, verdict_rules.allowed_statuses, report, thread_ids, definitions.skills, save_report
    )
    tools = reporting_tools.build_tools(
        should_report_findings=not definitions.roles[role].should_commit and role != "planner",
        should_record_proofs=any(other.action == BuiltinAction(builtin="evidence") for other in flow.stages),
    )
    initial_prompt, update_prompt = _build_prompts(
        flow, next_stage, progress, context, flow_input, verdict_rules, is_primary=is_primary
    )
    choice = choose_agent(
        definitions.config, role, default=context.default_model, stage=stage, item=flow_input.agent_choice
    )
    assert choice.model and choice.target

    def get_reminder() -> str | None:
        return _VERDICT_REMINDER_PROMPT if verdict_rules.is_required and not reporting_tools.report.is_final else None

    last_text = await invoke_agent(
        AgentInvocation(
            key=f"{context.run_key}/{step_key}",
            step_key=step_key,
            session_key=":".join(filter(None, (role, context.session_scope, "" if is_primary else stage.name))),
            role=role,
            model=choice.model,
            effort=choice.effort,
            target=choice.target,
            custom_target=definitions.config.targets.get(choice.target),
            system_prompt=build_system_prompt(role, definitions, flow_input),
            initial_prompt=initial_prompt,
            update_prompt=update_prompt,
            resume_prompt=resume_prompt,
            tools=[*tools, *build_project_tools(context, step_key)],
            sandbox=context.checkout.sandbox,
            transcript_writer=context.transcript_writer,
            usage_limiter=context.usage_limiter,
            wait_until_ready=lambda: _wait_for_setup(context),
            is_finished=lambda: reporting_tools.report.is_final,
            get_reminder=get_reminder,
            fetch_new_input=_NewInputSource(context, reporting_tools, should_fetch_comments=is_primary).fetch_new_input,
        )
    )
    return _build_step_result(stage, role, verdict_rules, reporting_tools.report, last_text)


def _build_prompts(
    flow: Flow,
    next_stage: NextStage,
    progress: FlowProgress,
    context: FlowContext,
    flow_input: FlowInput,
    verdict_rules: _VerdictRules,
    *,
    is_primary: bool,
) -> tuple[str, str]:
    """Return the stage's prompt for a new session, and its prompt for a restored session."""
    steps = progress.steps
    # A session that an earlier step of this run used has the flow's input already, and needs only what came after.
    same_session_stages = {stage.name for stage in flow.stages if is_primary and is_own_agent(stage, flow_input.role)}
    seen_step_count = max(
        (count for count, step in enumerate(steps, 1) if step.stage in same_session_stages), default=0
    )
    stage_prompt = _join_prompts(
        format_earlier_outputs((step.stage, step.text) for step in steps[seen_step_count:] if step.passed),
        format_stage_failure(steps[-1].stage, steps[-1].failure) if next_stage.is_after_failure else "",
        build_action_prompt(
            flow_input,
            allowed_statuses=verdict_rules.allowed_statuses,
            requires_verdict=verdict_rules.is_required,
            should_keep_commits=flow_input.should_keep_commits and is_primary,
            stage_prompt=next_stage.stage.prompt,
        ),
    )
    initial_prompt = build_initial_prompt(flow_input, context.definitions)
    update_prompt = "" if seen_step_count else build_update_prompt(flow_input, context.definitions)
    return _join_prompts(initial_prompt, stage_prompt), _join_prompts(update_prompt, stage_prompt)


def _join_prompts(*prompts: str) -> str:
    return "\n\n".join(filter(None, prompts))


def _build_step_result(
    stage: Stage, role: str, verdict_rules: _VerdictRules, report: AgentReport, last_text: str
) -> StepResult:
    """Return a result that halts on a question, a block or a missing verdict, and fails on a request for changes."""
    result = StepResult(report=report, text=report.summary or last_text, spoken=True)
    if report.question or report.status is Status.BLOCKED:
        return result.model_copy(update={"passed": False, "halts": True})
    if verdict_rules.is_required and report.status is None:
        result.halts = True
        return result.copy_with_failure(f"The {role} ended its turn without a verdict, even after a reminder.")
    if verdict_rules.is_advisory:
        result.report = AgentReport(replies=report.replies)
    if report.status is Status.CHANGES_REQUESTED and (has_verdict_check(stage) or not verdict_rules.is_advisory):
        lines = [f"The {role} asks for changes: {report.summary}"]
        for finding in report.findings:
            lines.append(f"- {finding.title} ({finding.path or 'general'}:{finding.line or ''}) {finding.body}")
        return result.copy_with_failure("\n".join(lines), is_patch_fault=True)
    return result
