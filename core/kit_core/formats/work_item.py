"""Parses and renders one spec, epic or task file. A parsed id is always valid as a directory name and in a branch."""

import re
import unicodedata
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator

from kit_core.domain.diagnostics import Diagnostic, quote_value
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.status import Kind
from kit_core.domain.syntax_node import SyntaxNode
from kit_core.domain.values import Effort, Identifier, ModelName, Risk, is_valid_ref_component
from kit_core.domain.work_item import MAX_WORK_ITEM_TITLE_LENGTH, WorkItem, get_work_item_kind
from kit_core.formats import yaml_tree
from kit_core.formats.diagnostics import InvalidFilesError, ParseError, collect_diagnostics
from kit_core.formats.files import decode_text
from kit_core.formats.syntax_tree import build_node, validate_tree
from kit_core.text.markdown_sections import MAX_MARKDOWN_LINE_COUNT, split_first_heading

WORK_ITEM_PATH_TEMPLATES = frozendict(
    {
        Kind.SPEC: f"{SLOPKIT_DIRECTORY}/specs/<name>/SPEC.md",
        Kind.EPIC: f"{SLOPKIT_DIRECTORY}/plans/epics/<name>/EPIC.md",
        Kind.TASK: f"{SLOPKIT_DIRECTORY}/plans/…/tasks/<name>/TASK.md",
    }
)
KINDS_BY_FILE_NAME = frozendict({f"{kind}.md": kind for kind in WORK_ITEM_PATH_TEMPLATES})
# Markdown would parse misplaced front matter as a heading, and the item would silently lose its blockers.
_MISPLACED_FRONT_MATTER_PATTERN = re.compile(
    r"\s*+(?:#.*\n\s*+)?(?:---\s*+)?(?P<key>title|name|id|blocked.?by):.*\n(?:.+\n){0,20}?---", re.IGNORECASE
)
_ID_HINT = 'use up to 100 letters, digits, "-", "_" and single dots inside'
_MAX_SLUG_LENGTH = 50
_TO_LOWERCASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _validate_id(text: str) -> str:
    text = unicodedata.normalize("NFC", text.strip())  # macOS may store file names in decomposed form.
    if not is_valid_ref_component(text):
        raise ValueError(f"{quote_value(text)} cannot be an id, which names a directory and a branch; {_ID_HINT}")
    return text


_WorkItemId = Annotated[str, AfterValidator(_validate_id)]


class _FrontMatter(BaseModel, extra="forbid"):
    title: str | None = None
    name: str | None = None
    id: _WorkItemId | None = None
    blocked_by: list[_WorkItemId] = Field(default_factory=list, max_length=200)
    spec: _WorkItemId | None = None
    target: Annotated[Identifier | None, _TO_LOWERCASE] = None
    model: ModelName | None = None
    effort: Annotated[Effort | None, _TO_LOWERCASE] = None
    flow: Annotated[Identifier | None, _TO_LOWERCASE] = None
    risk: Annotated[Risk | None, _TO_LOWERCASE] = None

    @field_validator("blocked_by", mode="before")
    @classmethod
    def _normalize_blockers(cls, value: Any) -> Any:
        """Accept a comma-separated string as a list, and drop empty elements."""
        if isinstance(value, str):
            return [blocker for blocker in value.split(",") if blocker.strip()]
        if isinstance(value, list):
            return [blocker for blocker in value if blocker is not None]
        return value


def parse_work_item(path: str, data: bytes, kind: Kind | None = None) -> WorkItem:
    """Parse `data`, or raise `InvalidFilesError`. Without `kind`, `path` must be a work item path that implies it."""
    diagnostics: list[Diagnostic] = []
    item = parse_partial_work_item(path, data, kind, diagnostics)
    if item is None or diagnostics:
        raise InvalidFilesError(diagnostics)
    return item


def parse_partial_work_item(
    path: str, data: bytes, kind: Kind | None, diagnostics: list[Diagnostic]
) -> WorkItem | None:
    """Parse the valid parts of `data`, and append errors to `diagnostics`. Returns None after a fatal error.

    Parsing continues after an invalid field, so that one error neither hides another nor loses the item's id.
    """
    with collect_diagnostics(path, diagnostics):
        kind = kind or get_work_item_kind(path)
        if kind is None:
            raise ParseError(1, f"a work item's path must be one of {', '.join(WORK_ITEM_PATH_TEMPLATES.values())}")
        tree, markdown, markdown_line = yaml_tree.parse_front_matter(decode_text(data))
        _check_markdown(markdown, markdown_line)
        front_matter = _validate_front_matter(tree, path, diagnostics)
        if front_matter.title and front_matter.name:
            message = 'this is an alias of "title"; keep one of the two'
            diagnostics.append(tree.build_diagnostic(path, ("name",), message))
        if front_matter.spec and kind is not Kind.EPIC:
            message = "only an epic names a spec; a task belongs to the epic whose directory contains it"
            diagnostics.append(tree.build_diagnostic(path, ("spec",), message))
        title, body = _split_title_and_body(front_matter.title or front_matter.name or "", markdown)
        if not title:
            diagnostics.append(Diagnostic(path, 1, 'there is no title; start with a "# Heading" or add "title:"'))
        if len(title) > MAX_WORK_ITEM_TITLE_LENGTH:
            message = f"the title is over {MAX_WORK_ITEM_TITLE_LENGTH} characters long"
            diagnostics.append(tree.build_diagnostic(path, ("title", "name"), message))
        if not body:
            last_line = markdown_line + markdown.rstrip().count("\n")
            diagnostics.append(Diagnostic(path, last_line, "the body is empty; describe the work below the title"))
        return WorkItem(
            kind=kind,
            id=front_matter.id or derive_work_item_id(path, title),
            path=path,
            title=title,
            body=body,
            blocked_by=tuple(dict.fromkeys(front_matter.blocked_by)),
            target=front_matter.target,
            model=front_matter.model,
            effort=front_matter.effort,
            flow=front_matter.flow,
            risk=front_matter.risk,
            parent=front_matter.spec if kind is Kind.EPIC else _get_epic_directory_name(path),
            front_matter=tree,
        )
    return None


