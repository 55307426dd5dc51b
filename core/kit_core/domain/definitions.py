"""A project's config, roles, flows and skills: the built-in definitions merged with those on its default branch."""

from pydantic import BaseModel

from kit_core.domain.config import Config
from kit_core.domain.flow import Flow


class RoleDefinition(BaseModel, frozen=True):
    prompt: str  # The complete prompt, with the project's overlay already applied.
    should_commit: bool = False


class SkillDefinition(BaseModel, frozen=True):
    description: str
    body: str


class Definitions(BaseModel, frozen=True):
    config: Config
    roles: dict[str, RoleDefinition]
    flows: dict[str, Flow]
    skills: dict[str, SkillDefinition]
