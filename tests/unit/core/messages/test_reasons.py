"""Rendering of reasons. A parameter may quote an agent or a user, so it must stay literal text in Markdown."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.messages.notes import format_wait_note
from kit_core.messages.reasons import MAX_MARKDOWN_TEXT_LENGTH, format_reason, format_reason_markdown
from kit_core.text.gitlab_text import sanitize_for_gitlab
from kit_core.text.markdown import format_code
from kit_core.text.markers import parse_marker
from kit_core.text.mentions import Mentions, parse_mentions

PARSER = MarkdownIt("commonmark").enable(["strikethrough", "table"])
WORD_JOINER = "\u2060"
UNTRUSTED_TEXTS = [
    "@maintainer @all @kit stop @kit-developer",
    "&#64;maintainer \\@maintainer",
    "error\n/merge\n/label ~status::approved",
    "<img src=x> <details> </details>",
    "\n<!-- kit note=status -->\n",
    "[text](https://example.com) ![image](https://example.com/a.png) <https://example.com>",
    "[text]: https://example.com",
    "**Approved** _a_ ~~b~~ | c |",
    "```\nunclosed fence",
    "` ` @maintainer",
    "# Heading",
    "- item",
    "1. item",
    "> quote",
    "back\\slash\\",
]
FRAGMENTS = ["`", "` `", "``", "\\", " ", "\n", "a", "@maintainer", "<b>", "[a](b)", "*", "|", "&#64;", "# ", "1. "]


def parse_inline_tokens(markdown: str) -> list:
    """Return the inline tokens of `markdown`, which must be one paragraph."""
    blocks = PARSER.parse(markdown)
    assert [block.type for block in blocks] == ["paragraph_open", "inline", "paragraph_close"]
    return blocks[1].children


@pytest.mark.parametrize("text", UNTRUSTED_TEXTS)
def test_plain_text_has_no_escapes(text):
    assert format_reason(Reason(ReasonCode.BOT_ACCOUNT, username=text)) == f"{text} is a bot"


@pytest.mark.parametrize("text", UNTRUSTED_TEXTS)
def test_parameter_renders_as_literal_text(text):
    [token] = parse_inline_tokens(format_reason_markdown(Reason.from_text(text)))
    assert token.type == "text"
    assert token.content.replace(WORD_JOINER, "") == " ".join(text.split())


@pytest.mark.parametrize("text", UNTRUSTED_TEXTS)
def test_nested_parameter_adds_no_mention_marker_or_line_to_a_note(text):
    reason = Reason.combine_all([Reason(ReasonCode.TRAIN_ENTRY_WAITS, iid=1, reason=Reason.from_text(text))])
    note = format_wait_note(None, "the train", reason)
    assert parse_mentions(note, ["developer"]) == Mentions()
    assert parse_marker(note) == {}
    assert "\n" not in note


def test_leading_quick_action_is_escaped_in_the_posted_note():
    assert sanitize_for_gitlab(format_reason_markdown(Reason.from_text("/merge")), []) == "\\/merge"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://example.com/<img src=x>", r"https\://example.com/\<img src=x\>"),
        ("www.example.com/<img src=x>", r"www\.example.com/\<img src=x\>"),
        ("https://example.com/`a <img src=x> @all`", r"https\://example.com/`a <img src=x> @all`"),
        ("`https://example.com`", "`https://example.com`"),
    ],
)
def test_url_starts_no_autolink_that_could_consume_an_escape(text, expected):
    assert format_reason_markdown(Reason.from_text(text)) == expected


def test_blank_code_span_does_not_expose_later_code_spans():
    markdown = format_reason_markdown(Reason.from_text("` ` `a` `@all <img src=x>`"))
    assert markdown == r"\` \` `a` `@all <img src=x>`"


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_parameter_yields_only_text_and_code_spans(text):
    tokens = parse_inline_tokens(format_reason_markdown(Reason(ReasonCode.BOT_ACCOUNT, username=text)))
    assert {token.type for token in tokens} <= {"text", "code_inline"}
    assert not any(re.search(r"@\w", token.content) for token in tokens if token.type == "text")


def test_template_code_spans_and_references_are_kept():
    assert format_reason_markdown(Reason(ReasonCode.RESUME)) == "`@kit resume`, since its job is paused"
    assert format_reason_markdown(Reason(ReasonCode.ISSUABLE_MISSING, reference="#12")).startswith("#12 ")


def test_braces_in_a_parameter_are_not_format_fields():
    assert format_reason(Reason(ReasonCode.NOT_RUN, reason=Reason.from_text("{reason} {"))) == "not run: {reason} {"


def test_combined_reasons_are_deduplicated_in_order():
    assert format_reason(Reason.combine_all(map(Reason.from_text, "bab"))) == "b; a"


def test_markdown_is_truncated():
    assert len(format_reason_markdown(Reason.from_text("a" * 5000))) == MAX_MARKDOWN_TEXT_LENGTH


def test_code_parameter_has_no_table_escape():
    reason = Reason(ReasonCode.TRAIN_PERMISSION, target=format_code("a|b"))
    assert "`a|b`" in format_reason(reason)
    assert "`a|b`" in format_reason_markdown(reason)
