"""Builds an agent's prompts from a FlowInput. Text that rarely changes comes first, so that providers can cache it."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from kit_core.domain.definitions import Definitions
from kit_core.domain.findings import Finding
from kit_core.domain.status import STATUS_DEFINITIONS, Status
from kit_core.text.markdown import truncate_middle
from kit_worker.flows.models import FlowInput, PromptComment

type _Section = tuple[str, str]  # a title and a body

NO_REPLY_SENTINEL = "NO_REPLY"
MAX_DIFF_LENGTH = 60_000
MAX_DISCUSSION_LENGTH = 40_000
MAX_TEXT_LENGTH = 40_000
_MAX_FINDING_LENGTH = 3000
_MAX_STAGE_OUTPUT_LENGTH = 8000


def _wrap_in_tag(tag: str, text: str, **attributes: object) -> str:
    """Return the untrusted `text` in an XML-style element, or "" if it is empty. Empty `attributes` are omitted.

    A closing `tag` in `text` is escaped, so that the rest of `text` cannot pose as the worker's instructions.
    """
    formatted_attributes = (f"{name}={json.dumps(str(value))}" for name, value in attributes.items() if value)
    opening_tag = " ".join([tag, *formatted_attributes])
    escaped_text = re.sub(rf"<(?=/{tag}\b)", "&lt;", text.strip("\n"))
    return f"<{opening_tag}>\n{escaped_text}\n</{tag}>" if escaped_text else ""


def _format_sections(*sections: _Section) -> str:
    """Return `sections` as Markdown, omitting those with an empty body."""
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in sections if body)


def _format_bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _format_comment(comment: PromptComment) -> str:
    text = truncate_middle(comment.text, MAX_DISCUSSION_LENGTH)
    return _wrap_in_tag("comment", text, author=comment.author, thread=comment.thread_id, on=comment.location)


def select_first_comment_batch(comments: Sequence[PromptComment]) -> Sequence[PromptComment]:
    """Return the longest prefix of `comments` that fits in `MAX_DISCUSSION_LENGTH`, and at least the first comment."""
    total_lengths = accumulate(len(_format_comment(comment)) for comment in comments)
    return comments[: max(1, sum(length <= MAX_DISCUSSION_LENGTH for length in total_lengths))]


def format_prompt_comments(comments: Sequence[PromptComment]) -> str:
    return "\n".join(map(_format_comment, comments))


def _format_discussion(comments: Sequence[PromptComment]) -> str:
    """Format the newest `comments` that fit in `MAX_DISCUSSION_LENGTH`, after the number of omitted ones."""
    newest_comments = select_first_comment_batch(comments[::-1])[::-1]
    omitted_count = len(comments) - len(newest_comments)
    notice = f"({omitted_count} earlier comments are left out.)\n" if omitted_count else ""
    return notice + format_prompt_comments(newest_comments)


def _format_finding(finding: Finding) -> str:
    return _wrap_in_tag(
        "finding",
        truncate_middle(f"{finding.title}\n{finding.body}", _MAX_FINDING_LENGTH),
        id=finding.id,
        severity=finding.severity,
        by=finding.role,
        thread=finding.thread,
        on=f"{finding.path}:{finding.line or ''}" if finding.path else "",
    )


def _format_diff(diff: str) -> str:
    notice = "\nThis is cut short. Use git in the checkout for the rest." if len(diff) > MAX_DIFF_LENGTH else ""
    return _wrap_in_tag("diff", diff[:MAX_DIFF_LENGTH]) + notice


def _exclude_triggering_comments(comments: Iterable[PromptComment], flow_input: FlowInput) -> list[PromptComment]:
    return [comment for comment in comments if comment not in flow_input.triggering_comments]


def build_system_prompt(role: str, definitions: Definitions, flow_input: FlowInput) -> str:
    """Return the prompt of `role`, followed by the repository's guidance and the list of skills."""
    guidance = _wrap_in_tag("guidance", truncate_middle(flow_input.guidance, MAX_TEXT_LENGTH))
    skills = _format_bullets(f"{name}: {skill.description}" for name, skill in definitions.skills.items())
    sections = _format_sections(
        ("This repository's guidance for agents", guidance),
        ("Skills", skills and f"Load one with load_skill before you do work that it covers.\n\n{skills}"),
    )
    return f"# Role: {role}\n\n{definitions.roles[role].prompt.strip()}\n\n{sections}".strip()


def _describe_checkout(flow_input: FlowInput, definitions: Definitions) -> str:
    """Return a paragraph on the checkout's branch and commit, the test command, and its result on that commit."""
    text = f"The checkout is on `{flow_input.branch}` at {flow_input.head[:12]}."
    if flow_input.head != flow_input.base:
        text += f" It left `origin/{flow_input.target_branch}` at {flow_input.base[:12]}."
    if flow_input.changes_since_last_turn and flow_input.should_keep_commits:
        text += " Whatever you left uncommitted in your last turn is gone."
    if test_command := definitions.config.test:
        text += f" The project's test command is {json.dumps(test_command)}."
    check = flow_input.last_check
    if check and check.command and check.sha == flow_input.head:
        text += f" The worker ran it on this commit, and it {'passed' if check.passed else 'failed'}."
        if check.skipped_directories:
            text += f" It skipped the tests of {json.dumps(check.skipped_directories)}."
    return text


