"""Checks before the first stage that a flow's models and programs are available, so that it does not fail halfway."""

from collections.abc import Iterator

from kit_core.domain.config import Config
from kit_core.domain.flow import Exec, Flow, ToolAction
from kit_core.policy.flow_execution import flatten_stages
from kit_core.policy.model_selection import choose_agent
from kit_worker.agent.interface import AgentError
from kit_worker.checkout import Checkout
from kit_worker.flows.stages.checks import is_mutating_stage
from kit_worker.verification.command_results import get_setup_failure
lazy from kit_worker.agent.providers import load_model

# Prints `missing:PROGRAM` for every argument that is not an executable.
_FIND_MISSING_PROGRAMS_SCRIPT = """
for program; do
  case $program in
    */*) test -f "$program" && test -x "$program" ;;
    *) command -v "$program" >/dev/null ;;
  esac || printf 'missing:%s\\n' "$program"
done
"""


def _iter_required_programs(flow: Flow, config: Config) -> Iterator[str]:
    """Yield the programs that the actions and result checks of `flow` run, except files that it may create first."""
    is_checkout_modified = False
    for stage in flatten_stages(flow):
        for action in (stage.action, stage.result_check):
            tool = config.tools.get(action.tool) if isinstance(action, ToolAction) else None
            tool_argv = tool.command if tool else None
            argv = action.exec if isinstance(action, Exec) else tool_argv
            if argv and not (is_checkout_modified and "/" in argv[0]):
                yield argv[0]
            is_checkout_modified |= is_mutating_stage(stage) and tool is None


async def list_model_problems(flow: Flow, config: Config, role: str, default_model: str | None) -> list[str]:
    """Return a message for every model of `flow` that cannot be loaded, for example because its key is not set."""
    model_names = {
        choose_agent(config, stage.role or role, default=default_model, stage=stage).model
        for stage in flatten_stages(flow)
        if stage.action == "agent"
    }
    problems = []
    for model_name in model_names:
        try:
            await load_model(model_name or "")
        except AgentError as error:
            problems.append(str(error))
    return sorted(problems)


async def list_program_problems(flow: Flow, config: Config, checkout: Checkout) -> list[str]:
    """Return a message for every program of `flow` that `checkout` lacks, with any failure of `setup`."""
    await checkout.wait_until_ready()
    programs = sorted(set(_iter_required_programs(flow, config)))
    argv = ["sh", "-c", _FIND_MISSING_PROGRAMS_SCRIPT, "sh", *programs]
    output_lines = (await checkout.sandbox.run_command(argv, timeout=60)).output.splitlines()
    problems = [
        f"The program {program} is missing from the sandbox, or is not executable."
        for program in programs
        if f"missing:{program}" in output_lines
    ]
    if problems and (setup_failure := get_setup_failure(checkout)):
        problems.append(setup_failure)
    return problems


def has_program_stages(flow: Flow, config: Config) -> bool:
    """Return True if `list_program_problems` has any program to check."""
    return any(_iter_required_programs(flow, config))
