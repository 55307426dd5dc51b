"""Renders the HTML pages. User content is escaped, except for formatting tags without attributes."""

import html
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup
from starlette.responses import HTMLResponse

from kit_simulator.gitlab.routing import RequestContext

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src 'self'"
)
_ESCAPED_FORMATTING_TAG = re.compile(r"&lt;(/?(?:details|summary|ul|ol|li|br|sub|sup|b|i|code|kbd))\s*/?&gt;")


def _sanitize_html(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    """Remove comments from the HTML token at `index`, and escape everything but the allowed formatting tags."""
    uncommented = re.sub(r"(?s)<!--.*?(-->|\Z)", "", tokens[index].content)
    return _ESCAPED_FORMATTING_TAG.sub(r"<\1>", html.escape(html.unescape(uncommented)))


_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_MARKDOWN.add_render_rule("html_block", _sanitize_html)
_MARKDOWN.add_render_rule("html_inline", _sanitize_html)


@lru_cache(maxsize=2048)
def render_markdown(text: str | None) -> Markup:
    return Markup(_MARKDOWN.render(text or ""))


@cache
def _get_template_environment() -> Environment:
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters["markdown"] = render_markdown
    return environment


def render_page(context: RequestContext, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    users = list(context.instance.users.values())
    page = (
        _get_template_environment()
        .get_template(template)
        .render(base=context.instance.url, viewer=context.viewer, users=users, **values)
    )
    return HTMLResponse(page, status, {"Content-Security-Policy": CONTENT_SECURITY_POLICY})
