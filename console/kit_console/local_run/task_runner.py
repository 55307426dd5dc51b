"""Runs a task's turns locally until it is approved or blocked, with the policy functions that workers use."""

import asyncio
import json
from dataclasses import asdict
from typing import TextIO

from kit_console.local_run.repository import LocalRepository
from kit_console.local_run.state import LOCAL_USERNAME, LocalRunState
from kit_console.terminal.progress import ProgressTerminal
from kit_core import clock
from kit_core.domain.causes import STATUS_TURN
from kit_core.domain.flow import Flow
from kit_core.domain.merge_request_state import TurnSnapshot
from kit_core.domain.reasons import ReasonCode
from kit_core.domain.status import Kind, Status, get_role_flow
from kit_core.domain.usage import LimitViolation
from kit_core.errors import KitError, TransientError
from kit_core.messages.merge_requests import format_block_explanation
from kit_core.policy.patch_change import Patch, apply_patch_change
from kit_core.policy.turn_result import build_turn_snapshot, plan_turn_effects
from kit_core.settings import BudgetSettings, load_settings
from kit_core.text.diffs import find_weakened_tests
from kit_core.text.markdown import join_paragraphs
from kit_worker.agent.interface import BudgetExceededError
from kit_worker.agent.settings import AgentSettings
from kit_worker.agent.transcript import InMemoryTranscriptWriter, TranscriptEntry
from kit_worker.agent.usage_limits import InMemoryUsageLimiter
from kit_worker.checkout import Checkout
from kit_worker.flows.context import FlowContext, InMemoryStepLog
from kit_worker.flows.engine import run_flow
from kit_worker.flows.models import FlowInput, FlowResult
from kit_worker.flows.turn_input import TurnTask, build_turn_input, build_turn_report, record_flow_result

TRANSIENT_RETRY_DELAYS_SECONDS = (5, 15, 30, 60)
_MAX_RETRY_DELAY_SECONDS = 300
_COMMIT_RECOVERY_TIMEOUT_SECONDS = 60
_STATUS_STYLES = frozendict(
    {Status.APPROVED: "bold green", Status.BLOCKED: "bold red", Status.CHANGES_REQUESTED: "bold yellow"}
)


class _CheckpointStepLog(InMemoryStepLog):
    bundle = b""  # the commits that have passed validation

    async def save_checkpoint(self, bundle: bytes) -> None:
        self.bundle = bundle


def get_local_flow(role: str, state: LocalRunState, source: LocalRepository) -> Flow:
    """Return the task's own flow if it names one and `role` is its author, else the default flow of `role`."""
    task_flow = state.item.flow if role == Kind.TASK.author_role else None
    return source.definitions.flows[task_flow or get_role_flow(role)]


