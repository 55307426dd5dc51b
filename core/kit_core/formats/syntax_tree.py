"""Builds size-limited syntax trees, and validates them against pydantic models.

Every use of a TypeScript constant or a YAML alias shares one node, and each node records its expanded size. So a
file that would expand exponentially is rejected before anything is expanded.
"""

import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from kit_core.domain.diagnostics import format_unknown_name, quote_value
from kit_core.domain.syntax_node import NodeValue, SyntaxNode
from kit_core.formats.diagnostics import InvalidFilesError, ParseError

MAX_NESTING_DEPTH = 32
MAX_VALUE_COUNT = 20_000
MAX_CHARACTER_COUNT = 1_000_000
NESTING_DEPTH_MESSAGE = f"this is nested more than {MAX_NESTING_DEPTH} levels deep"
_MAX_VALIDATION_ERROR_COUNT = 200

type KeyPath = tuple[str | int, ...]  # The mapping keys and list indexes that lead from the root to a node.


def build_node(value: NodeValue, line: int) -> SyntaxNode:
    """Return a node for `value` at `line`. Raises `ParseError` if its expanded size or depth exceeds a limit."""
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        key_character_count = sum(map(len, value)) if isinstance(value, dict) else 0
        node = SyntaxNode(
            value,
            line,
            depth=1 + max((child.depth for child in children), default=0),
            value_count=1 + sum(child.value_count for child in children),
            character_count=key_character_count + sum(child.character_count for child in children),
        )
    else:
        node = SyntaxNode(value, line, character_count=len(value) if isinstance(value, str) else 0)
    if node.depth > MAX_NESTING_DEPTH:
        raise ParseError(line, NESTING_DEPTH_MESSAGE)
    if node.value_count > MAX_VALUE_COUNT or node.character_count > MAX_CHARACTER_COUNT:
        raise build_size_error(line)
    return node


def build_size_error(line: int) -> ParseError:
    message = f"this expands to more than {MAX_VALUE_COUNT:,} values or {MAX_CHARACTER_COUNT:,} characters"
    return ParseError(line, message)


def validate_tree[ModelT: BaseModel](
    model: type[ModelT], tree: SyntaxNode, path: str, *, is_strict: bool = False
) -> ModelT:
    """Return `tree` as an instance of `model`, or raise `InvalidFilesError` with diagnostics for the file `path`.

    With `is_strict`, no value is coerced: "5" is not a number, and 1 is not true.
    """
    try:
        if is_strict:
            return model.model_validate_json(json.dumps(tree.to_python()), strict=True, by_name=False)
        return model.model_validate(tree.to_python())
    except ValidationError as validation_error:
        errors = validation_error.errors(include_url=False)[:_MAX_VALIDATION_ERROR_COUNT]
        raise InvalidFilesError(
            tree.build_diagnostic(path, error["loc"], _format_validation_error(model, error)) for error in errors
        ) from None


def _format_validation_error(model: type[BaseModel], error: ErrorDetails) -> str:
    key_path, actual = error["loc"], error["input"]
    match error["type"]:
        case "extra_forbidden":
            return format_unknown_name("key", str(key_path[-1]), _list_valid_keys(model, key_path[:-1]))
        case "missing":
            return f"{quote_value(key_path[-1])} is missing"
        case "value_error":
            return str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            message = "should be a mapping of keys to values"
        case _:
            message = error["msg"].removeprefix("Input ").replace(" after validation", "")
            message = message[0].lower() + message[1:]
    if actual is None:
        return f"{message}, not empty"
    return f"{message}, not {quote_value(actual)}" if isinstance(actual, str) else message


def _list_valid_keys(root_model: type[BaseModel], key_path: KeyPath) -> list[str]:
    """Return the keys of the models that can appear at `key_path` below `root_model`."""
    models = [root_model]
    for key in key_path:
        fields = [
            field for model in models for name, field in model.model_fields.items() if key == (field.alias or name)
        ]
        if fields:
            models = [model for field in fields for model in _iter_models(field.annotation)]
        else:
            # `key` is a union tag, which selects one model, or an index or dictionary key, which keeps them all.
            models = [model for model in models if model.__name__ == key] or models
    return [field.alias or name for model in models for name, field in model.model_fields.items()]


def _iter_models(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the model classes in the type `annotation`, including those in its type arguments."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_models(argument)
