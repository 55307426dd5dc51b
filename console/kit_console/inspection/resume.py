"""Checks and applies the options of `kit resume`.

Before a job resumes, the user must confirm the restart of a stage whose progress is lost, and state whether an
interrupted tool call took effect.
"""

import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit_core.clock import get_current_time
from kit_core.domain.jobs import JobScope
from kit_core.domain.status import AUTHOR_ROLES
from kit_core.errors import KitError
from kit_core.operations.flow_runs import MAX_VALUE_LENGTH, resolve_uncertain_effect
from kit_core.settings import PathSettings, load_settings
from kit_core.store.db import Connection
from kit_core.store.interrupted_effects import mark_interrupted_tools_uncertain
from kit_core.views.interruptions import (
    InterruptedStage,
    UncertainEffect,
    list_interrupted_stages,
    list_uncertain_effects,
)

# These modules are slow to import, and are needed only for a stage that was interrupted on this host.
lazy from kit_worker.checkout.volumes import get_lane_volume_name
lazy from kit_worker.sandbox.backends.factory import create_sandbox_backend
lazy from kit_worker.sandbox.settings import SandboxSettings

_MAX_REPORTED_LOSS_COUNT = 5


@dataclass(frozen=True, slots=True)
class ResumeOptions:
    should_restart: bool = False  # --restart: restart a stage whose progress is lost
    should_run_again: bool = False  # --run-again: the uncertain effect did not happen
    output_path: Path | None = None  # --output: the uncertain effect happened, with this output
    effect_key: str | None = None  # --effect: selects one of several uncertain effects

    @property
    def has_effect_decision(self) -> bool:
        return self.should_run_again or self.output_path is not None


async def apply_resume_options(
    conn: Connection, scope: JobScope, options: ResumeOptions, actor: str, *, is_single_target: bool
) -> list[str]:
    """Apply `options` to the jobs in `scope`, and return the messages for the user.

    Raises KitError if a required option is missing. Unless `is_single_target`, an uncertain effect is only reported,
    so that it blocks no job but its own. No option is required for a job that another pause keeps paused.
    """
    losses = await _describe_lost_progress(conn, scope)
    if losses and not options.should_restart:
        raise KitError(
            f"{'; '.join(losses[:_MAX_REPORTED_LOSS_COUNT])}. Nothing was resumed. Add --restart to start that stage "
            "again (earlier stages and their commits are kept), or use `kit cancel`"
        )
    messages = [f"{loss[0].upper()}{loss[1:]}, so that stage starts again." for loss in losses]

    await mark_interrupted_tools_uncertain(conn, scope, should_include_other_pauses=options.has_effect_decision)
    effects = await list_uncertain_effects(conn, scope, should_include_other_pauses=options.has_effect_decision)
    effects = [effect for effect in effects if options.effect_key in (None, effect.step_key)]
    if options.has_effect_decision:
        return [*messages, await _resolve_effect(conn, effects, options.output_path, actor)]
    if effects and is_single_target:
        raise KitError(_format_decision_request(effects[0]))
    return messages + [f"{_format_decision_request(effect)}." for effect in effects]


def _format_decision_request(effect: UncertainEffect) -> str:
    command = f"kit resume {effect.job_id}"
    return (
        f"Job {effect.job_id} was interrupted in {effect.step_key}, which may have taken effect. Check, and then run "
        f"`{command} --run-again` if it did not, or `{command} --output FILE` if it did"
    )


async def _resolve_effect(
    conn: Connection, effects: Sequence[UncertainEffect], output_path: Path | None, actor: str
) -> str:
    """Record that the only one of `effects` happened if there is an `output_path`, and otherwise that it did not."""
    if not effects:
        raise KitError("No uncertain effect matches the reference and --effect")
    if len(effects) > 1:
        names = ", ".join(f"{effect.step_key} of job {effect.job_id}" for effect in effects)
        raise KitError(f"Several effects are uncertain. Specify one job and one --effect: {names}")
    [(job_id, step_key)] = effects
    output = read_json_file(output_path) if output_path else None
    message = await resolve_uncertain_effect(
        conn, actor, get_current_time(), job_id, step_key, has_happened=output_path is not None, output=output
    )
    return f"{message}."


def read_json_file(path: Path) -> Any:
    """Parse the file `path`. Raises KitError if it is unreadable, larger than `MAX_VALUE_LENGTH` or not JSON."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_VALUE_LENGTH + 1)
        if len(content) > MAX_VALUE_LENGTH:
            raise KitError(f"{path} is larger than {MAX_VALUE_LENGTH:,} bytes")
        return json.loads(content)
    except OSError as error:
        raise KitError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise KitError(f"{path} is not JSON: {error}") from None


async def _describe_lost_progress(conn: Connection, scope: JobScope) -> list[str]:
    """Return a clause for each interrupted stage in `scope` whose agent session or checkout no longer exists."""
    clauses = []
    for stage in await list_interrupted_stages(conn, scope):
        lost_parts = []
        if not stage.has_session:
            lost_parts.append("its agent's session")
        if await _is_checkout_missing(stage):
            lost_parts.append("its files")
        if lost_parts:
            clauses.append(f"job {stage.job_id} has lost {' and '.join(lost_parts)} in the stage {stage.name}")
    return clauses


async def _is_checkout_missing(stage: InterruptedStage) -> bool:
    """Return whether the volume of `stage` is known to be deleted.

    Only the worker's own host can check that. On any other host the result is False, and the worker detects the loss
    later and reports it to the agent.
    """
    data_directory = load_settings(PathSettings).data_dir
    is_same_hostname = (stage.worker or "").startswith(f"{socket.gethostname()}:")
    if stage.role not in AUTHOR_ROLES or not is_same_hostname or not (data_directory / "repositories").is_dir():
        return False
    backend = create_sandbox_backend(load_settings(SandboxSettings), data_directory)
    return get_lane_volume_name(stage.project_id, stage.lane) not in await backend.list_volumes()
