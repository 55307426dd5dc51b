"""Derives the models and agent programs that projects require from their configuration and flows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kit_core.domain.config import CommandTarget, Config
from kit_core.domain.status import ROLE_FLOWS
from kit_core.policy.model_selection import DEFAULT_MODEL, choose_agent
from kit_core.views.project_health import ProjectHealth

type _AgentField = Literal["model", "target"]

_EXECUTABLE_BY_TARGET = frozendict({"claude-code": "claude", "codex": "codex", "opencode": "opencode"})


@dataclass(frozen=True, slots=True)
class RequiredProgram:
    """An executable that a project's target runs in the sandbox."""

    project_path: str
    target: str
    executable: str
    has_setup_command: bool  # which might install the executable
    image: str | None


def list_required_models(projects: Sequence[ProjectHealth], default_model: str | None) -> list[str]:
    """Return the distinct models that `projects` use, or only the default model if `projects` is empty."""
    model_names = [name for project in projects for name in _list_agent_values(project, "model", default_model)]
    return list(dict.fromkeys(model_names)) or [default_model or DEFAULT_MODEL]


def list_required_programs(projects: Sequence[ProjectHealth]) -> list[RequiredProgram]:
    """Return the executables that the targets of `projects` expect in the sandbox."""
    programs = []
    for project in projects:
        config = project.row.config
        has_setup_command = config.setup is not None
        for target in _list_agent_values(project, "target"):
            executable = _get_executable(config, target)
            if executable and not _is_repository_path(executable):
                programs.append(
                    RequiredProgram(project.row.path, target, executable, has_setup_command, config.sandbox.image)
                )
    return programs


def _get_executable(config: Config, target: str) -> str | None:
    """Return the executable that `target` runs, or None for the built-in agent."""
    custom_target = config.targets.get(target)
    if isinstance(custom_target, CommandTarget):
        return custom_target.command[0]
    return "node" if custom_target else _EXECUTABLE_BY_TARGET.get(target)


def _is_repository_path(executable: str) -> bool:
    return "/" in executable and not executable.startswith("/")


def _list_agent_values(project: ProjectHealth, field_name: _AgentField, default_model: str | None = None) -> list[str]:
    """Return the distinct values of `field_name` in the roles and flow stages of `project`."""
    values = [
        getattr(choose_agent(project.row.config, role, default=default_model), field_name)
        for role in (*ROLE_FLOWS, *project.row.roles)
    ]
    for flow in project.flows.values():
        values += _iter_stage_values(flow["stages"], field_name)
    return list(dict.fromkeys(values))


def _iter_stage_values(stages: list[Any], field_name: _AgentField) -> Iterator[str]:
    """Yield each value of `field_name` that is set in `stages` or in their parallel stages."""
    for stage in stages:
        if value := stage.get(field_name):
            yield value
        if isinstance(action := stage.get("action"), dict):
            yield from _iter_stage_values(action.get("parallel", []), field_name)
