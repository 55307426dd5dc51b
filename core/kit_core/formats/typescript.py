"""Statically evaluates the default export of `config.ts`. The file is never executed.

The supported subset has the same meaning as in TypeScript. Any other construct raises `ParseError`.
"""

import math
import re
from collections.abc import Iterator

import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

from kit_core.domain.diagnostics import format_unknown_name, quote_value
from kit_core.domain.syntax_node import SyntaxNode
from kit_core.formats.diagnostics import ParseError
from kit_core.formats.syntax_tree import (
    MAX_NESTING_DEPTH,
    MAX_VALUE_COUNT,
    NESTING_DEPTH_MESSAGE,
    build_node,
    build_size_error,
)

MAX_SOURCE_BYTES = 64 * 1024  # Error recovery can cost the parser a thousand times the size of its input.

_MAX_CHUNK_READ_COUNT = 2000
_CHUNK_BYTES = 1024
_LANGUAGE = Language(tree_sitter_typescript.language_typescript())
_IGNORED_STATEMENT_TYPES = {"type_alias_declaration", "interface_declaration", "empty_statement", "hash_bang_line"}
_WRAPPER_TYPES = {"parenthesized_expression", "as_expression", "satisfies_expression", "non_null_expression"}
_KEYWORD_VALUES = frozendict({"true": True, "false": False, "null": None, "undefined": None})
_ESCAPED_CHARACTERS = frozendict(
    {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "v": "\v", "\n": "", "\u2028": "", "\u2029": ""}
)
_ESCAPE_PATTERN = re.compile(r"\\(?:u\{([0-9a-fA-F]{1,6})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_NEVER_RUN_MESSAGE = "config.ts is read and never run"
_DEFAULT_HINT = "write a string, number, boolean, array, object or const"
_HINTS_BY_NODE_TYPE = frozendict(
    call_expression="write the result in place of the call",
    binary_expression="write the result in place of the calculation",
    ternary_expression="write one value in place of the condition",
    template_substitution=r"write the text itself, or \${…} to leave it to the shell",
    computed_property_name="write the key itself",
    regex="write it as a string",
)


def parse_default_export(text: str) -> SyntaxNode:
    """Return the value of the default export in `text`. A file with only comments exports an empty object."""
    statements = _list_children(_parse_source(text.encode()))
    evaluator = _Evaluator()
    for statement in statements:
        evaluator.evaluate_statement(statement)
    if evaluator.default_export is None and statements:
        raise ParseError(1, "nothing is exported; write export default { … }")
    return evaluator.default_export or build_node({}, 1)


def _parse_source(source: bytes) -> Node:
    """Return the tree-sitter root node of `source`. Raises `ParseError` if it is too large or has a syntax error."""
    if len(source) > MAX_SOURCE_BYTES:
        raise ParseError(1, f"the file is larger than {MAX_SOURCE_BYTES // 1024} KiB")
    # After a syntax error, the parser may rescan the rest of the file for every token. A trial parse with a
    # limited number of chunk reads detects that in bounded time.
    remaining_reads = iter(range(_MAX_CHUNK_READ_COUNT))

    def read_chunk(offset: int, _point: object) -> bytes:
        return b"" if next(remaining_reads, None) is None else source[offset : offset + _CHUNK_BYTES]

    Parser(_LANGUAGE).parse(read_chunk)
    if next(remaining_reads, None) is None:
        raise ParseError(1, "there are too many syntax errors; look for a comment or a bracket that is never closed")
    tree = Parser(_LANGUAGE).parse(source)
    if tree.root_node.has_error:
        raise _build_syntax_error(tree.root_node)
    return tree.root_node


class _Evaluator:
    """Converts tree-sitter nodes to `SyntaxNode` values, and records the constants and the default export."""

    def __init__(self) -> None:
        self.default_export: SyntaxNode | None = None
        self._constants: dict[str, SyntaxNode] = {}
        self._spread_value_count = 0

    def evaluate_statement(self, node: Node) -> None:
        if node.type in _IGNORED_STATEMENT_TYPES:
            return
        if node.type == "import_statement":
            # An imported name is never defined here, so using one as a value is rejected at the point of use.
            if not any(child.type == "import_clause" for child in _list_children(node)):
                raise _build_unsupported_error(node, "remove this import")
        elif node.type == "lexical_declaration":
            for declarator in _list_children(node):
                self._define_constant(declarator)
        elif node.type == "export_statement" and (declaration := node.child_by_field_name("declaration")):
            self.evaluate_statement(declaration)
        elif node.type == "export_statement" and (value := node.child_by_field_name("value")):
            if self.default_export is not None:
                raise ParseError(_get_line(node), "there is already a default export")
            self.default_export = self._evaluate_expression(value, 0)
        else:
            raise _build_unsupported_error(node, "use only imports, types, const and export default { … }")

    def _define_constant(self, declarator: Node) -> None:
        name_node, value_node = _get_field(declarator, "name"), declarator.child_by_field_name("value")
        if name_node.type != "identifier" or value_node is None:
            raise _build_unsupported_error(declarator, "write const name = value")
        name = _get_text(name_node)
        if name in self._constants:
            raise ParseError(_get_line(name_node), f"{quote_value(name)} is declared twice")
        self._constants[name] = self._evaluate_expression(value_node, 0)

    def _evaluate_expression(self, node: Node, parent_depth: int) -> SyntaxNode:
        line, depth = _get_line(node), parent_depth + 1
        if depth > 2 * MAX_NESTING_DEPTH:  # Casts and parentheses also add depth.
            raise ParseError(line, NESTING_DEPTH_MESSAGE)
        if node.type in _WRAPPER_TYPES:
            return self._evaluate_expression(_list_children(node)[0], depth)
        if node.type in _KEYWORD_VALUES:
            return build_node(_KEYWORD_VALUES[node.type], line)
        match node.type:
            case "type_assertion":
                return self._evaluate_expression(_list_children(node)[-1], depth)
            case "string" | "template_string":
                return build_node(_parse_string(node), line)
            case "number":
                return build_node(_parse_number(node), line)
            case "unary_expression" if (sign := _get_text(_get_field(node, "operator"))) in ("-", "+"):
                operand = self._evaluate_expression(_get_field(node, "argument"), depth).value
                if isinstance(operand, int | float) and not isinstance(operand, bool):
                    return build_node(-operand if sign == "-" else operand, line)
            case "array":
                return build_node(list(self._evaluate_array(node, depth)), line)
            case "object":
                return build_node(self._evaluate_object(node, depth), line)
            case "identifier" | "shorthand_property_identifier":
                return self._get_constant(node)
            case "member_expression":
                return self._evaluate_member_access(node, depth)
            case "call_expression" if _get_text(_get_field(node, "function")) == "defineConfig":
                arguments = _get_field(node, "arguments")
                if arguments.type == "arguments" and len(_list_children(arguments)) == 1:
                    return self._evaluate_expression(_list_children(arguments)[0], depth)
        raise _build_unsupported_error(node)

    def _evaluate_member_access(self, node: Node, depth: int) -> SyntaxNode:
        members = self._evaluate_expression(_get_field(node, "object"), depth).value
        key = _get_text(_get_field(node, "property"))
        if not isinstance(members, dict):
            raise _build_unsupported_error(node)
        if key not in members:
            raise ParseError(_get_line(node), format_unknown_name("key", key, members))
        member: SyntaxNode = members[key]
        return member

    def _get_constant(self, node: Node) -> SyntaxNode:
        name = _get_text(node)
        if name in self._constants:
            return self._constants[name]
        if name == "process":
            message = f"{_NEVER_RUN_MESSAGE}, so it cannot read the environment; write the value itself"
        else:
            message = f"{quote_value(name)} is not a const declared above; declare it, or quote it as text"
        raise ParseError(_get_line(node), message)

    def _evaluate_spread(self, node: Node, depth: int) -> SyntaxNode:
        """Return the operand of `...`. A spread copies values, so the total per file is limited."""
        operand = self._evaluate_expression(_list_children(node)[0], depth)
        self._spread_value_count += operand.value_count
        if self._spread_value_count > 10 * MAX_VALUE_COUNT:
            raise build_size_error(_get_line(node))
        return operand

    def _evaluate_array(self, node: Node, depth: int) -> Iterator[SyntaxNode]:
        previous_type = None
        for token in node.children:
            if token.type == "," and previous_type in ("[", ","):
                raise ParseError(_get_line(token), "there is no value before this comma")
            if not token.is_extra:
                previous_type = token.type
        for child in _list_children(node):
            if child.type != "spread_element":
                yield self._evaluate_expression(child, depth)
            elif isinstance(elements := self._evaluate_spread(child, depth).value, list):
                yield from elements
            else:
                raise ParseError(_get_line(child), "only an array can be spread into an array")

    def _evaluate_object(self, node: Node, depth: int) -> dict[str, SyntaxNode]:
        members: dict[str, SyntaxNode] = {}
        explicit_keys: set[str] = set()
        for child in _list_children(node):
            if child.type == "spread_element":
                if not isinstance(spread_members := self._evaluate_spread(child, depth).value, dict):
                    raise ParseError(_get_line(child), "only an object can be spread into an object")
                members |= spread_members
                continue
            if child.type == "pair":
                key, value_node = _parse_key(_get_field(child, "key")), _get_field(child, "value")
            else:
                key, value_node = _get_text(child), child
            if key in explicit_keys:
                raise ParseError(_get_line(child), f"{quote_value(key)} is given twice")
            explicit_keys.add(key)
            members[key] = self._evaluate_expression(value_node, depth)._replace(line=_get_line(child))
            if value_node.type == "undefined":
                del members[key]
        return members


def _parse_key(node: Node) -> str:
    if node.type == "string":
        return _parse_string(node)
    if node.type == "number":
        return str(_parse_number(node))
    if node.type == "property_identifier":
        return _get_text(node)
    raise _build_unsupported_error(node)


def _parse_string(node: Node) -> str:
    for child in _list_children(node):
        if child.type == "template_substitution":
            raise _build_unsupported_error(child)
    try:
        text = _ESCAPE_PATTERN.sub(_decode_escape, _get_text(node)[1:-1])
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # Combines surrogate pairs.
    except ValueError:
        raise ParseError(_get_line(node), r"this string has an invalid escape; write \\ for a backslash") from None


def _decode_escape(match: re.Match[str]) -> str:
    hex_digits, character = match[1] or match[2] or match[3], match[4]
    if character is None and (code_point := int(hex_digits, 16)):
        return chr(code_point)
    # No command can contain NUL, and octal escapes are illegal in an ECMAScript module.
    if character is None or character in "ux0123456789":
        raise ValueError(match[0])
    return _ESCAPED_CHARACTERS.get(character, character)


def _parse_number(node: Node) -> float:
    text = _get_text(node)
    try:
        number = float(int(text, 0) if re.match(r"0[\dxXoObB]", text) else text)
    except ValueError, OverflowError:
        number = math.inf
    if number > 2**53:
        message = f"{quote_value(text)} is not a usable number; write plain digits, below 2**53"
        raise ParseError(_get_line(node), message)
    return int(number) if number.is_integer() else number


def _build_syntax_error(node: Node) -> ParseError:
    """Return an error that describes the first and innermost invalid descendant of `node`."""
    while invalid_child := next((child for child in node.children if child.has_error), None):
        node = invalid_child
    if node.is_missing:
        return ParseError(_get_line(node), f"syntax error: {quote_value(node.type)} is missing")
    hint = r"write \\ for a backslash" if "\\" in _get_text(node) else "look for a missing comma, quote or bracket"
    return ParseError(_get_line(node), f"syntax error near {_quote_first_line(node)}; {hint}")


def _build_unsupported_error(node: Node, fallback_hint: str = _DEFAULT_HINT) -> ParseError:
    hint = _HINTS_BY_NODE_TYPE.get(node.type, fallback_hint)
    return ParseError(_get_line(node), f"{_NEVER_RUN_MESSAGE}, so {_quote_first_line(node)} cannot be used; {hint}")


def _list_children(node: Node) -> list[Node]:
    """Return the children of `node`, without punctuation and comments."""
    return [child for child in node.named_children if not child.is_extra]


def _get_field(node: Node, name: str) -> Node:
    if child := node.child_by_field_name(name):
        return child
    raise _build_unsupported_error(node)


def _get_text(node: Node) -> str:
    return (node.text or b"").decode()


def _quote_first_line(node: Node) -> str:
    return quote_value(_get_text(node).partition("\n")[0])


def _get_line(node: Node) -> int:
    return node.start_point[0] + 1
