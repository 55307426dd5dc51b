"""Which configuration changes void the verdicts, and which only repeat the tests."""

import pytest

from kit_core.domain.config import Config
from kit_core.domain.flow import Flow, Stage
from kit_core.policy.validity import build_patch_id, compute_check_basis, compute_verdict_basis, get_content_digest

FLOW = Flow(stages=[Stage(name="only", action="agent")])


@pytest.mark.parametrize(
    ("config_fields", "flow_names", "voids_verdicts", "voids_check"),
    [
        ({"test": "make"}, [], True, True),
        ({}, ["review"], True, False),
        ({}, ["test"], True, False),
        ({}, ["check"], False, True),
        ({"setup": "make"}, [], False, True),
        ({"env": {"A": "1"}}, [], False, True),
        ({"services": {"db": {"command": "postgres"}}}, [], False, True),
        ({"junit": "report.xml"}, [], False, True),
        ({"testDependencies": {"web": []}}, [], False, True),
        ({"sandbox": {"image": "debian"}}, [], False, True),
        ({"model": "openai/other", "cycleLimit": 9}, ["develop"], False, False),
    ],
)
def test_basis_depends_only_on_the_inputs_of_its_result(config_fields, flow_names, voids_verdicts, voids_check):
    config, flows = Config.model_validate(config_fields), dict.fromkeys(flow_names, FLOW)
    assert (compute_verdict_basis(config, flows, []) != compute_verdict_basis(Config(), {}, [])) is voids_verdicts
    assert (compute_check_basis(config, flows) != compute_check_basis(Config(), {})) is voids_check


def test_criteria_change_voids_verdicts():
    assert compute_verdict_basis(Config(), {}, ["Adds"]) != compute_verdict_basis(Config(), {}, ["Subtracts"])


def test_patch_id_is_unique_per_head_and_basis_and_contains_the_digest():
    patch_ids = {build_patch_id("digest", head, basis) for head in "ab" for basis in (None, "basis")}
    assert len(patch_ids) == 4
    assert set(map(get_content_digest, patch_ids)) == {"digest"}


def test_empty_patch_has_an_empty_id():
    assert build_patch_id("", "head", "basis") == ""
