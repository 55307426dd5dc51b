"""Provisions a checkout: starts its sandbox with the project's environment, runs `setup` and starts the services."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from string import Template

from kit_core.domain.config import Config, Service
from kit_core.git import Repository
from kit_core.policy.commits import format_path_list
from kit_core.text.markdown import truncate_middle
from kit_worker.checkout.guest_git_client import CheckoutPosition, GuestGitClient, GuestSetupFailure, VolumeContents
from kit_worker.checkout.setup_plan import SetupPlan, SetupPlanCache, SetupStep, build_strict_script
from kit_worker.sandbox.interface import CHECKOUT_DIRECTORY, CommandResult, Sandbox, SandboxBackend, SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.sandbox.settings import SandboxSettings

type LogCallback = Callable[[str], Awaitable[None]]

# devenv must start in the directory of its files, so the prefix restores the command's working directory afterwards.
_RESTORE_CWD_SCRIPT = shlex.quote('cd "$0" && exec "$@"')
_DEVENV_COMMAND_PREFIX = (
    "sh",
    "-c",
    f'd=$PWD; cd {CHECKOUT_DIRECTORY} && exec devenv --quiet shell -- sh -c {_RESTORE_CWD_SCRIPT} "$d" "$@"',
    "sh",
)
_SERVICE_START_TIMEOUT_SECONDS = 120
_SERVICE_RUN_TIMEOUT_SECONDS = 30 * 24 * 3600  # effectively unlimited
_INITIAL_PROBE_DELAY_SECONDS = 0.02
_MAX_PROBE_DELAY_SECONDS = 0.5
_MAX_LOGGED_OUTPUT_LENGTH = 8000


@dataclass(frozen=True, slots=True)
class ProvisioningContext:
    """The project data and dependencies that all sandboxes of one job share."""

    id: int  # of the GitLab project
    path: str | None  # of the GitLab project; it selects the private registries that a sandbox may use
    repo: Repository
    default_sha: str
    config: Config
    log: LogCallback
    backend: SandboxBackend
    settings: SandboxSettings
    setup_plans: SetupPlanCache

    async def get_setup_plan(self, sha: str) -> SetupPlan:
        return await self.setup_plans.get_plan(self.repo, sha, self.config, has_devenv=await self.uses_devenv())

    async def get_setup_digests(self, sha: str) -> dict[str, str]:
        """Map the directory of each setup step of `sha` to its digest. Without steps, the tree is not listed."""
        if not self.config.setup and not await self.uses_devenv():
            return {}
        return (await self.get_setup_plan(sha)).digests

    async def uses_devenv(self) -> bool:
        """Return whether the default branch has a `devenv.nix`."""
        return await self.setup_plans.has_devenv(self.repo, self.default_sha)


@asynccontextmanager
async def start_project_sandbox(
    project: ProvisioningContext, volume_name: str, volume_contents: VolumeContents = "unknown"
) -> AsyncIterator[GuestGitClient]:
    """Start a sandbox on `volume_name` with the project's image, `env` and devenv shell, and yield its git client."""
    sandbox_config = project.config.sandbox
    spec = SandboxSpec(sandbox_config.image, sandbox_config.memory_mb, should_mount_nix=await project.uses_devenv())
    async with start_sandbox(project.backend, volume_name, spec, project.settings, project.path) as sandbox:
        guest_git = GuestGitClient(sandbox, project.repo, volume_contents)  # reads PATH before `env` can change it
        sandbox.env["GIT_LFS_SKIP_SMUDGE"] = "1"  # the sandbox cannot reach GitLab
        sandbox.env |= {name: Template(text).safe_substitute(sandbox.env) for name, text in project.config.env.items()}
        if await project.uses_devenv():
            if (await sandbox.run_command("command -v devenv", cwd="/")).is_success:
                sandbox.command_prefix = list(_DEVENV_COMMAND_PREFIX)
            else:
                await project.log(
                    "The project has a devenv.nix, but the sandbox has no devenv. Commands run without it."
                )
        yield guest_git


async def provision_checkout(
    project: ProvisioningContext, guest_git: GuestGitClient, position: CheckoutPosition, job_key: str | None
) -> tuple[bool, CommandResult | None]:
    """Restore the checkout to `position`, and run the setup steps whose inputs have changed.

    Returns whether the files of an earlier attempt of `job_key` were kept, and the result of `setup` if it ran.
    A `job_key` of None denotes a clean checkout, which must keep nothing that was built from another commit.
    """
    is_clean_checkout = job_key is None
    digests = await project.get_setup_digests(position.head)
    state = await guest_git.restore_checkout(position, job_key=job_key, should_resume=True, setup_digests=digests)
    if state.is_resumed:
        return True, _build_command_result(state.setup_failure) if state.setup_failure else None

    all_steps = (await project.get_setup_plan(position.head)).steps if digests else ()
    changed_steps = [step for step in all_steps if state.setup_digests.get(step.directory) != step.digest]
    should_rebuild = is_clean_checkout and state.setup_sha != position.head
    pending_steps = [step for step in all_steps if step in changed_steps or (step.is_build and should_rebuild)]
    if not pending_steps and state.setup_digests == digests:
        return False, None

    async def run_setup(steps: Sequence[SetupStep], *, should_clean: bool) -> CommandResult | None:
        completed_digests = {step.directory: step.digest for step in all_steps if step not in steps}
        await guest_git.begin_setup(completed_digests, should_clean=should_clean)
        if should_clean:
            await guest_git.restore_checkout(position)
        result = await _run_setup_steps(project, guest_git.sandbox, steps, completed_digests)
        failure = _build_setup_failure(result) if result and not result.is_success else None
        if reverted_paths := await guest_git.finish_setup(completed_digests, position.head, job_key, failure):
            await project.log(
                f"`setup` changed tracked files, which were reverted: {format_path_list(reverted_paths)}."
            )
        return result

    # With the old packages still installed, a commit that removes a required dependency would pass its checks.
    if not state.setup_digests or (is_clean_checkout and changed_steps):
        return False, await run_setup(all_steps, should_clean=state.has_setup_started)
    result = await run_setup(pending_steps, should_clean=False)
    if result and not result.is_success and not result.has_timed_out:
        await project.log("`setup` failed on top of its earlier output, so it runs again in a clean checkout.")
        result = await run_setup(all_steps, should_clean=True)
    return False, result


