"""A reason that is quoted in GitLab has no active markup and names no other project."""

from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.messages.reasons import escape_plain_text, format_reason_markdown


def test_markup_mentions_and_quick_actions_are_escaped():
    markdown = escape_plain_text("@maintainer <img src=x> | [a](b)\n/close `@kit retry` text")
    assert markdown == "@\u2060maintainer \\<img src=x\\> \\| \\[a\\](b) /close `@kit retry` text"


def test_focus_reason_has_no_project_path():
    markdown = format_reason_markdown(Reason(ReasonCode.FOCUS_ON_OTHER_PROJECT))
    assert markdown.startswith("Workers focus on another project until")