def _build_state_sections(flow_input: FlowInput, definitions: Definitions) -> list[_Section]:
    """Return the sections on the current state, which both a new and a restored session receive."""
    open_findings = "\n".join(_format_finding(finding) for finding in flow_input.findings if not finding.resolved)
    dismissed_titles = _format_bullets(finding.title for finding in flow_input.findings if finding.dismissed)
    input_json = "" if flow_input.input is None else truncate_middle(json.dumps(flow_input.input), MAX_TEXT_LENGTH)
    return [
        ("Where things stand", _describe_checkout(flow_input, definitions)),
        ("Tests that this change deletes, skips or weakens", _format_bullets(flow_input.weakened_tests)),
        ("Open findings", open_findings),
        ("Findings that a person has closed", dismissed_titles and f"Do not raise these again.\n\n{dismissed_titles}"),
        ("Why this came back", _wrap_in_tag("output", flow_input.repair_reason)),
        ("Input", _wrap_in_tag("input", input_json)),
        ("Comments that ask for you", format_prompt_comments(flow_input.triggering_comments)),
    ]


def _build_task_sections(flow_input: FlowInput) -> list[_Section]:
    criteria = "\n".join(f"{number}. {criterion}" for number, criterion in enumerate(flow_input.criteria, 1))
    return [
        ("Task", _wrap_in_tag("task", truncate_middle(f"# {flow_input.title}\n\n{flow_input.task}", MAX_TEXT_LENGTH))),
        ("Plan", _wrap_in_tag("plan", truncate_middle(flow_input.plan, MAX_TEXT_LENGTH))),
        ("Acceptance criteria", criteria),
    ]


def build_initial_prompt(flow_input: FlowInput, definitions: Definitions) -> str:
    """Return the full context, for a new session."""
    changes = flow_input.changes_since_last_turn
    return _format_sections(
        *_build_task_sections(flow_input),
        ("The change so far", _format_diff(flow_input.diff)),
        ("Open discussion", _format_discussion(_exclude_triggering_comments(flow_input.comments, flow_input))),
        ("Changes since your last turn", _format_diff(changes.diff) if changes else ""),
        *_build_state_sections(flow_input, definitions),
    )


def build_update_prompt(flow_input: FlowInput, definitions: Definitions) -> str:
    """Return the changes since the role's last turn, for a restored session. If they are unknown, the full context."""
    changes = flow_input.changes_since_last_turn
    if changes is None:
        return build_initial_prompt(flow_input, definitions)
    return _format_sections(
        *(_build_task_sections(flow_input) if changes.has_task_changed else []),
        ("Changes since your last turn", _format_diff(changes.diff) or "No commit has changed the code."),
        ("New comments", format_prompt_comments(_exclude_triggering_comments(changes.comments, flow_input))),
        *_build_state_sections(flow_input, definitions),
    )


def build_action_prompt(
    flow_input: FlowInput,
    *,
    allowed_statuses: Sequence[Status],
    requires_verdict: bool,
    should_keep_commits: bool,
    stage_prompt: str | None,
) -> str:
    """Return the last section of a prompt, which tells the agent what to do and how to end its turn."""
    statuses = (*allowed_statuses, Status.BLOCKED)
    choices = _format_bullets(f"`{status}`: {STATUS_DEFINITIONS[status].request_condition}" for status in statuses)
    paragraphs = [stage_prompt.strip()] if stage_prompt else []
    if flow_input.triggering_comments:
        paragraphs.append(
            "Answer each comment that asks something of you with `reply`, in its thread. If it is a question, answer "
            "it and change nothing."
        )
    if not should_keep_commits:
        paragraphs.append("Nothing that you change in the checkout is kept.")
    elif flow_input.has_merge_request and not flow_input.requires_verdict:
        paragraphs.append("Commit a change only if you are asked for one. The worker pushes it.")
    if requires_verdict:
        subject = f"The status is `{flow_input.status}`, and you" if flow_input.status else "You"
        paragraphs.append(f"{subject} owe a verdict. End your turn with `mr_set_status`:\n\n{choices}")
    elif allowed_statuses:
        paragraphs.append(
            f"You owe no verdict. If you do finish this status's work, call `mr_set_status`:\n\n{choices}"
        )
    else:
        paragraphs.append("You cannot move the status in this turn. End with a short summary of what you did or found.")
    if flow_input.triggering_comments and not requires_verdict:
        paragraphs.append(f"If the comments need nothing from you, end with exactly {NO_REPLY_SENTINEL}.")
    return _format_sections(("Your turn", "\n\n".join(paragraphs)))


def format_earlier_outputs(outputs: Iterable[tuple[str, str]]) -> str:
    """Return a section with `outputs`, which are pairs of a stage's name and its text."""
    elements = (
        _wrap_in_tag("output", truncate_middle(text, _MAX_STAGE_OUTPUT_LENGTH), stage=stage_name)
        for stage_name, text in outputs
    )
    return _format_sections(("What earlier stages produced", "\n".join(filter(None, elements))))


def format_stage_failure(stage_name: str, failure: str) -> str:
    body = f"{_wrap_in_tag('output', failure)}\n\nPut right what caused this."
    return _format_sections((f"The stage `{stage_name}` failed", body))


def format_setup_failure(failure: str) -> str:
    advice = (
        "No check can pass while it fails. Put it right if this change caused it and you can commit, or else say so."
    )
    return _format_sections(("The checkout is not set up", f"{_wrap_in_tag('output', failure)}\n\n{advice}"))
