"""The models of `.slopkit/config.ts`. Keys are camelCase in the file and in the database.

The docstrings of the models and their fields are published in `schemas/config.d.ts`. Regenerate it after editing one.
"""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, Tag, field_validator
from pydantic.alias_generators import to_camel
lazy from pathspec import GitIgnoreSpec

from kit_core.domain.diagnostics import quote_value
from kit_core.domain.status import Kind
from kit_core.domain.values import (
    Argv,
    BranchPrefix,
    CronExpression,
    Effort,
    EnvironmentVariableName,
    Identifier,
    JsonSchema,
    ModelName,
    NonBlankText,
    RepositoryPath,
    Risk,
    TimeOfDay,
    TimeZone,
    build_discriminator,
)

BUILTIN_TARGETS = ("builtin", "claude-code", "codex", "opencode")
Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]


class ConfigModel(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, extra="forbid", frozen=True, use_attribute_docstrings=True
    )


class AgentChoice(ConfigModel):
    model: ModelName | None = None
    """The model, as provider/model."""
    effort: Effort | None = None
    """How hard the model thinks."""
    target: Identifier | None = None
    """The agent program: builtin, claude-code, codex, opencode or one of `targets`."""


class Limit(ConfigModel):
    usd: PositiveFloat | None = None
    """US dollars."""
    tokens: PositiveInt | None = None
    """Tokens, which also bound a model with no known price."""


class JobLimit(Limit):
    minutes: PositiveFloat | None = None
    """Running time."""


class Budget(ConfigModel):
    """Each limit can only lower the operator's ceiling."""

    job: JobLimit = JobLimit()
    """For one role's turn."""
    merge_request: Limit = Limit()
    """For all jobs of one merge request."""
    spec: Limit = Limit()
    """For a spec and everything split from it."""
    day: Limit = Limit()
    """For the project in one day."""


class SandboxConfig(ConfigModel):
    image: NonBlankText | None = None
    """The image, where the sandbox is a container or a pod."""
    memory_mb: PositiveInt | None = None
    """The memory limit, within the operator's."""
    timeout_minutes: PositiveFloat = 30
    """The time limit of `setup`, and of `test`."""


class Service(ConfigModel):
    """A process that runs in the background of the sandbox while commands do."""

    command: NonBlankText
    """A shell command that keeps running."""
    ready: NonBlankText | None = None
    """A shell command, tried until it exits 0."""


class CommandTarget(ConfigModel):
    command: Argv
    """The program and its arguments, in which {prompt}, {model} and {effort} are filled in."""


class FlueTarget(ConfigModel):
    flue: RepositoryPath
    """The path of a Flue agent module in the repository."""


class Hours(ConfigModel):
    start: TimeOfDay
    """When the window opens, as HH:MM."""
    end: TimeOfDay
    """When it closes. A time that is not after `start` is on the next day."""
    timezone: TimeZone = "UTC"
    """An IANA time zone."""
    days: Annotated[list[Weekday], Field(min_length=1)] | None = None
    """The days on which a window opens. Every day if left out."""
    mentions_wait: bool = False
    """Whether a user's mention waits for the window too."""

    @field_validator("start")
    @classmethod
    def _validate_start(cls, start: str) -> str:
        if start == "24:00":
            raise ValueError('a window that opens at midnight starts at "00:00"')
        return start


class Modes(ConfigModel):
    plan: bool = False
    """Write plans for proposed tasks when no task is ready."""
    idle: bool = False
    """Look for work to propose when nothing is queued."""
    max_proposals: PositiveInt = 3
    """How many proposals may be open at once."""
    promote: list[Risk] = []
    """The risks whose proposals start without a user."""


class Healing(ConfigModel):
    enabled: bool = True
    """Triage a broken default branch."""
    kinds: list[Identifier] = ["lint-fix", "type-fix", "localized-test-fix"]
    """The kinds of failure that get a fix task. Any other gets an issue."""
    max_files: PositiveInt = 5
    """How many files a fix may change."""
    max_lines: PositiveInt = 100
    """How many lines a fix may change."""


class Schedule(ConfigModel):
    id: Identifier
    """Unique among the schedules."""
    cron: CronExpression
    """Five fields: minute, hour, day, month, weekday."""
    timezone: TimeZone = "UTC"
    """An IANA time zone."""
    title: Annotated[NonBlankText, Field(max_length=200)]
    """The title of the task that each tick proposes."""
    prompt: NonBlankText
    """The task's text."""
    flow: Identifier | None = None
    """The flow that the task's author runs."""
    risk: Risk = "medium"
    """The task's risk, which `modes.promote` looks at."""


