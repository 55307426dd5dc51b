"""Parses a project's role and skill files, and combines a role file with the built-in prompt."""

from functools import cache
from importlib import resources
from typing import Literal

from pydantic import BaseModel, Field

from kit_core.domain.definitions import RoleDefinition, SkillDefinition
from kit_core.domain.status import AUTHOR_ROLES, ROLE_FLOWS
from kit_core.formats import yaml_tree
from kit_core.formats.diagnostics import InvalidFilesError, ParseError
from kit_core.formats.syntax_tree import validate_tree


class _RoleFrontMatter(BaseModel, extra="forbid"):
    mode: Literal["extend", "replace"] = "extend"
    commits: bool | None = None
    description: str = ""  # Only documents the file.


# Other programs read the same skill files and define additional keys.
class _SkillFrontMatter(BaseModel, extra="ignore"):
    description: str = Field(min_length=1, max_length=1024)


def load_builtin_roles() -> dict[str, RoleDefinition]:
    return {
        name: RoleDefinition(
            prompt=_append_shared_prompt(_read_builtin_prompt(name)), should_commit=name in AUTHOR_ROLES
        )
        for name in ROLE_FLOWS
    }


def parse_role(name: str, path: str, text: str) -> RoleDefinition:
    """Return the role `name` as defined by `text`, which extends or replaces a built-in prompt of that name."""
    tree, body, body_line = yaml_tree.parse_front_matter(text)
    front_matter = validate_tree(_RoleFrontMatter, tree, path)
    body = body.strip()
    is_builtin = name in ROLE_FLOWS
    if is_builtin and front_matter.commits not in (None, name in AUTHOR_ROLES):
        message = "this is fixed for a built-in role; add a role of your own"
        raise InvalidFilesError([tree.build_diagnostic(path, ("commits",), message)])
    should_commit = name in AUTHOR_ROLES or bool(front_matter.commits)
    if is_builtin and front_matter.mode == "extend":
        extension = f"\n\n## This project's instructions for your role\n\n{body}" if body else ""
        return RoleDefinition(prompt=load_builtin_roles()[name].prompt + extension, should_commit=should_commit)
    if not body:
        raise ParseError(body_line, "the prompt is empty; describe what this role does")
    return RoleDefinition(prompt=_append_shared_prompt(body), should_commit=should_commit)


def parse_skill(path: str, text: str) -> SkillDefinition:
    tree, body, body_line = yaml_tree.parse_front_matter(text)
    front_matter = validate_tree(_SkillFrontMatter, tree, path)
    if not body.strip():
        raise ParseError(body_line, "the skill is empty; write its instructions below the front matter")
    return SkillDefinition(description=" ".join(front_matter.description.split()), body=body.strip())


def _append_shared_prompt(prompt: str) -> str:
    """Append the text that every role needs, even a replaced one: how a turn works, and which input is untrusted."""
    return f"{prompt}\n\n{_read_builtin_prompt('shared')}"


@cache
def _read_builtin_prompt(name: str) -> str:
    return (resources.files("kit_core.builtin") / "roles" / f"{name}.md").read_text(encoding="utf-8").strip()
