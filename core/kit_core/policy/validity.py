"""Digests of the inputs that a result depends on, besides the code. A result is void once its digest changes."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from kit_core.domain.config import Config
from kit_core.domain.flow import Flow
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.status import get_required_verdicts

_CHECK_CONFIG_KEYS = {"test", "test_dependencies", "setup", "junit", "env", "services"}


def compute_check_basis(config: Config, project_flows: Mapping[str, Flow]) -> str:
    """Return a digest of the configuration that determines the result of the project's `test`.

    `project_flows` excludes built-in flows, so that an upgrade of Kit Agency voids no result.
    """
    settings = config.model_dump(mode="json", include=_CHECK_CONFIG_KEYS, exclude_defaults=True)
    return _compute_digest(settings, config.sandbox.image, _dump_flows(project_flows, "check"))


def compute_verdict_basis(config: Config, project_flows: Mapping[str, Flow], criteria: Sequence[str]) -> str:
    """Return a digest of the test command, flows and acceptance criteria that the reviewer and the tester get."""
    test = config.model_dump(mode="json", include={"test"}, exclude_defaults=True)
    return _compute_digest(test, _dump_flows(project_flows, "review", "test"), criteria)


def build_patch_id(content_digest: str, head: str, verdict_basis: str | None) -> str:
    """Return a new identifier for the patch at `head`, or "" if the patch is empty."""
    return content_digest and f"{content_digest}-{_compute_digest(head, verdict_basis)[:8]}"


def get_content_digest(patch_id: str) -> str:
    return patch_id.partition("-")[0]


def _dump_flows(flows: Mapping[str, Flow], *names: str) -> dict[str, object]:
    return {name: flows[name].model_dump(mode="json", exclude_defaults=True) for name in names if name in flows}


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def is_approval_label_pending(labels: LabelState, state: MergeRequestState) -> bool:
    """Return whether the current status's role gives the last verdict, and has passed the current patch.

    The approval is written before `status::approved`. If the label write is being retried, the approval stays valid.
    """
    return labels.status is get_required_verdicts(labels.kind)[-1] and state.has_final_verdict(labels.kind)
