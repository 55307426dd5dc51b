"""Inspects the project's test configuration."""

from kit_core.domain.config import Config
from kit_core.policy.validity import compute_check_basis


def compute_config_digest(config: Config) -> str:
    """Return a digest of the settings that the results of `test` and of proofs depend on."""
    return compute_check_basis(config, {})  # a run keeps its flow, so flows cannot invalidate its steps


def get_missing_test_reason(config: Config) -> str | None:
    """Return a clause that says why the worker has no test command to run, or None if it has one."""
    if config.test == "pipeline":
        return "no test ran, since `test` is the project's pipeline"
    return "no test ran, since the project has no `test` command" if config.test is None else None
