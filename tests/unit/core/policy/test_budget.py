"""Budget limits and grants, with the operator's default ceilings."""

from dataclasses import astuple
from datetime import UTC, datetime

import pytest

from kit_core.domain.config import Budget
from kit_core.domain.reasons import ReasonCode
from kit_core.domain.usage import BudgetCeilings, UsageLimit, UsageTotal
from kit_core.errors import KitError
from kit_core.messages.reasons import format_reason
from kit_core.policy.budget import check_budgets, get_time_limit_minutes, get_usage_limit, parse_grant

NOW = datetime.fromisoformat("2030-01-02T01:00+05:00")  # still 1 January in UTC
MIDNIGHT = datetime(2030, 1, 2, tzinfo=UTC)
CEILINGS = BudgetCeilings()
EXCESSIVE_USAGE = UsageTotal(usd=1234)
SCOPES_BY_PRECEDENCE = ["spec", "merge_request", "job", "installation_day", "project_day"]


@pytest.mark.parametrize(
    ("scope", "budget", "expected"),
    [
        ("job", {}, UsageLimit(10, 15e6, 300)),
        ("job", {"job": {"usd": 1, "tokens": 10**9}}, UsageLimit(1, 15e6, 300)),
        ("merge_request", {"mergeRequest": {"usd": 999, "tokens": 5}}, UsageLimit(30, 5)),
        ("spec", {"spec": {"usd": 2}}, UsageLimit(2, 500e6)),
        ("project_day", {"day": {"usd": 2}}, UsageLimit(2, 150e6)),
        ("installation_day", {"day": {"usd": 2}}, UsageLimit(300, 450e6)),
    ],
)
def test_project_budget_only_lowers_the_ceiling(scope, budget, expected):
    assert get_usage_limit(scope, CEILINGS, Budget.model_validate(budget)) == expected


@pytest.mark.parametrize(("minutes", "expected"), [(None, 90), (5, 5), (500, 90)])
def test_project_time_limit_only_lowers_the_ceiling(minutes, expected):
    assert get_time_limit_minutes(CEILINGS, Budget(job={"minutes": minutes})) == expected


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (UsageTotal(usd=9.99, tokens=14_999_999, requests=299), None),
        (UsageTotal(usd=10), "$10.00"),
        (UsageTotal(tokens=15_000_000, has_unpriced_tokens=True), "15,000,000 tokens"),
        (UsageTotal(requests=300), "300 model requests"),
    ],
)
def test_reaching_any_measure_violates_the_limit(usage, expected):
    violation = check_budgets({"job": usage}, CEILINGS, Budget(), NOW)
    assert (violation and violation.reason.parameters["limit"]) == expected


@pytest.mark.parametrize(
    ("scope", "code", "until"),
    [
        ("spec", ReasonCode.USAGE_LIMIT, None),
        ("merge_request", ReasonCode.USAGE_LIMIT, None),
        ("job", ReasonCode.USAGE_LIMIT, None),
        ("installation_day", ReasonCode.INSTALLATION_DAILY_LIMIT, MIDNIGHT),
        ("project_day", ReasonCode.PROJECT_DAILY_LIMIT, MIDNIGHT),
    ],
)
def test_limit_that_needs_a_grant_precedes_one_that_resets(scope, code, until):
    exceeded_scopes = SCOPES_BY_PRECEDENCE[SCOPES_BY_PRECEDENCE.index(scope) :]
    violation = check_budgets(dict.fromkeys(reversed(exceeded_scopes), EXCESSIVE_USAGE), CEILINGS, Budget(), NOW)
    assert violation.scope == scope
    assert violation.reason.code is code
    assert violation.until == until


@pytest.mark.parametrize("scope", SCOPES_BY_PRECEDENCE)
def test_grant_overrides_every_limit_except_the_installation_limit(scope):
    violation = check_budgets({scope: EXCESSIVE_USAGE}, CEILINGS, Budget(), NOW, has_grant=True)
    assert (violation is not None) is (scope == "installation_day")


def test_installation_violation_names_its_setting_and_hides_the_usage():
    message = format_reason(check_budgets({"installation_day": EXCESSIVE_USAGE}, CEILINGS, Budget(), NOW).reason)
    assert "KIT_BUDGET_INSTALLATION_DAY_USD" in message
    assert "234" not in message


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        ("", (2, 15e6, 300)),
        ("$10", (10, 15e6, 300)),
        (" 2.5 USD. ", (2.5, 3.75e6, 75)),
        ("30 dollars", (30, 45e6, 900)),
        ("3M tokens", (2, 3e6, 60)),
        ("1,500k tokens", (1, 1.5e6, 30)),
        ("50M tokens", (100 / 3, 50e6, 1000)),
        ("$0.01", (0.01, 15_000, 1)),
    ],
)
def test_grant_scales_the_other_measures(amount, expected):
    assert astuple(parse_grant(amount, CEILINGS, Budget(job={"usd": 2})))[:3] == pytest.approx(expected)


@pytest.mark.parametrize("amount", ["0", "$0.00", "0 tokens", "-5", "nan", "inf", "1e9", "1,5", "5M", "$5 more"])
def test_malformed_or_zero_grant_is_rejected(amount):
    with pytest.raises(KitError, match="above zero"):
        parse_grant(amount, CEILINGS, Budget())


@pytest.mark.parametrize("amount", ["$30.01", "50,000,001 tokens"])
def test_grant_above_the_merge_request_ceiling_is_rejected(amount):
    with pytest.raises(KitError, match="One grant can be"):
        parse_grant(amount, CEILINGS, Budget())
