"""Validated value types that the config, flows and work items share. Each error message states the expected form."""

import posixpath
import re
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BaseModel, Discriminator, Field, GetPydanticSchema, WithJsonSchema
lazy from jsonschema import Draft202012Validator, SchemaError
lazy from referencing import Registry
lazy from referencing.exceptions import Unresolvable
lazy from referencing.jsonschema import DRAFT202012

from kit_core.domain.diagnostics import format_unknown_name, quote_value

MAX_SCHEMA_VALUE_COUNT = 1000
IDENTIFIER_PATTERN = r"[a-z0-9][a-z0-9_-]{0,63}"
IDENTIFIER_DESCRIPTION = "up to 64 lower-case letters, digits, - and _"
_MAX_BRANCH_PREFIX_LENGTH = 40
_MAX_CRON_EXPRESSION_LENGTH = 500
# A component of a git ref name, excluding the characters that are special to a shell or in a URL.
_REF_COMPONENT_PATTERN = re.compile(r"(?!.*\.\.)(?![.-])[\w.\-\u0080-\U0010ffff]+(?<!\.)(?<!\.lock)")
# An absolute path, a home directory, a drive letter, a backslash or a `..` component.
_UNSAFE_PATH_PATTERN = re.compile(r"^[/~]|^[A-Za-z]:|\\|(^|/)\.\.(/|$)")

_get_time_zones = cache(available_timezones)


def build_discriminator(expected_form: str, **tags_by_key: str) -> Discriminator:
    """Return a union discriminator, so that a validation error describes only the intended member.

    A dictionary gets the tag of the first key of `tags_by_key` that it contains, or "dict" if `tags_by_key` is empty.
    A string or a model is tagged with its class name. Any other value fails with "should be `expected_form`".
    """

    def get_tag(value: Any) -> str | None:
        if isinstance(value, BaseModel | str):
            return type(value).__name__
        if not isinstance(value, dict):
            return None
        if not tags_by_key:
            return "dict"
        return next((tag for key, tag in tags_by_key.items() if key in value), None)

    return Discriminator(get_tag, custom_error_type="shape", custom_error_message=f"should be {expected_form}")


def is_valid_ref_component(component: str) -> bool:
    """Return whether `component` is safe both between the slashes of a branch name and as a directory name."""
    return (
        len(component) <= 100
        and component.isprintable()
        and len(component.encode()) <= 200
        and bool(_REF_COMPONENT_PATTERN.fullmatch(component))
    )


def normalize_directory(name: str) -> str:
    """Return the directory `name` without redundant slashes and dots. The repository root is "."."""
    return posixpath.normpath(name.strip("/") or ".")


def _require_pattern(pattern: str, expected_form: str) -> GetPydanticSchema:
    """Return an annotation that requires a full match of `pattern`, and publishes it in the JSON Schema."""
    compiled_pattern = re.compile(pattern, re.ASCII)

    def validate_text(text: str) -> str:
        if not compiled_pattern.fullmatch(text):
            raise ValueError(f"{quote_value(text)} should be {expected_form}")
        return text

    json_schema = {"type": "string", "pattern": f"^(?:{pattern})$"}
    validated_type = Annotated[str, AfterValidator(validate_text), WithJsonSchema(json_schema)]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(validated_type))


def _validate_branch_prefix(prefix: str) -> str:
    components = f"{prefix}x".split("/")  # "x" represents the work item id that follows the prefix.
    if (
        not 0 < len(prefix) <= _MAX_BRANCH_PREFIX_LENGTH
        or prefix.startswith("refs/")
        or not all(map(is_valid_ref_component, components))
    ):
        raise ValueError(
            f"{quote_value(prefix)} cannot start a branch name; "
            f'use up to {_MAX_BRANCH_PREFIX_LENGTH} characters, such as "kit/"'
        )
    return prefix


def _validate_repository_path(path: str) -> str:
    if not path or not path.isprintable() or _UNSAFE_PATH_PATTERN.search(path):
        raise ValueError(f"{quote_value(path)} should be a path inside the repository, from its root, with / and no ..")
    return path


