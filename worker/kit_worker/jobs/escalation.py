"""Asks for a user's help in an issue, for work that has no merge request. Each topic has at most one open issue."""

from datetime import datetime, timedelta

from kit_core.domain.waits import WaitCondition
from kit_core.messages.automation import format_wait_issue
from kit_core.store.keys import REPORTED_TOPICS_KEY
from kit_core.text.markdown import escape_inline
from kit_core.text.markers import parse_marker
from kit_worker.jobs.context import JobContext
from kit_worker.runtime.results import Deferred

_TOPIC_EXPIRY = timedelta(days=1)  # of a report on a commit, which cannot be closed


async def list_open_topics(context: JobContext) -> set[str]:
    """Return the topics of the bot's open issues or, if issues are disabled, those reported in the last day."""
    if not context.project.metadata.issues_enabled:
        return set(await _get_recent_topics(context))
    return {
        parse_marker(issue.description).get("topic", "")
        for issue in await context.gitlab.list_issues(state="opened")
        if issue.author and issue.author.id in context.own_account_ids
    }


async def open_escalation_issue(context: JobContext, topic: str, title: str, description: str) -> None:
    """Open an issue, unless `topic` has one.

    If issues are disabled, comment on the default branch's head, which notifies that commit's author.
    """
    gitlab = context.gitlab
    if topic in await list_open_topics(context):
        return
    if context.project.metadata.issues_enabled:
        await context.effects.apply_change(
            "issue", lambda: gitlab.create_issue(title, description, marker={"topic": topic})
        )
    elif branch := await gitlab.get_branch(context.project.default_branch):
        comment = f"**{escape_inline(title)}**\n\n{description}"
        await context.effects.apply_change("issue", lambda: gitlab.comment_on_commit(branch.sha, comment))
        await context.put_value(REPORTED_TOPICS_KEY, await _get_recent_topics(context) | {topic: context.now})


async def defer_with_issue(context: JobContext, wait: WaitCondition, username: str | None = None) -> Deferred:
    """Park the job. If only a user can end `wait`, report it in an issue that mentions `username`."""
    job = context.job
    if wait.until is None:
        title = f"A run of `{job.flow}` waits for a person"
        description = format_wait_issue(username, job.id, wait.reason)
        await open_escalation_issue(context, f"waits:{job.flow}", title, description)
    return Deferred.from_wait(wait)


async def _get_recent_topics(context: JobContext) -> dict[str, datetime]:
    topics = await context.get_value(REPORTED_TOPICS_KEY) or {}
    return {topic: reported_at for topic, reported_at in topics.items() if context.now - reported_at < _TOPIC_EXPIRY}