async def _run_setup_steps(
    project: ProvisioningContext, sandbox: Sandbox, steps: Sequence[SetupStep], completed_digests: dict[str, str]
) -> CommandResult | None:
    """Run `steps` until one fails, and add each successful one to `completed_digests`.

    Returns the last step's result with the total duration of all steps, or None if `steps` is empty.
    """
    combined_result = None
    total_seconds = 0.0
    timeout_seconds = project.config.sandbox.timeout_minutes * 60
    for step in steps:
        label = "`setup`" if step.directory == "." else f"`setup` in {step.directory}"
        await project.log(f"Running {label}: {step.command}")
        result = await sandbox.run_command(
            build_strict_script(step.command), cwd=f"{CHECKOUT_DIRECTORY}/{step.directory}", timeout=timeout_seconds
        )
        outcome = "finished" if result.is_success else f"failed with exit code {result.exit_code}"
        output = truncate_middle(result.output, _MAX_LOGGED_OUTPUT_LENGTH)
        await project.log(f"{label} {outcome} after {result.duration_seconds:.1f} s.\n{output}".rstrip())
        total_seconds += result.duration_seconds
        combined_result = replace(result, duration_seconds=total_seconds)
        if not result.is_success:
            break
        completed_digests[step.directory] = step.digest
    return combined_result


@asynccontextmanager
async def run_project_services(
    project: ProvisioningContext, sandbox: Sandbox, setup_result: CommandResult | None
) -> AsyncIterator[CommandResult | None]:
    """Run the project's services for the duration of the context, unless `setup_result` is a failure.

    Yields the result of the first service that did not become ready, or else `setup_result`.
    """
    has_setup_failed = setup_result is not None and not setup_result.is_success
    services: Mapping[str, Service] = {} if has_setup_failed else project.config.services
    timeout_seconds = min(_SERVICE_START_TIMEOUT_SECONDS, project.config.sandbox.timeout_minutes * 60)
    service_tasks: dict[str, asyncio.Task[CommandResult]] = {}
    try:
        for name, service in services.items():
            service_tasks[name] = asyncio.create_task(
                sandbox.run_command(
                    service.command, timeout=_SERVICE_RUN_TIMEOUT_SECONDS, max_output_bytes=_MAX_LOGGED_OUTPUT_LENGTH
                )
            )
        startup_result = setup_result
        for name, service in services.items():
            if failure := await _wait_until_ready(sandbox, service, service_tasks[name], timeout_seconds):
                startup_result = replace(failure, output=f"The service {name} did not start.\n{failure.output}")
                await project.log(startup_result.output)
                break
        yield startup_result
    finally:
        for task in service_tasks.values():
            task.cancel()
        await asyncio.gather(*service_tasks.values(), return_exceptions=True)


async def _wait_until_ready(
    sandbox: Sandbox, service: Service, service_task: asyncio.Task[CommandResult], timeout_seconds: float
) -> CommandResult | None:
    """Poll the readiness probe `service.ready` with exponential backoff.

    Returns None on success, else the result of `service_task` if it failed, or of the last probe after
    `timeout_seconds`.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout_seconds
    delay_seconds = _INITIAL_PROBE_DELAY_SECONDS
    while True:
        probe_result = await sandbox.run_command(
            service.ready or "true", timeout=timeout_seconds, max_output_bytes=_MAX_LOGGED_OUTPUT_LENGTH
        )
        # Exit code 0 means that the service daemonized, so only a nonzero code is a failure.
        if service_task.done() and not service_task.result().is_success:
            return service_task.result()
        if probe_result.is_success:
            return None
        if loop.time() > deadline:
            output = f"`{service.ready}` still failed after {timeout_seconds:g} seconds.\n{probe_result.output}"
            return replace(probe_result, output=output)
        await asyncio.sleep(delay_seconds)
        delay_seconds = min(2 * delay_seconds, _MAX_PROBE_DELAY_SECONDS)


def _build_setup_failure(result: CommandResult) -> GuestSetupFailure:
    output = truncate_middle(result.output, _MAX_LOGGED_OUTPUT_LENGTH)
    return GuestSetupFailure(exit_code=result.exit_code, output=output, timed_out=result.has_timed_out)


def _build_command_result(failure: GuestSetupFailure) -> CommandResult:
    return CommandResult(failure.exit_code, failure.output, has_timed_out=failure.timed_out)
