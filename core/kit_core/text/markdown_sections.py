"""Extracts the title and the acceptance criteria from Markdown, ignoring code blocks and block quotes."""

import re
from functools import cache

lazy from markdown_it import MarkdownIt

MAX_MARKDOWN_LINE_COUNT = 10_000

# Any space character may follow the `#`: on some Mac layouts, its modifier key turns the space into a no-break space.
_PLAIN_HEADING = re.compile(r"#{1,6}[^\S\n]([^\n#]+)(?:\n|$)")
_CRITERIA_PHRASE = re.compile(r"acceptance[\s_-]+criteri(?:a|on)", re.IGNORECASE)
_CRITERIA_LABEL = re.compile(rf"[*_]{{0,3}}{_CRITERIA_PHRASE.pattern}[*_: ]*", re.IGNORECASE)
_CHECKBOX = re.compile(r"^\[[ xX~]\](?:\s+|$)")


@cache
def _get_parser() -> MarkdownIt:
    return MarkdownIt("commonmark").disable(["inline", "text_join"])


def split_first_heading(markdown: str) -> tuple[str | None, str]:
    """Return the text of the first heading in `markdown`, and the body. An "Acceptance criteria" heading gives None.

    The body omits the heading only if the heading is on the first line.
    """
    if match := _PLAIN_HEADING.match(markdown):  # the common case, which avoids importing the parser
        title, body = match[1], markdown[match.end() :]
    else:
        tokens = _get_parser().parse(markdown)
        heading_indexes = (
            index for index, token in enumerate(tokens) if token.type == "heading_open" and token.level == 0
        )
        heading_index = next(heading_indexes, None)
        if heading_index is None:
            return None, markdown
        start_line, end_line = tokens[heading_index].map or (0, 0)
        title = tokens[heading_index + 1].content
        body = markdown if start_line else "\n".join(markdown.split("\n")[end_line:])
    if _CRITERIA_LABEL.fullmatch(title):
        return None, markdown
    return " ".join(title.split()) or None, body


def parse_acceptance_criteria(markdown: str) -> tuple[str, ...]:
    """Return the list items of `markdown` under an "Acceptance criteria" heading, or a label with only that phrase."""
    if not _CRITERIA_PHRASE.search(markdown):
        return ()
    lines = markdown.split("\n", MAX_MARKDOWN_LINE_COUNT)[:MAX_MARKDOWN_LINE_COUNT]
    tokens = _get_parser().parse("\n".join(lines))
    words_by_item: list[list[str]] = []
    # The HTML tag that opened the criteria section. "p" sorts after "h6", so any heading ends a label's section.
    section_tag: str | None = None
    is_in_item = False
    for index, token in enumerate(tokens):
        if token.level == 0 and token.type in ("heading_open", "paragraph_open"):
            text = tokens[index + 1].content
            is_heading = token.type == "heading_open"
            is_next_label = section_tag == "p" and (text.endswith(":") or text.startswith("**"))
            if section_tag and ((is_heading and token.tag <= section_tag) or is_next_label):
                section_tag = None
            if not section_tag and (_CRITERIA_PHRASE.search(text) if is_heading else _CRITERIA_LABEL.fullmatch(text)):
                section_tag = token.tag
        elif section_tag and token.level == 1 and token.type in ("list_item_open", "list_item_close"):
            is_in_item = token.type == "list_item_open"
            if is_in_item:
                words_by_item.append([])
        elif is_in_item and token.type in ("inline", "fence", "code_block"):
            words_by_item[-1].extend(_CHECKBOX.sub("", token.content).split())
    return tuple(" ".join(words) for words in words_by_item if words)
