"""Implements `kit try FILE` and `kit try --check`.

Input is validated before the first model request. After that, commits are kept however the run ends.
"""

import asyncio
import json
import signal
import sys
import tempfile
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console

from kit_console.local_run import branch, report
from kit_console.local_run.repository import (
    LocalRepository,
    find_git_root,
    get_local_data_directory,
    load_local_repository,
    run_local_git,
)
from kit_console.local_run.state import LocalRunState
from kit_console.local_run.task_runner import LocalTaskRunner, get_local_flow
from kit_console.local_run.working_tree_check import WorkingTreeCheckResult, check_working_tree
from kit_console.terminal.progress import ProgressTerminal, build_terminal_markdown, strip_control_characters
from kit_core import clock
from kit_core.domain.config import AgentChoice
from kit_core.domain.diagnostics import format_unknown_name
from kit_core.domain.status import Kind, Status, get_responsible_role
from kit_core.domain.work_item import WorkItem
from kit_core.errors import KitError
from kit_core.formats.files import MAX_FILE_BYTES
from kit_core.formats.loader import load_task_file
from kit_core.messages.notes import format_failure
from kit_core.policy.commits import protect_file
from kit_core.policy.flow_execution import list_leaf_stages
from kit_core.policy.model_selection import choose_agent
from kit_core.settings import load_settings
from kit_core.text.markdown import join_paragraphs
from kit_core.text.redaction import redact_json, redact_secrets
from kit_worker.agent.settings import AgentSettings
lazy from kit_worker.agent.providers import ProviderCredentialError, load_model

_INTERRUPTED_EXIT_CODE = 130


def run_try_check_command(repo: Path, *, should_print_json: bool) -> int:
    """Check the working tree of the repository that contains `repo`, and return the exit code."""

    async def run_check() -> WorkingTreeCheckResult:
        source, terminal = await load_local_repository(repo, should_include_working_tree=True), ProgressTerminal()
        terminal.print_progress("kit", f"Checking the working tree of {source.root} in a sandbox.")
        return await check_working_tree(source, terminal)

    result = asyncio.run(_run_until_signal(run_check()))
    if result is None:
        return _INTERRUPTED_EXIT_CODE
    if should_print_json:
        print(json.dumps(asdict(result)))
    else:
        print(strip_control_characters(join_paragraphs(result.failure, result.summary)))
    return 0 if result.passed or result.skipped else 1


def run_try_command(
    file: Path, repo: Path | None, *, model: str | None, flow: str | None, should_print_json: bool
) -> int:
    """Run the task in `file` and return the exit code.

    `repo` defaults to the repository that contains `file`, or else the current directory.
    """
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise KitError(f"Cannot read {file}: {error.strerror}.") from None
    if repo is None:
        with suppress(KitError):
            repo = find_git_root(file)

    async def load_and_run_task() -> int:
        source = await load_local_repository(repo or Path(), should_include_working_tree=False)
        item = _apply_options(load_task_file(file.as_posix(), data, source.definitions), source, model, flow)
        return await _run_task(_protect_task_file(source, file), item, should_print_json=should_print_json)

    return asyncio.run(load_and_run_task())


def _protect_task_file(source: LocalRepository, file: Path) -> LocalRepository:
    """Return `source` with `file` protected from agents, if the file or its symlink target is in the repository."""
    config, root = source.definitions.config, source.root.resolve()
    for path in dict.fromkeys([file.parent.resolve() / file.name, file.resolve()]):
        if path.is_relative_to(root):
            config = protect_file(config, path.relative_to(root).as_posix())
    return replace(source, definitions=source.definitions.model_copy(update={"config": config}))