class LocalTaskRunner:
    """Updates `state` turn by turn. It keeps the author's commits if a turn fails or is cancelled."""

    def __init__(
        self, source: LocalRepository, state: LocalRunState, terminal: ProgressTerminal, transcript: TextIO
    ) -> None:
        self._source, self._state, self._terminal, self._transcript = source, state, terminal, transcript
        self._ceilings, self._default_model = load_settings(BudgetSettings), load_settings(AgentSettings).model
        self._transcript_writer = InMemoryTranscriptWriter(self._record_entry, source.secrets)
        self._turn_count = 0

    def _record_entry(self, entry: TranscriptEntry) -> None:
        print(json.dumps({"role": self._terminal.role, **asdict(entry)}), file=self._transcript, flush=True)
        self._terminal.print_transcript_entry(entry)

    async def run_task(self) -> None:
        """Run turns until the status selects no role. An interactive terminal prompts for answers and approval."""
        state, printed_status_count = self._state, 0
        async with self._source.open_lane() as lane:
            while True:
                if printed_status_count != len(state.status_history):
                    printed_status_count = len(state.status_history)
                    self._print_status(state.status_history[-1])
                if (role := state.label_state.role) is None:
                    return
                self._terminal.role = role
                self._turn_count += 1
                turn = build_turn_snapshot(
                    state.merge_request_state,
                    state.label_state,
                    role=role,
                    head=state.head,
                    target_sha=state.base,
                    payloads=[STATUS_TURN],
                )
                flow_input = await self._build_input(role, turn)
                await self._apply_result(turn, flow_input, await self._run_turn(lane, flow_input))

    def _print_status(self, status: Status) -> None:
        self._terminal.print_progress("kit", f"status: {status}", _STATUS_STYLES.get(status, "bold"))
        if status is Status.TESTING:
            self._terminal.print_progress("kit", "Proofs run on the head, then on the base, where they should fail.")

    async def _build_input(self, role: str, turn: TurnSnapshot) -> FlowInput:
        source, state = self._source, self._state
        task = TurnTask(
            title=state.item.title,
            text=state.item.body,
            branch=state.branch,
            target_branch=source.branch,
            agent_choice=state.item.agent_choice,
            comments=state.list_open_comments(),
            triggering_comment_ids=state.triggering_comment_ids,
            findings=state.findings,
        )
        state.triggering_comment_ids = ()
        return await build_turn_input(
            source.repo,
            state.merge_request_state,
            turn,
            task,
            role=role,
            default_sha=state.base,
            should_keep_commits=source.definitions.roles[role].should_commit,
        )

    async def _run_turn(self, lane: str, flow_input: FlowInput) -> FlowResult:
        """Run the flow. After a transient error, it resumes from its last step, as a job does."""
        source, state, step_log = self._source, self._state, _CheckpointStepLog()
        usage_limiter = InMemoryUsageLimiter(
            self._ceilings, source.definitions.config.budget, clock.get_current_time, state.usage_total
        )
        run_key, delays = f"turn-{self._turn_count}", iter(TRANSIENT_RETRY_DELAYS_SECONDS)
        try:
            while True:
                async with source.open_checkout(
                    lane, job=run_key, start=flow_input.head, branch=state.branch, log=self._write_notice
                ) as checkout:
                    context = FlowContext(
                        run_key=run_key,
                        flow_input=flow_input,
                        definitions=source.definitions,
                        default_model=self._default_model,
                        repo=source.repo,
                        checkout=checkout,
                        step_log=step_log,
                        transcript_writer=self._transcript_writer,
                        usage_limiter=usage_limiter,
                    )
                    readiness = asyncio.gather(checkout.wait_until_ready(), return_exceptions=True)
                    try:
                        return await run_flow(get_local_flow(flow_input.role, state, source), context)
                    except (Exception, asyncio.CancelledError) as error:
                        if flow_input.should_keep_commits and readiness.done():  # no commit exists before that
                            await self._recover_commits(checkout, step_log)
                        if not isinstance(error, TransientError) or (delay_seconds := next(delays, None)) is None:
                            raise
                        wait_seconds = min(max(delay_seconds, error.retry_after or 0), _MAX_RETRY_DELAY_SECONDS)
                        await self._write_notice(f"Trying again in {wait_seconds:.0f} s. {error}")
                await asyncio.sleep(wait_seconds)
        finally:
            state.usage_total += usage_limiter.usage_total

    async def _write_notice(self, text: str) -> None:
        await self._transcript_writer.write_entry("checkout", "notice", text)

    async def _recover_commits(self, checkout: Checkout, step_log: _CheckpointStepLog) -> None:
        """Keep all commits of an interrupted turn or, if that fails, those of its finished stages."""
        if step_log.bundle:
            await self._set_head(await self._source.repo.import_bundle(step_log.bundle))
        try:
            async with asyncio.timeout(_COMMIT_RECOVERY_TIMEOUT_SECONDS):
                await self._set_head((await checkout.collect_commits()).head)
        except (KitError, TimeoutError) as error:
            await self._write_notice(f"The newest commits could not be kept. {error}")

    async def _apply_result(self, turn: TurnSnapshot, flow_input: FlowInput, result: FlowResult) -> None:
        state, role, config = self._state, flow_input.role, self._source.definitions.config
        await self._set_head(result.head)
        record_flow_result(state.merge_request_state, turn, flow_input, result)
        if isinstance(result.stop_error, BudgetExceededError):
            state.block_task(_format_budget_stop(result.stop_error.violation))
            return
        if result.stop_error:
            raise result.stop_error
        has_question = result.verdict is None and bool(result.report.question)
        report = build_turn_report(role, result, None if has_question else result.verdict or Status.BLOCKED)
        # With no user to ask, starting the run counts as approving its plan.
        approve_plans = config.approve_plans and self._terminal.is_interactive
        plan = plan_turn_effects(
            state.merge_request_state,
            state.label_state,
            turn,
            report,
            cycle_limit=config.cycle_limit,
            approve_plans=approve_plans,
        )
        state.merge_request_state = plan.state
        self._publish_report(turn, role, result)
        if has_question and result.report.question:
            await self._ask_question(role, result.report.question)
        elif plan.transition.is_awaiting_design:
            await self._request_plan_approval()
        elif plan.transition.status is None or plan.is_blocked:
            state.block_task(format_block_explanation(report, plan.transition, result.failure, state.findings))
        else:
            state.enter_status(plan.transition.status)

    def _publish_report(self, turn: TurnSnapshot, role: str, result: FlowResult) -> None:
        """Add the findings and replies of `result` to the discussion, and print them."""
        state, terminal, report = self._state, self._terminal, result.report
        if turn.status is not Status.PLANNING:
            for reason in result.unverified_reasons:
                terminal.print_progress("kit", f"Not verified: {reason}.", "yellow")
        for finding in state.apply_review_findings(result):
            location = f" ({finding.path}:{finding.line or ''})" if finding.path else ""
            terminal.print_progress(role, f"{finding.severity}: {finding.title}{location}", "yellow")
        for reply in report.replies:
            state.add_comment(f"kit-{role}", reply.text, reply.thread)
            terminal.print_markdown(reply.text)
        if report.summary and (result.verdict or not report.question):
            terminal.print_markdown(report.summary)

    async def _set_head(self, head: str) -> None:
        state, results, repo = self._state, self._state.merge_request_state, self._source.repo
        state.head = head
        if results.head == head:
            return
        for commit in await repo.list_commits(results.head or state.base, head):
            self._terminal.print_progress(self._terminal.role, f"committed {commit.sha[:8]} {commit.subject}")
        patch_id = await repo.compute_patch_digest(state.base, head)
        patch = Patch(
            head,
            state.base,
            patch_id,
            weakened_tests=find_weakened_tests(await repo.get_diff(state.base, head)),
            is_content_changed=results.patch_id not in (None, patch_id),
        )
        state.merge_request_state = apply_patch_change(
            results, patch, state.label_state.status, clock.get_current_time()
        )

    async def _ask_question(self, role: str, question: str) -> None:
        state, terminal = self._state, self._terminal
        terminal.print_progress(role, "asks you:", "bold")
        terminal.print_markdown(question)
        answer = "" if terminal.is_interactive else None
        while answer == "":
            answer = await terminal.prompt_user("Your answer:")
        if answer is None:
            state.block_on_unanswered_question(role, question)
        else:
            thread_id = state.add_comment(f"kit-{role}", question).thread_id
            state.triggering_comment_ids = (state.add_comment(LOCAL_USERNAME, answer, thread_id).id,)

    async def _request_plan_approval(self) -> None:
        state = self._state
        answer = await self._terminal.prompt_user("Press Enter to approve the plan, or say what to change:")
        if answer is None:
            state.block_task("The plan was not approved.")
        elif answer:
            state.triggering_comment_ids = (state.add_comment(LOCAL_USERNAME, answer).id,)
        else:
            state.enter_status(Status.DEVELOPING)


def _format_budget_stop(violation: LimitViolation) -> str:
    """Describe `violation` for a local run, where `@kit grant` does not exist."""
    subject, config_key = ("turn", "job") if violation.scope == "job" else ("task", "mergeRequest")
    values = violation.reason.parameters
    if violation.reason.code is ReasonCode.TIME_LIMIT:
        limit = f"{values['minutes']:g} minutes"
    else:
        limit = f"{values['limit']}: it has spent {values['usage']}"
    variables = f"KIT_BUDGET_{violation.scope.upper()}_*"
    return join_paragraphs(
        f"This {subject} reached its budget of {limit}.",
        f"The limit is the lower of `budget.{config_key}` in `.slopkit/config.ts` and `{variables}`.",
    )