def render_work_item(item: WorkItem) -> str:
    """Return the file content that `parse_work_item` parses back to `item`."""
    fields = {
        "id": item.id,
        "title": item.title,
        "spec": item.parent if item.kind is Kind.EPIC else None,
        "blocked_by": list(item.blocked_by),
        **{key: getattr(item, key) for key in ("target", "model", "effort", "flow", "risk")},
    }
    non_empty_fields = {key: value for key, value in fields.items() if value}
    front_matter = yaml.safe_dump(non_empty_fields, sort_keys=False, allow_unicode=True, width=10_000)
    return f"---\n{front_matter}---\n\n{item.body}\n"


def derive_work_item_id(path: str, title: str = "") -> str:
    """Return the id of an item that has no `id` key, or raise `ParseError` if there is no valid one.

    For a work item path, the id is the directory name. For any other `path` it is the file's stem, or, if that is
    generic like TASK.md, the directory name or else `title`. An invalid one of those is converted to a slug.
    """
    *directories, file_name = unicodedata.normalize("NFC", path).split("/")
    if get_work_item_kind(path):
        if not is_valid_ref_component(directories[-1]):
            message = f'the directory {quote_value(directories[-1])} cannot name a branch; add "id:" or {_ID_HINT}'
            raise ParseError(1, message)
        return directories[-1]
    if file_name.lower() not in KINDS_BY_FILE_NAME:
        name = file_name.rpartition(".")[0] or file_name
    elif directories and directories[-1].strip("."):
        name = directories[-1]
    else:
        name = title.lower()
    if is_valid_ref_component(name):
        return name
    slug = "-".join(re.findall(r"\w+", name.lower()))[:_MAX_SLUG_LENGTH].rstrip("-")
    if not is_valid_ref_component(slug):
        raise ParseError(1, 'no id can be derived from the name of this file; add "id:" to its front matter')
    return slug


def get_epic_directory(task_path: str) -> str:
    """Return the first four components of `task_path`, which are `.slopkit/plans/epics/<name>` if it has an epic."""
    return "/".join(task_path.split("/")[:4])


def _get_epic_directory_name(path: str) -> str | None:
    """Return `<name>` if `path` is a task below `.slopkit/plans/epics/<name>/`, else None."""
    components = unicodedata.normalize("NFC", path).split("/")
    is_below_epic = len(components) >= 7 and components[0] == SLOPKIT_DIRECTORY and components[2].lower() == "epics"
    return components[3] if is_below_epic else None


def _check_markdown(markdown: str, first_line: int) -> None:
    """Raise `ParseError` if `markdown` has too many lines, or starts with misplaced front matter."""
    if markdown.count("\n") > MAX_MARKDOWN_LINE_COUNT:
        raise ParseError(1, f"the text has more than {MAX_MARKDOWN_LINE_COUNT:,} lines")
    if match := _MISPLACED_FRONT_MATTER_PATTERN.match(markdown):
        line = first_line + markdown.count("\n", 0, match.start("key"))
        raise ParseError(line, "front matter goes at the very top of the file, with one --- line above and one below")


def _validate_front_matter(tree: SyntaxNode, path: str, diagnostics: list[Diagnostic]) -> _FrontMatter:
    """Return the valid fields of `tree`, and append the errors of the others to `diagnostics`."""
    try:
        return validate_tree(_FrontMatter, tree, path)
    except InvalidFilesError as error:
        diagnostics.extend(error.diagnostics)
    assert isinstance(tree.value, dict)
    valid_fields = {}
    for key in tree.value.keys() & _FrontMatter.model_fields:
        with collect_diagnostics(path, []):
            validate_tree(_FrontMatter, build_node({key: tree.value[key]}, 1), path)
            valid_fields[key] = tree.value[key]
    return validate_tree(_FrontMatter, build_node(valid_fields, 1), path)


def _split_title_and_body(front_matter_title: str, markdown: str) -> tuple[str, str]:
    """Return the title and the body. The first heading is removed if it supplies or repeats the title."""
    title, markdown = " ".join(front_matter_title.split()), _strip_blank_lines(markdown)
    if title and not markdown.startswith("#"):
        return title, markdown
    heading, remainder = split_first_heading(markdown)
    if heading and title in ("", heading):
        return heading, _strip_blank_lines(remainder)
    return title, markdown


def _strip_blank_lines(text: str) -> str:
    """Strip the blank lines around `text`. The first line keeps its indentation, which may make it a code block."""
    content_start = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, content_start) + 1 :].rstrip()