def _apply_options(item: WorkItem, source: LocalRepository, model: str | None, flow: str | None) -> WorkItem:
    """Return `item` with the values of `--model` and `--flow`. Raise KitError if one is invalid."""
    try:
        model = AgentChoice(model=model).model
    except ValidationError as error:
        raise KitError(f"--model: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    if flow is not None and (flow := flow.lower()) not in source.definitions.flows:
        raise KitError(format_unknown_name("flow", flow, source.definitions.flows))
    return replace(item, model=model or item.model, flow=flow or item.flow)


def _get_local_message(error: KitError) -> str:
    return error.local_message if isinstance(error, ProviderCredentialError) else str(error)


async def _load_stage_models(source: LocalRepository, state: LocalRunState) -> list[str]:
    """Load the model of every agent stage, and return the distinct names.

    This reports a missing key for a later stage before the earlier stages incur any cost.
    """
    config, default_model = source.definitions.config, load_settings(AgentSettings).model
    stage_models = (
        choose_agent(config, stage.role or role, default=default_model, stage=stage, item=state.item.agent_choice).model
        for role in filter(None, (get_responsible_role(Kind.TASK, status) for status in Status))
        for top_level_stage in get_local_flow(role, state, source).stages
        for stage in list_leaf_stages(top_level_stage)
        if stage.action == "agent"
    )
    models = list(dict.fromkeys(filter(None, stage_models)))
    try:
        for model in models:
            await load_model(model)
    except KitError as error:
        raise KitError(f"{_get_local_message(error)} --model chooses another.") from None
    return models


async def _run_task(source: LocalRepository, item: WorkItem, *, should_print_json: bool) -> int:
    """Run `item`, create a branch with its commits, write the report, and return the exit code."""
    terminal = ProgressTerminal()
    preferred_branch = source.definitions.config.branch_prefix + item.id
    state = LocalRunState(item, branch.find_unused_branch_name(source, preferred_branch), source.head, source.head)
    _print_run_header(terminal, source, item, await _load_stage_models(source, state))
    output_directory = _create_output_directory()
    evidence_path, transcript_path = output_directory / "evidence.md", output_directory / "transcript.jsonl"
    run_error: KitError | None = None
    try:
        with transcript_path.open("w", encoding="utf-8") as transcript:
            await _run_until_signal(LocalTaskRunner(source, state, terminal, transcript).run_task())
    except KitError as error:
        run_error = KitError(redact_secrets(_get_local_message(error), source.secrets))
        state.block_task(format_failure(str(run_error)))
    finally:
        has_commits = state.head != state.base
        result_branch = branch.create_result_branch(source, preferred_branch, state.head) if has_commits else None

    result = "stopped" if state.label_state.role else str(state.label_state.status)
    commits = await source.repo.list_commits(state.base, state.head)
    evidence = report.render_run_report(state, source.definitions.config, result, result_branch, commits)
    evidence = redact_secrets(evidence, source.secrets)
    evidence_path.write_text(evidence + "\n", encoding="utf-8")
    if should_print_json:
        data = redact_json(report.build_run_report_data(state, result, result_branch, commits), source.secrets)
        print(json.dumps(data | {"evidence": str(evidence_path), "transcript": str(transcript_path)}))
    elif result_branch or not run_error:
        if sys.stdout.isatty():
            Console().print(build_terminal_markdown(evidence))
        else:
            print(strip_control_characters(evidence))
        print(f"\nThe evidence and the transcript are in {output_directory}", file=sys.stderr)
    if run_error:
        raise run_error
    return {"approved": 0, "stopped": _INTERRUPTED_EXIT_CODE}.get(result, 1)


def _print_run_header(terminal: ProgressTerminal, source: LocalRepository, item: WorkItem, models: list[str]) -> None:
    header = f"“{item.title}” on {source.head[:8]} of {source.root}, with {', '.join(models)}"
    terminal.print_progress("kit", header, "bold")
    if run_local_git(source.root, "status", "--porcelain", "--untracked-files=no", "--", ":!.slopkit"):
        terminal.print_progress("kit", "Your uncommitted changes are left out: the work starts from HEAD.", "yellow")
    if item.blocked_by:
        terminal.print_progress("kit", f"A local run ignores `blocked_by`: {', '.join(item.blocked_by)}.", "yellow")


def _create_output_directory() -> Path:
    runs_directory = get_local_data_directory() / "runs"
    runs_directory.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{clock.get_current_time():%Y%m%d-%H%M%S}-", dir=runs_directory))


async def _run_until_signal[T](coroutine: Coroutine[None, None, T]) -> T | None:
    """Return the result of `coroutine`, or None if a signal cancelled it. A second signal cancels its cleanup."""
    task, event_loop = asyncio.create_task(coroutine), asyncio.get_running_loop()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # nohup ignores SIGHUP
            event_loop.add_signal_handler(signal_number, task.cancel)
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()
