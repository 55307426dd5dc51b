"""The models of a flow file: the stages that a role runs in one turn. Built-in and project flows share this format.

The field docstrings are published in `schemas/flow.schema.json`. Regenerate it after editing one.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, Tag

from kit_core.domain.values import Argv, Effort, Identifier, JsonSchema, ModelName, NonBlankText, build_discriminator


class FlowModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Exec(FlowModel):
    exec: Argv
    """A program and its arguments, run in the sandbox without a shell. Exit code 0 passes."""


class BuiltinAction(FlowModel):
    builtin: Literal["test", "evidence"]
    """test: the project's `test` on a clean checkout. evidence: the tester's proofs on the base and on the head."""


class ToolAction(FlowModel):
    tool: Identifier
    """One of the `tools` in config.ts."""


class Parallel(FlowModel):
    parallel: list[Stage] = Field(min_length=2, max_length=8)
    """Stages that run side by side."""
    quorum: PositiveInt | None = None
    """How many of them must pass. All of them if left out."""


class BuiltinCheck(FlowModel):
    builtin: Literal["commits", "work-items", "verdict"]
    """commits: the work is committed. work-items: the files under .slopkit/ are valid. verdict: as the plain word."""


class ReturnTo(FlowModel):
    return_to: Identifier
    """This stage or an earlier one, which runs again and is told of the failure."""
    attempts: int = Field(1, ge=1, le=10)
    """How many times the flow may go back before it fails."""


Action = Annotated[
    Annotated[Literal["agent"], Tag("str")]
    | Annotated[Exec, Tag("Exec")]
    | Annotated[BuiltinAction, Tag("BuiltinAction")]
    | Annotated[ToolAction, Tag("ToolAction")]
    | Annotated[Parallel, Tag("Parallel")],
    build_discriminator(
        "agent, or have one of the keys exec, builtin, tool and parallel",
        exec="Exec",
        builtin="BuiltinAction",
        tool="ToolAction",
        parallel="Parallel",
    ),
]
ResultCheck = Annotated[
    Annotated[Literal["none", "verdict"], Tag("str")]
    | Annotated[Exec, Tag("Exec")]
    | Annotated[BuiltinCheck, Tag("BuiltinCheck")],
    build_discriminator(
        "none or verdict, or have one of the keys exec and builtin", exec="Exec", builtin="BuiltinCheck"
    ),
]
FailAction = Annotated[
    Annotated[Literal["fail", "continue"], Tag("str")] | Annotated[ReturnTo, Tag("ReturnTo")],
    build_discriminator("fail or continue, or have the key return_to", return_to="ReturnTo", attempts="ReturnTo"),
]


class Stage(FlowModel):
    name: Identifier
    """Unique in the flow."""
    action: Action
    """What the stage does."""
    result_check: ResultCheck = "none"
    """What judges the action. With none, a command is judged by its exit code."""
    fail_action: FailAction = "fail"
    """What follows a failure."""
    role: Identifier | None = None
    """The role that an agent stage plays. The job's own if left out."""
    prompt: NonBlankText | None = None
    """Instructions for an agent stage, in addition to its role's."""
    target: Identifier | None = None
    """The agent program of an agent stage."""
    model: ModelName | None = None
    """The model of an agent stage, as provider/model."""
    effort: Effort | None = None
    """How hard the model of an agent stage thinks."""
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The stage's time limit in seconds."""


class Flow(FlowModel):
    description: str = ""
    """What the flow is for."""
    input: JsonSchema | None = None
    """A JSON Schema for the input of a run by hand or by a watch."""
    stages: list[Stage] = Field(min_length=1, max_length=50)
    """The stages, in the order that they run."""


Parallel.model_rebuild()
