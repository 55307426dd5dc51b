"""Parses YAML and Markdown front matter into syntax trees.

Scalars stay strings, and the validating model converts them: `007` is not 7, `no` is not false, and `[sleep, 5]` is
a valid command. Tags and duplicate keys are errors.
"""

import re
from collections.abc import Collection

import yaml

from kit_core.domain.diagnostics import quote_value
from kit_core.domain.syntax_node import SyntaxNode
from kit_core.formats.diagnostics import ParseError
from kit_core.formats.syntax_tree import (
    MAX_NESTING_DEPTH,
    MAX_VALUE_COUNT,
    NESTING_DEPTH_MESSAGE,
    build_node,
    build_size_error,
)

_NULL_LITERALS = frozenset({"", "~", "null", "Null", "NULL"})
_NUMBER_PATTERN = re.compile(r"-?\d{1,18}(\.\d{1,18})?([eE][-+]?\d{1,2})?", re.ASCII)
_ISSUE_REFERENCE_PATTERN = re.compile(r"[ \t]+#\d")
_OPENING_DELIMITER_PATTERN = re.compile(r"\s*---+[^\S\n]*\n")
_CLOSING_DELIMITER_PATTERN = re.compile(r"^(?:[^\S\n]?---+|\.\.\.)[^\S\n]*$", re.MULTILINE)
_WORD_BOUNDARY_PATTERN = re.compile(r"[-\s]+|(?<=[a-z])(?=[A-Z])")


def parse_yaml(text: str, *, first_line: int = 1, typed_keys: Collection[str] = ()) -> SyntaxNode:
    """Parse the single YAML document in `text`, numbering its lines from `first_line`.

    Below the top-level `typed_keys`, which no model converts, numbers and booleans are parsed as in JSON.
    """
    try:
        return _TreeBuilder(text, first_line, typed_keys).read_document()
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if "simple key" in (error.context or "") else error.problem_mark
        line_offset = min(mark.line if mark else 0, text.rstrip().count("\n"))
        hint = "indent with spaces, and put quotes around text that contains a colon or starts with a symbol"
        raise ParseError(first_line + line_offset, f"invalid YAML: {error.problem} ({hint})") from None
    except yaml.reader.ReaderError as error:
        line_offset = text.encode().count(b"\n", 0, error.position)
        raise ParseError(first_line + line_offset, f"invalid YAML: {error.reason}") from None


def parse_front_matter(text: str) -> tuple[SyntaxNode, str, int]:
    """Return the front matter of `text`, the remaining text, and the line on which the remaining text starts.

    Top-level keys are converted to snake_case, and those with a null value are dropped.
    """
    opening = _OPENING_DELIMITER_PATTERN.match(text)
    if not opening:
        return build_node({}, 1), text, 1
    opening_line = text.count("\n", 0, opening.end())
    closing = _CLOSING_DELIMITER_PATTERN.search(text, opening.end())
    if not closing:
        raise ParseError(opening_line, "the front matter that opens here has no closing --- line")
    tree = parse_yaml(text[opening.end() : closing.start()], first_line=opening_line + 1)
    if not isinstance(tree.value, dict | None):
        raise ParseError(opening_line + 1, 'front matter should be lines of "key: value", with a space after the colon')
    fields: dict[str, SyntaxNode] = {}
    for raw_key, child in (tree.value or {}).items():
        key = _WORD_BOUNDARY_PATTERN.sub("_", raw_key.strip()).lower()
        if key in fields:
            raise ParseError(child.line, f"{quote_value(raw_key)} is given twice")
        fields[key] = child
    non_null_fields = {key: child for key, child in fields.items() if child.value is not None}
    return build_node(non_null_fields, opening_line), text[closing.end() :], text.count("\n", 0, closing.end()) + 1


class _TreeBuilder:
    """Builds a syntax tree from PyYAML's event stream."""

    def __init__(self, text: str, first_line: int, typed_keys: Collection[str]) -> None:
        self._text = text
        self._first_line = first_line
        self._typed_keys = typed_keys
        self._events = yaml.parse(text, Loader=yaml.CSafeLoader)
        self._nodes_by_anchor: dict[str, SyntaxNode] = {}
        self._value_count = 0

    def read_document(self) -> SyntaxNode:
        tree = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                root = self._read_node(next(self._events), 0, is_typed=False)
                if tree is not None and root.value is not None:
                    raise ParseError(root.line, "a file may contain one YAML document; remove the --- above this line")
                tree = tree or root
        return tree or build_node(None, self._first_line)

    def _read_node(self, event: yaml.Event, depth: int, is_typed: bool) -> SyntaxNode:
        """Consume the events of the node that starts with `event`."""
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = self._first_line + event.start_mark.line
        if depth > MAX_NESTING_DEPTH:
            raise ParseError(line, NESTING_DEPTH_MESSAGE)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._nodes_by_anchor:
                raise ParseError(line, f"*{event.anchor} names no anchor above it; put quotes around text with a *")
            node = self._nodes_by_anchor[event.anchor]
            self._count_values(node.value_count, line)
            return node._replace(line=line)
        self._count_values(1, line)
        if getattr(event, "tag", None):
            raise ParseError(line, "YAML tags are not supported; put quotes around text that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            node = build_node(self._parse_scalar(event, line, is_typed), line)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = build_node(self._read_sequence(depth, is_typed), line)
        else:
            node = build_node(self._read_mapping(depth, is_typed), line)
        if event.anchor:
            self._nodes_by_anchor[event.anchor] = node
        return node

    def _count_values(self, count: int, line: int) -> None:
        self._value_count += count
        if self._value_count > 2 * MAX_VALUE_COUNT:  # This total includes keys.
            raise build_size_error(line)

    def _parse_scalar(self, event: yaml.ScalarEvent, line: int, is_typed: bool) -> str | float | bool | None:
        text = event.value
        if event.style:  # A quoted or block scalar.
            return text
        if event.end_mark and _ISSUE_REFERENCE_PATTERN.match(self._text, event.end_mark.index):
            raise ParseError(line, "YAML would drop everything from the # on as a comment; put the value in quotes")
        if text in _NULL_LITERALS:
            return None
        if is_typed and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if is_typed and (match := _NUMBER_PATTERN.fullmatch(text)):
            return float(text) if match.lastindex else int(text)
        return text

    def _read_sequence(self, depth: int, is_typed: bool) -> list[SyntaxNode]:
        elements = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            elements.append(self._read_node(event, depth + 1, is_typed))
        return elements

    def _read_mapping(self, depth: int, is_typed: bool) -> dict[str, SyntaxNode]:
        """Consume a mapping. Explicit keys override those that `<<` merges, and earlier merges override later ones."""
        explicit_fields: dict[str, SyntaxNode] = {}
        merged_fields: dict[str, SyntaxNode] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._read_node(event, depth + 1, is_typed=False)
            if not isinstance(key.value, str):
                raise ParseError(key.line, "a key should be a string; put quotes around text that starts with { or [")
            if key.value in explicit_fields:
                raise ParseError(key.line, f"{quote_value(key.value)} is given twice")
            is_child_typed = is_typed or (depth == 0 and key.value in self._typed_keys)
            child = self._read_node(next(self._events), depth + 1, is_child_typed)
            if key.value != "<<":
                explicit_fields[key.value] = child._replace(line=key.line)
                continue
            for source in child.value if isinstance(child.value, list) else [child]:
                if not isinstance(source.value, dict):
                    raise ParseError(key.line, "<< can only merge mappings")
                merged_fields = source.value | merged_fields
        return merged_fields | explicit_fields
