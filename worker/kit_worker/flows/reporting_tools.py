"""The tools with which an agent reports its verdict, replies, questions, findings and proofs.

They only update an AgentReport, so a call is safe to repeat. A role has the same tools in every turn, since a change
would invalidate the provider's prompt cache. The title, the docstring and the fields of every arguments class are sent
to the model as the tool's definition.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from kit_core.domain.definitions import SkillDefinition
from kit_core.domain.findings import Finding, Severity
from kit_core.domain.merge_request_state import Proof
from kit_core.domain.status import Status
from kit_worker.agent.interface import AgentTool, ToolError
from kit_worker.flows.models import AgentReport, FlowInput, ThreadReply

MAX_FINDING_COUNT = 20
MAX_PROOF_COUNT = 50
_MAX_DERIVED_TITLE_LENGTH = 200

# These are not `type` statements, which Pydantic would emit as `$ref`s in the tools' schemas.
NonEmptyText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
ShortText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]


class SetStatusArguments(BaseModel, title="SetStatus"):
    """Give your verdict and end your turn. The worker applies it once its own checks pass. Call it last."""

    status: str = Field(description="The name that follows `status::`. Your brief lists the legal ones.")
    summary: NonEmptyText = Field(
        description="Markdown for people: what you did or found. A planner's summary is the plan."
    )


class ReplyArguments(BaseModel, title="Answer"):
    """Answer a comment in its thread. It is posted when your job ends; a second call for a thread replaces it."""

    thread: str = Field("", description="The comment's `thread`. Leave it out to answer the latest that asked for you.")
    text: NonEmptyText = Field(description="Markdown.")


class AskHumanArguments(BaseModel, title="Ask"):
    """Ask a person something that you cannot work out or safely assume. It ends your turn; the answer wakes you."""

    question: NonEmptyText = Field(
        description="One question that stands on its own, with the options and your recommendation."
    )


class ReportFindingArguments(BaseModel, title="NewFinding"):
    """Report one problem. It becomes a thread on that line of the diff. Only a blocking one sends the work back."""

    severity: Severity = Field(description="blocking: it must not merge like this. suggestion, nit: it may.")
    title: ShortText = Field(description="The problem in one line.")
    body: str = Field("", description="Why it matters, how to see it, and what would fix it.")
    path: str | None = Field(None, description="The file, from the repository's root.")
    line: int | None = Field(None, ge=1, description="The line in the new version of that file.")


class ResolveFindingArguments(BaseModel, title="Resolve"):
    """Close an open finding that is fixed, or that you withdraw."""

    id: int
    note: str = Field("", description="How you know.")


class ProveCriterionArguments(BaseModel, title="Prove"):
    """Name the test that proves one acceptance criterion. The worker runs it on the base and on the head."""

    criterion: ShortText = Field(
        description="The criterion's number in your brief, or its text if the brief lists none."
    )
    test: ShortText = Field(description="The test's name, as its runner reports it.")
    command: ShortText = Field(description="A shell command that runs just that test from the repository's root.")
    files: list[str] = Field([], description="The test files and fixtures to lay over the base, so it can run there.")
    new_behaviour: bool = Field(True, description="False only if the criterion is that something keeps working.")


class LoadSkillArguments(BaseModel, title="LoadSkill"):
    """Read one of the project's skills."""

    name: str