class Watch(ConfigModel):
    id: Identifier
    """Unique among the watches."""
    command: Argv
    """The program that prints events, and its arguments."""
    interval_seconds: PositiveInt = 300
    """The time between polls."""
    flow: Identifier
    """The flow that each new event starts."""


class ProjectTool(ConfigModel):
    description: NonBlankText
    """What agents are told that it does."""
    command: Argv
    """The program and its arguments."""
    input: JsonSchema = {"type": "object"}
    """A JSON Schema for its input."""
    output: JsonSchema = {}
    """A JSON Schema for its output."""
    writes: bool = False
    """It changes something outside the sandbox, so an interrupted run waits for a user."""
    timeout_seconds: PositiveInt = 300
    """The time limit of one run."""


Target = Annotated[
    Annotated[CommandTarget, Tag("CommandTarget")] | Annotated[FlueTarget, Tag("FlueTarget")],
    build_discriminator("{ command: [program, …] } or { flue: path }", command="CommandTarget", flue="FlueTarget"),
]
Commands = Annotated[
    Annotated[NonBlankText, Tag("str")]
    | Annotated[dict[RepositoryPath, NonBlankText], Field(min_length=1), Tag("dict")],
    build_discriminator('a shell command, or one per directory as { "directory": "command" }'),
]


class Config(ConfigModel):
    model: ModelName | None = None
    """The model of every role, as provider/model."""
    agents: dict[Identifier, AgentChoice] = {}
    """A model, effort or target for single roles."""
    targets: dict[Identifier, Target] = {}
    """The project's own agent programs."""
    setup: Commands | None = None
    """A shell command that installs dependencies, or one per directory."""
    test: Commands | None = None
    """A shell command that must pass before code moves on, or one per directory, or "pipeline" for the project's CI."""
    test_dependencies: dict[RepositoryPath, list[RepositoryPath]] = Field({}, max_length=500)
    """For a directory of `test`, the other paths that its tests depend on. A directory left out is always tested."""
    junit: RepositoryPath | None = None
    """A glob for the JUnit XML reports that `test` writes."""
    env: dict[EnvironmentVariableName, str] = {}
    """Environment variables in the sandbox. Agents can read them, so they are no place for a secret."""
    services: dict[Identifier, Service] = {}
    """Processes that the tests need, such as a database."""
    sandbox: SandboxConfig = SandboxConfig()
    """The sandbox's image and limits."""
    cycle_limit: PositiveInt = 5
    """How many times a merge request may enter review or testing before it is blocked."""
    approve_plans: bool = False
    """A task leaves planning only once a user adds design::approved."""
    repair_limit: int = Field(2, ge=0)
    """How often a failed pipeline or a conflict is repaired on one merge request."""
    train: list[Kind] = []
    """The kinds that merge by themselves once approved."""
    budget: Budget = Budget()
    """Limits on spending. Each can only lower the operator's ceiling."""
    protected_paths: list[NonBlankText] = []
    """Further paths that agents may not change, as gitignore patterns."""
    allow_changes: list[Literal["config", "instructions", "notes", "ci"]] = []
    """Which of the paths protected by default agents may change after all."""
    branch_prefix: BranchPrefix = "kit/"
    """What the names of agents' branches start with."""
    split_limit: PositiveInt = 12
    """How many merge requests one split may open."""
    docs: Literal["merge", "daily", "off"] = "merge"
    """When the documenter looks at what was merged."""
    notes: Literal["live", "merge", "off"] = "live"
    """When comments are copied to notes.md."""
    parallel_jobs: PositiveInt | None = None
    """How many of the project's jobs may run at once."""
    hours: Hours | None = None
    """When jobs may start. At any time if left out."""
    modes: Modes = Modes()
    """What agents do when no task is ready."""
    healing: Healing = Healing()
    """What happens when the default branch breaks."""
    schedules: list[Schedule] = Field([], max_length=100)
    """Tasks that are proposed at set times."""
    watches: list[Watch] = Field([], max_length=100)
    """Commands that are polled for events."""
    tools: dict[Identifier, ProjectTool] = Field({}, max_length=100)
    """Programs that stages and agents can call."""

    @field_validator("protected_paths")
    @classmethod
    def _validate_protected_paths(cls, patterns: list[str]) -> list[str]:
        if patterns:
            try:
                GitIgnoreSpec.from_lines(patterns)
            except (ValueError, re.error) as error:
                raise ValueError(f"should be gitignore patterns: {quote_value(error)}") from None
        return patterns