def _validate_non_blank_text(text: str) -> str:
    if not text.strip():
        raise ValueError("should not be empty")
    if "\0" in text:
        raise ValueError("should not contain a NUL character")
    return text


def _validate_argv(argv: list[str]) -> list[str]:
    if not argv[0].strip() or any("\0" in argument for argument in argv):
        raise ValueError("should be a program and its arguments, with no NUL character")
    return argv


def _validate_time_zone(name: str) -> str:
    if name == "UTC" or (name != "localtime" and name in _get_time_zones()):
        return name
    city = name.rpartition("/")[2].casefold().replace(" ", "_")
    suggestions = [zone for zone in _get_time_zones() if zone.rpartition("/")[2].casefold() == city and zone != name]
    message = format_unknown_name("time zone", name, sorted(suggestions))
    raise ValueError(message if suggestions else f'{message}; use an IANA name such as "Europe/Berlin"')


def _validate_cron_expression(expression: str) -> str:
    quoted = quote_value(expression)
    if len(expression.split()) != 5 or len(expression) > _MAX_CRON_EXPRESSION_LENGTH:
        raise ValueError(f'{quoted} should have five fields (minute hour day month weekday): "0 6 * * 1"')
    try:
        next(CronSim(expression, datetime.fromisoformat("2000-01-01")))
    except (CronSimError, ValueError) as error:
        raise ValueError(f"{quoted} is not a valid cron expression: {str(error).lower()}") from None
    except StopIteration:
        raise ValueError(f"{quoted} matches no date") from None
    return expression


def _validate_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Check that `schema` is a valid JSON Schema of bounded size whose references are all local."""
    values = _list_nested_values(schema)
    if len(values) > MAX_SCHEMA_VALUE_COUNT:
        raise ValueError(f"a schema may contain at most {MAX_SCHEMA_VALUE_COUNT:,} values")
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"invalid JSON Schema at {error.json_path}: {error.message[:200]}") from None
    # An empty registry never fetches a remote reference.
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    targets = (value.get(key) for value in values if isinstance(value, dict) for key in ("$ref", "$dynamicRef"))
    for target in targets:
        try:
            if isinstance(target, str):
                resolver.lookup(target)
        except Unresolvable, ValueError, TypeError:
            raise ValueError(f"a $ref should point to a part of the same schema, not {quote_value(target)}") from None
    return schema


def _list_nested_values(root: Any) -> list[Any]:
    """Return `root` and every value nested in it, in breadth-first order."""
    values = [root]
    for value in values:
        if isinstance(value, dict):
            values.extend(value.values())
        elif isinstance(value, list):
            values.extend(value)
    return values


# These are not `type` statements, which pydantic would publish as named definitions in the schemas.
Identifier = Annotated[str, _require_pattern(IDENTIFIER_PATTERN, IDENTIFIER_DESCRIPTION)]
ModelName = Annotated[str, _require_pattern(r"[\w-]+/\S+", 'provider/model, such as "anthropic/claude-sonnet-4-6"')]
TimeOfDay = Annotated[
    str, _require_pattern(r"([01]\d|2[0-3]):[0-5]\d|24:00", 'a time of day, such as "07:30" or "22:00"')
]
EnvironmentVariableName = Annotated[str, _require_pattern(r"[A-Za-z_]\w*", "a variable's name: letters, digits and _")]
NonBlankText = Annotated[str, AfterValidator(_validate_non_blank_text)]
Argv = Annotated[list[str], Field(min_length=1), AfterValidator(_validate_argv)]
RepositoryPath = Annotated[str, AfterValidator(_validate_repository_path)]
BranchPrefix = Annotated[str, AfterValidator(_validate_branch_prefix)]
TimeZone = Annotated[str, AfterValidator(_validate_time_zone)]
CronExpression = Annotated[str, AfterValidator(_validate_cron_expression)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_validate_json_schema)]
Effort = Literal["minimal", "low", "medium", "high", "xhigh"]
Risk = Literal["low", "medium", "high"]