@dataclass
class ReportingTools:
    """The handlers of the reporting tools for one turn. They accumulate `report`, and save it after every change."""

    flow_input: FlowInput
    role: str
    allowed_statuses: tuple[Status, ...]  # in addition to `blocked`
    report: AgentReport
    thread_ids: list[str]  # the threads that the agent may reply in; those of the triggering comments come last
    skills: Mapping[str, SkillDefinition]
    save_report: Callable[[AgentReport], Awaitable[None]]

    def build_tools(self, *, should_report_findings: bool, should_record_proofs: bool) -> list[AgentTool]:
        tools = []
        if self.skills:
            tools.append(AgentTool.from_model("load_skill", LoadSkillArguments, self._load_skill))
        if self.flow_input.has_merge_request or self.allowed_statuses:
            tools.append(AgentTool.from_model("mr_set_status", SetStatusArguments, self._set_status))
        if self.flow_input.has_merge_request:
            tools.append(AgentTool.from_model("reply", ReplyArguments, self._record_reply))
            tools.append(AgentTool.from_model("ask_human", AskHumanArguments, self._record_question))
        if should_report_findings:
            tools.append(AgentTool.from_model("report_finding", ReportFindingArguments, self._report_finding))
            tools.append(AgentTool.from_model("resolve_finding", ResolveFindingArguments, self._resolve_finding))
        if should_record_proofs:
            tools.append(AgentTool.from_model("prove_criterion", ProveCriterionArguments, self._record_proof))
        return tools

    async def _set_status(self, arguments: SetStatusArguments) -> str:
        valid_statuses = (*self.allowed_statuses, Status.BLOCKED)
        status_name = arguments.status.strip().lower().removeprefix("status::")
        status = next((status for status in valid_statuses if status == status_name), None)
        if status is None:
            raise ToolError(
                f"You may not ask for `{arguments.status}` in this turn. Legal statuses: {', '.join(valid_statuses)}."
            )
        if status is Status.CHANGES_REQUESTED:
            self._ensure_blocking_finding(arguments.summary)
        elif status is not Status.BLOCKED and _has_blocking_finding(self.report.findings):
            raise ToolError("You reported a blocking finding. Ask for changes-requested, or report it again as less.")
        self.report.status = status
        self.report.summary = arguments.summary
        self.report.question = None
        await self.save_report(self.report)
        return "Recorded. Your turn is over."

    def _ensure_blocking_finding(self, summary: str) -> None:
        """Ensure that a request for changes has an open blocking finding.

        If the agent reported no finding, create one from `summary`. If it reported only others, raise ToolError.
        """
        open_findings = [
            finding
            for finding in self.flow_input.findings
            if not finding.resolved and finding.id not in self.report.resolved
        ]
        if _has_blocking_finding([*self.report.findings, *open_findings]):
            return
        if self.report.findings:
            raise ToolError("Only a blocking finding sends work back, and none stands. Report one, or pass the work.")
        first_line, _, other_lines = summary.partition("\n")
        body = summary if len(first_line) > _MAX_DERIVED_TITLE_LENGTH else other_lines.strip()
        self._add_finding(Finding(severity="blocking", title=first_line[:_MAX_DERIVED_TITLE_LENGTH], body=body))

    def _add_finding(self, finding: Finding) -> None:
        """Add `finding`, replacing a duplicate from this turn. Reject a duplicate of an open or dismissed finding."""
        for duplicate in filter(finding.is_duplicate_of, self.flow_input.findings):
            if duplicate.dismissed:
                raise ToolError("A person closed this finding, so it may not be raised again.")
            if not duplicate.resolved:
                raise ToolError(f"This is the open finding {duplicate.id}. It stays open unless you resolve it.")
        other_findings = [other for other in self.report.findings if not finding.is_duplicate_of(other)]
        if len(other_findings) >= MAX_FINDING_COUNT:
            raise ToolError(f"{MAX_FINDING_COUNT} findings is the most for one round. Put the rest in your summary.")
        self.report.findings = [*other_findings, finding.model_copy(update={"role": self.role})]

    async def _record_reply(self, arguments: ReplyArguments) -> str:
        thread_id = arguments.thread or (self.thread_ids[-1] if self.thread_ids else "")
        if thread_id and thread_id not in self.thread_ids:
            raise ToolError(f"There is no thread {thread_id}. Use the `thread` of a comment or finding in your brief.")
        reply = ThreadReply(thread=thread_id, text=arguments.text)
        self.report = self.report.merge_report(AgentReport(replies=[reply]))
        await self.save_report(self.report)
        return "It will be posted when your job ends."

    async def _record_question(self, arguments: AskHumanArguments) -> str:
        self.report.status = None
        self.report.question = arguments.question
        await self.save_report(self.report)
        return "It will be asked. Your turn is over."

    async def _report_finding(self, arguments: ReportFindingArguments) -> str:
        self._add_finding(Finding(**arguments.model_dump()))
        await self.save_report(self.report)
        return "Recorded."

    async def _resolve_finding(self, arguments: ResolveFindingArguments) -> str:
        open_ids = [finding.id for finding in self.flow_input.findings if not finding.resolved]
        if arguments.id not in open_ids:
            formatted_ids = ", ".join(map(str, open_ids)) or "none"
            raise ToolError(f"There is no open finding {arguments.id}. Open: {formatted_ids}.")
        self.report.resolved[arguments.id] = arguments.note
        await self.save_report(self.report)
        return "Recorded."

    async def _record_proof(self, arguments: ProveCriterionArguments) -> str:
        criteria = self.flow_input.criteria
        # The agent may refer to a criterion by its number or by its text.
        criteria_by_reference = {str(number): criterion for number, criterion in enumerate(criteria, 1)}
        criteria_by_reference |= {criterion: criterion for criterion in criteria}
        if criteria and arguments.criterion not in criteria_by_reference:
            raise ToolError(f"Name the criterion by its number, from 1 to {len(criteria)}.")
        if len(self.report.proofs) >= MAX_PROOF_COUNT:
            raise ToolError(f"{MAX_PROOF_COUNT} proofs is the most for one merge request.")
        criterion = criteria_by_reference.get(arguments.criterion, arguments.criterion)
        proof = Proof(**arguments.model_dump() | {"criterion": criterion})
        self.report = self.report.merge_report(AgentReport(proofs=[proof]))
        await self.save_report(self.report)
        return "Recorded. The worker will run it after your verdict."

    async def _load_skill(self, arguments: LoadSkillArguments) -> str:
        if arguments.name not in self.skills:
            raise ToolError(f"There is no such skill. The project has: {', '.join(self.skills)}.")
        return f"(Its files are in .slopkit/skills/{arguments.name}/.)\n\n{self.skills[arguments.name].body}"


def _has_blocking_finding(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "blocking" for finding in findings)
