"""The conditions that a claimed job waits for, and their precedence."""

from datetime import UTC, datetime, timedelta

import pytest

from kit_core.domain.config import Hours
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.usage import LimitViolation
from kit_core.messages.reasons import format_reason
from kit_core.policy.admission import AdmissionInput, check_admission

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)
RECHECK_AT = NOW + timedelta(minutes=10)
MIDNIGHT = datetime(2030, 1, 2, tzinfo=UTC)
NIGHT_HOURS = Hours(start="22:00", end="06:00", timezone="Europe/Berlin")
JOB_VIOLATION = LimitViolation("job", Reason.from_text("Limit"))
DAILY_VIOLATION = LimitViolation("project_day", Reason.from_text("Limit"), MIDNIGHT)
CONDITIONS_BY_PRECEDENCE = [
    ("config_error", "Invalid", ReasonCode.INVALID_CONFIG),
    ("limit_violation", JOB_VIOLATION, ReasonCode.BUDGET),
    ("requires_variable_check", True, ReasonCode.VARIABLE_CHECK),
    ("closed_blockers", ["!1"], ReasonCode.CLOSED_BLOCKERS),
    ("open_blockers", ["!2"], ReasonCode.OPEN_BLOCKERS),
    ("hours", NIGHT_HOURS, ReasonCode.RUNNING_HOURS),
    ("awaited_ci_state", "running", ReasonCode.PIPELINE_RUNNING),
]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"awaited_ci_state": "passed"},
        {"hours": Hours(start="09:00", end="17:00")},
        {"hours": NIGHT_HOURS, "is_mention": True},
    ],
)
def test_job_is_admitted(fields):
    assert check_admission(AdmissionInput(NOW, **fields)) is None


@pytest.mark.parametrize(
    ("fields", "code", "until", "requires_human"),
    [
        ({"config_error": "Invalid"}, ReasonCode.INVALID_CONFIG, RECHECK_AT, True),
        ({"limit_violation": JOB_VIOLATION, "is_mention": True}, ReasonCode.BUDGET, None, True),
        ({"limit_violation": DAILY_VIOLATION}, ReasonCode.BUDGET, MIDNIGHT, False),
        ({"requires_variable_check": True}, ReasonCode.VARIABLE_CHECK, RECHECK_AT, True),
        ({"closed_blockers": ["!1"]}, ReasonCode.CLOSED_BLOCKERS, RECHECK_AT, True),
        ({"open_blockers": ["!1"]}, ReasonCode.OPEN_BLOCKERS, RECHECK_AT, False),
        ({"hours": NIGHT_HOURS}, ReasonCode.RUNNING_HOURS, NOW.replace(hour=21), False),
        (
            {"hours": Hours(start="22:00", end="06:00", mentions_wait=True), "is_mention": True},
            ReasonCode.RUNNING_HOURS,
            NOW.replace(hour=22),
            False,
        ),
        ({"awaited_ci_state": "none"}, ReasonCode.PIPELINE_RUNNING, RECHECK_AT, False),
        ({"awaited_ci_state": "failed"}, ReasonCode.PIPELINE_RUNNING, RECHECK_AT, False),
        ({"awaited_ci_state": "manual"}, ReasonCode.PIPELINE_MANUAL, RECHECK_AT, True),
    ],
)
def test_wait_has_its_deadline_and_attention_flag(fields, code, until, requires_human):
    wait = check_admission(AdmissionInput(NOW, **fields))
    assert wait.reason.code is code
    assert wait.until == until
    assert wait.requires_human is requires_human


@pytest.mark.parametrize("index", range(len(CONDITIONS_BY_PRECEDENCE)))
def test_first_unmet_condition_is_reported(index):
    fields = {name: value for name, value, _ in CONDITIONS_BY_PRECEDENCE[index:]}
    assert check_admission(AdmissionInput(NOW, **fields)).reason.code is CONDITIONS_BY_PRECEDENCE[index][2]


@pytest.mark.parametrize(("name", "value"), [condition[:2] for condition in CONDITIONS_BY_PRECEDENCE])
def test_started_job_waits_only_for_config_budget_and_variable_check(name, value):
    wait = check_admission(AdmissionInput(NOW, has_started=True, **{name: value}))
    assert (wait is not None) is (name in ("config_error", "limit_violation", "requires_variable_check"))


def test_config_wait_quotes_only_the_first_error():
    assert check_admission(AdmissionInput(NOW, config_error="First\nSecond")).reason.parameters == {"error": "First"}


def test_hours_wait_shows_the_local_time():
    reason = check_admission(AdmissionInput(NOW, hours=NIGHT_HOURS)).reason
    assert format_reason(reason).endswith("Tue 01 Jan 22:00 Europe/Berlin")
