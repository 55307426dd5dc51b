"""Checks that sandboxes start, and that they contain git and the projects' agent programs."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

from kit_console.doctor.agent_requirements import RequiredProgram
from kit_console.doctor.results import (
    DoctorResult,
    build_failed_result,
    build_ok_result,
    build_skipped_result,
    build_warning_result,
)
from kit_core.errors import KitError
from kit_core.settings import PathSettings, load_settings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import WORKSPACE_DIRECTORY, Sandbox, SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.sandbox.settings import SandboxSettings

_COMMAND_TIMEOUT_SECONDS = 60
_FIX_BY_BACKEND = frozendict(
    bubblewrap="Install bubblewrap and allow unprivileged user namespaces, or set KIT_SANDBOX=container.",
    container="Install podman or docker, let this user run it, and check that it can pull KIT_SANDBOX_IMAGE.",
    kubernetes="Run this in a worker's pod, and check that its service account may create pods and volumes.",
)


async def check_sandboxes(programs: Sequence[RequiredProgram]) -> list[DoctorResult]:
    """Start a sandbox for the default image and for each image of `programs`, and search it for those programs."""
    try:
        settings = load_settings(SandboxSettings)
    except KitError:
        return [build_skipped_result("sandbox", "its settings are invalid")]
    results = []
    for image in dict.fromkeys([None, *(program.image for program in programs)]):
        results += await _check_image(settings, image, [program for program in programs if program.image == image])
    return results


async def _check_image(
    settings: SandboxSettings, image: str | None, programs: Sequence[RequiredProgram]
) -> list[DoctorResult]:
    check_name = f"sandbox {image}" if image else "sandbox"
    volume_name = f"doctor-{secrets.token_hex(6)}"
    results = []
    try:
        backend = create_sandbox_backend(settings, load_settings(PathSettings).data_dir)
        try:
            async with start_sandbox(backend, volume_name, SandboxSpec(image), settings) as sandbox:
                if await _has_executable(sandbox, "git"):
                    results.append(build_ok_result(check_name, f"{settings.sandbox} starts and runs commands"))
                    results += [await _check_program(sandbox, program) for program in programs]
                else:
                    fix = "Install git on this host, or in the image."
                    results.append(build_failed_result(check_name, "it has no git", fix))
        finally:
            with suppress(KitError, OSError):
                await backend.delete_volume(volume_name)
    except (KitError, OSError) as error:
        results.append(build_failed_result(check_name, error, _FIX_BY_BACKEND[settings.sandbox]))
    return results


async def _has_executable(sandbox: Sandbox, executable: str) -> bool:
    result = await sandbox.run_command(
        ["sh", "-c", 'command -v "$0"', executable],
        cwd=WORKSPACE_DIRECTORY,
        should_skip_prefix=True,
        timeout=_COMMAND_TIMEOUT_SECONDS,
    )
    return result.is_success


async def _check_program(sandbox: Sandbox, program: RequiredProgram) -> DoctorResult:
    check_name = f"{program.project_path}: target {program.target}"
    if await _has_executable(sandbox, program.executable):
        return build_ok_result(check_name, f"{program.executable} is in the sandbox")
    detail = f"{program.executable} is not in the sandbox"
    fix = "Install it in the project's `setup` or in the image, or add its directory to KIT_SANDBOX_MOUNTS."
    if program.has_setup_command:
        return build_warning_result(check_name, f"{detail}, unless `setup` installs it", fix)
    return build_failed_result(check_name, detail, fix)
