"""Checks a worker's host: the settings, the git version and the data directory."""

import os
import re
import subprocess
import tempfile

from kit_acceptor.settings import AcceptorSettings
from kit_console.doctor.results import DoctorResult, build_failed_result, build_ok_result
from kit_console.project_setup.connection import ConnectSettings
from kit_core.errors import KitError
from kit_core.logs import LogSettings
from kit_core.settings import BudgetSettings, GitLabSettings, PathSettings, Settings, load_settings
from kit_core.store.retention import RetentionSettings
from kit_worker.agent.settings import AgentSettings
from kit_worker.checkout import CheckoutSettings
from kit_worker.jobs.dependencies import JobSettings
from kit_worker.runtime.settings import WorkerSettings
from kit_worker.sandbox.settings import SandboxSettings

_MIN_GIT_VERSION = (2, 38)  # for `git merge-tree --write-tree`
_SETTINGS_CLASSES: tuple[type[Settings], ...] = (
    *(GitLabSettings, PathSettings, ConnectSettings, WorkerSettings, JobSettings, BudgetSettings),
    *(AgentSettings, SandboxSettings, CheckoutSettings, RetentionSettings, LogSettings),
)
_WEBHOOK_VARIABLES = ("KIT_PUBLIC_URL", "KIT_WEBHOOK_SECRET", "KIT_WEBHOOK_SIGNING_TOKEN")


def check_settings() -> DoctorResult:
    """Validate the workers' settings, and also the acceptor's if any webhook variable is set."""
    settings_classes = list(_SETTINGS_CLASSES)
    if any(os.environ.get(name) for name in _WEBHOOK_VARIABLES):
        settings_classes.append(AcceptorSettings)
    errors = []
    for settings_class in settings_classes:
        try:
            load_settings(settings_class)
        except KitError as error:
            errors.append(str(error))
    if errors:
        fix = "Set these variables in the environment of every `kit` process."
        return build_failed_result("settings", "; ".join(errors), fix)
    return build_ok_result("settings", "every variable that is set is valid, and none is missing")


def check_git_version() -> DoctorResult:
    fix = f"Install git {_MIN_GIT_VERSION[0]}.{_MIN_GIT_VERSION[1]} or later, and put it first on PATH."
    try:
        version_text = subprocess.run(["git", "--version"], capture_output=True, text=True, timeout=30).stdout.strip()
    except OSError, subprocess.TimeoutExpired:
        return build_failed_result("git", "git cannot be run", fix)
    version = tuple(int(number) for number in re.findall(r"\d+", version_text)[:2])
    if version < _MIN_GIT_VERSION:
        return build_failed_result("git", f"{version_text or 'this git'} is too old", fix)
    return build_ok_result("git", version_text)


def check_data_directory() -> DoctorResult:
    """Check that KIT_DATA_DIR is writable or, if it does not exist yet, that its nearest existing parent is."""
    data_directory = load_settings(PathSettings).data_dir.absolute()
    try:
        existing_directory = next(path for path in (data_directory, *data_directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_directory).close()
    except OSError as error:
        fix = "Set KIT_DATA_DIR to a directory that this user can write."
        return build_failed_result("data directory", f"{data_directory} is not writable: {error.strerror}", fix)
    return build_ok_result("data directory", str(data_directory))
