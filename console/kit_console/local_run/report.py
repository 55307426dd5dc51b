"""Renders the report of a local run as Markdown or JSON. It contains only results for the last commit."""

from collections.abc import Sequence
from typing import Any

from kit_console.local_run.state import LocalRunState
from kit_core.domain.config import Config
from kit_core.domain.status import Kind
from kit_core.git import Commit
from kit_core.messages.merge_requests import format_open_findings
from kit_core.messages.status_note import format_evidence
from kit_core.text.markdown import escape_inline, format_quote, join_paragraphs


def render_run_report(
    state: LocalRunState, config: Config, result: str, branch: str | None, commits: Sequence[Commit]
) -> str:
    results = state.merge_request_state
    branch_line = f"The branch `{branch}` has these commits on top of {state.base[:8]}:"
    verdicts = (
        f"**{stage.capitalize()}: {'passed' if verdict.passed else 'changes requested'}**\n\n"
        + format_quote(verdict.summary)
        for stage, verdict in results.verdicts.items()
        if verdict.patch and verdict.patch == results.patch_id  # both a void verdict and an empty patch have the id ""
    )
    findings = format_open_findings(state.findings)
    return join_paragraphs(
        f"### {escape_inline(state.item.title)}: {result}",
        state.block_reason,
        "" if findings in state.block_reason else findings,
        branch_line if branch else "Nothing was committed, so there is no branch.",
        "\n".join(f"- {commit.sha[:8]} {escape_inline(commit.subject)}" for commit in commits),
        "**No test suite was run**, since `test` is the project's pipeline." if config.test == "pipeline" else "",
        format_evidence(results, Kind.TASK, config.test),
        *verdicts,
        f"Cycle {state.label_state.cycle_count} of {config.cycle_limit} · {state.usage_total}",
    )


def build_run_report_data(
    state: LocalRunState, result: str, branch: str | None, commits: Sequence[Commit]
) -> dict[str, Any]:
    results, usage = state.merge_request_state, state.usage_total
    check = None
    if results.check and results.check.sha == state.head:
        has_run = bool(results.check.command)
        check = results.check.model_dump() | {"passed": results.check.passed and has_run, "skipped": not has_run}
    return {
        "result": result,
        "reason": state.block_reason or None,
        "title": state.item.title,
        "branch": branch,
        "base": state.base,
        "head": state.head,
        "commits": [{"sha": commit.sha, "subject": commit.subject} for commit in commits],
        "history": state.status_history,
        "cycles": state.label_state.cycle_count,
        "plan": results.plan,
        "check": check,
        "proofs": [{**proof.model_dump(), "proves": proof.is_proven} for proof in results.proofs],
        "weakened_tests": results.weakened_tests,
        "findings": [finding.model_dump(exclude={"thread", "dismissed"}) for finding in state.findings],
        "spent": {
            "usd": usage.usd,
            "tokens": usage.tokens,
            "unpriced": usage.has_unpriced_tokens,
            "requests": usage.requests,
        },
    }
