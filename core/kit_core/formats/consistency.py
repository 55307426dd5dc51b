"""Checks of a config or a flow that span several fields: every name is defined, and every stage can run."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from kit_core.domain.config import BUILTIN_TARGETS, Config, Schedule, Watch
from kit_core.domain.diagnostics import format_unknown_name, quote_value
from kit_core.domain.flow import BuiltinCheck, Exec, Flow, Parallel, ReturnTo, Stage, ToolAction
from kit_core.domain.values import normalize_directory
from kit_core.formats.syntax_tree import KeyPath
from kit_core.policy.flow_execution import TEST_GATE_STAGE

type Violations = Iterator[tuple[KeyPath, str]]  # The location and the message of each error.

_AGENT_STAGE_KEYS = ("role", "prompt", "target", "model", "effort")
_BUILTIN_TOOL_NAMES = {"read", "search", "edit", "write", "shell", "mr_set_status", "reply", "ask_human", "load_skill"}
_BUILTIN_TOOL_NAMES |= {"report_finding", "resolve_finding", "prove_criterion"}


class DefinedNames(NamedTuple):
    """The defined names of each category. None disables the check, as when the file that defines them is invalid."""

    role: Collection[str] | None = None
    flow: Collection[str] | None = None
    target: Collection[str] | None = None
    tool: Collection[str] | None = None

    @classmethod
    def from_config(cls, config: Config | None, roles: Collection[str], flows: Collection[str]) -> DefinedNames:
        if config is None:
            return cls(roles, flows)
        return cls(roles, flows, {*BUILTIN_TARGETS, *config.targets}, config.tools)

    def check_name(self, category: str, name: str | None, key_path: KeyPath) -> Violations:
        """Yield a violation at `key_path` if `name` is not defined in the field `category`."""
        known_names = getattr(self, category)
        if name is not None and known_names is not None and name not in known_names:
            yield key_path, format_unknown_name(category, name, known_names)


def check_config_consistency(config: Config, names: DefinedNames) -> Violations:
    """Yield the undefined, reserved and duplicate names in `config`."""
    for role, choice in config.agents.items():
        yield from names.check_name("role", role, ("agents", role))
        yield from names.check_name("target", choice.target, ("agents", role, "target"))
    for target in config.targets.keys() & BUILTIN_TARGETS:
        yield ("targets", target), "this is the name of a built-in target; choose another"
    for tool in config.tools.keys() & _BUILTIN_TOOL_NAMES:
        yield ("tools", tool), "agents already have a tool of this name; choose another"
    test_directories = list(map(normalize_directory, config.test)) if isinstance(config.test, dict) else []
    for directory in config.test_dependencies:
        if not test_directories:
            yield ("testDependencies", directory), 'this needs `test` in the form { "directory": "command" }'
        elif normalize_directory(directory) not in test_directories:
            yield ("testDependencies", directory), format_unknown_name("`test` directory", directory, test_directories)
    yield from _check_triggers("schedules", config.schedules, names)
    yield from _check_triggers("watches", config.watches, names)


def _check_triggers(config_key: str, triggers: Sequence[Schedule | Watch], names: DefinedNames) -> Violations:
    seen_ids: set[str] = set()
    for index, trigger in enumerate(triggers):
        if trigger.id in seen_ids:
            yield (config_key, index, "id"), f"{quote_value(trigger.id)} is used twice"
        seen_ids.add(trigger.id)
        yield from names.check_name("flow", trigger.flow, (config_key, index, "flow"))


def check_flow_consistency(flow: Flow, names: DefinedNames) -> Violations:
    """Yield the undefined names, invalid `return_to` targets and incompatible keys in the stages of `flow`."""
    seen_names: set[str] = set()
    stage_names = [stage.name for stage in flow.stages]
    for index, stage in enumerate(flow.stages):
        key_path: KeyPath = ("stages", index)
        yield from _check_stage(stage, key_path, names, seen_names)
        if isinstance(stage.fail_action, ReturnTo):
            target, target_path = stage.fail_action.return_to, (*key_path, "fail_action", "return_to")
            if target not in stage_names:
                yield target_path, format_unknown_name("stage", target, stage_names)
            elif stage_names.index(target) > index:
                message = f"{quote_value(target)} comes later; a stage can return only to itself or an earlier one"
                yield target_path, message
        if isinstance(stage.action, Parallel):
            if stage.result_check != "none":
                yield (*key_path, "result_check"), "parallel stages are evaluated by their own checks and the quorum"
            yield from _check_parallel_group(stage.action, (*key_path, "action"), names, seen_names)


def _check_parallel_group(group: Parallel, key_path: KeyPath, names: DefinedNames, seen_names: set[str]) -> Violations:
    if group.quorum and group.quorum > len(group.parallel):
        yield (*key_path, "quorum"), f"{group.quorum} can never be reached by {len(group.parallel)} stages"
    for index, stage in enumerate(group.parallel):
        stage_path = (*key_path, "parallel", index)
        yield from _check_stage(stage, stage_path, names, seen_names)
        if isinstance(stage.action, Parallel):
            yield (*stage_path, "action"), "parallel stages cannot be nested"
        if stage.fail_action != "fail":
            yield (*stage_path, "fail_action"), "set this on the enclosing stage, or set a quorum"


def _check_stage(stage: Stage, key_path: KeyPath, names: DefinedNames, seen_names: set[str]) -> Violations:
    """Yield the violations of `stage` itself, and add its name to `seen_names`."""
    if stage.name in seen_names:
        yield (*key_path, "name"), f"{quote_value(stage.name)} is used twice"
    seen_names.add(stage.name)
    if stage.name == TEST_GATE_STAGE:
        yield (*key_path, "name"), "this name is reserved for the test stage that the worker adds; choose another"
    if stage.action == "agent":
        yield from names.check_name("role", stage.role, (*key_path, "role"))
        yield from names.check_name("target", stage.target, (*key_path, "target"))
        return
    for key in _AGENT_STAGE_KEYS:
        if getattr(stage, key) is not None:
            yield (*key_path, key), "only a stage with action: agent can have this"
    if isinstance(stage.action, ToolAction):
        yield from names.check_name("tool", stage.action.tool, (*key_path, "action", "tool"))
    if stage.result_check in ("verdict", BuiltinCheck(builtin="verdict")):
        yield (*key_path, "result_check"), "only an agent gives a verdict; omit this to use the exit code"
    if isinstance(stage.action, Exec) and stage.result_check == stage.action:
        yield (*key_path, "result_check"), "this repeats the action; omit it to use the exit code"
