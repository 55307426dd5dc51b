"""Budgets, grants, provider pauses and transcripts in Postgres, as several workers share them."""

import asyncio
from datetime import timedelta

import pytest

from kit_core.domain.config import Budget
from kit_core.domain.usage import UsageTotal
from kit_core.errors import KitError, LeaseLostError, TransientError
from kit_core.policy.budget import parse_grant
from kit_core.settings import BudgetSettings
from kit_core.store import spend, transcript
from kit_worker.agent.interface import AgentSession, BudgetExceededError, ModelUsage
from kit_worker.agent.transcript import MAX_TRANSCRIPT_ENTRY_LENGTH
from kit_worker.jobs.transcript_writer import PostgresTranscriptWriter
from kit_worker.jobs.usage_limiter import PostgresUsageLimiter
from tests.support.job_queue import NOW, create_running_job, end_job, get_time_after, run_in_transaction

MODEL = "anthropic/claude-sonnet-4-6"
CEILINGS = BudgetSettings()


async def create_limiter(db, lane="!1", *, project=1, spec=None, budget=None, ceilings=CEILINGS, clock=lambda: NOW):
    job = await create_running_job(db, lane, project=project)
    await end_job(db, job)
    return PostgresUsageLimiter(db, job, clock, ceilings, Budget(**budget or {}), spec)


async def record_usage(limiter, usd=None, tokens=1):
    await limiter.record_usage("developer", MODEL, ModelUsage(tokens, 0, 0, usd))


async def get_budget_error(limiter):
    try:
        await limiter.check_limits(MODEL)
    except BudgetExceededError as error:
        return error
    return None


async def test_job_limit_error_names_usage_and_remedy(db):
    limiter = await create_limiter(db)
    await record_usage(limiter, 9.99, 1000)
    assert not await get_budget_error(limiter)
    await record_usage(limiter, 0.5, 234)
    error = await get_budget_error(limiter)
    assert (error.violation.scope, error.violation.until) == ("job", None)
    assert "budget of $10.00: it has spent $10.49 and 1,234 tokens. Comment `@kit grant`" in str(error)
    assert not await get_budget_error(await create_limiter(db))


async def test_project_budget_can_only_lower_a_ceiling(db):
    low, high = [await create_limiter(db, f"!{usd}", budget={"job": {"usd": usd, "minutes": usd}}) for usd in (1, 999)]
    await record_usage(low, 1)
    await record_usage(high, 10)
    assert "$1.00" in str(await get_budget_error(low))
    assert "budget of $10.00" in str(await get_budget_error(high))
    assert (low.get_remaining_seconds(), high.get_remaining_seconds()) == (60, 90 * 60)


async def test_lane_limit_applies_only_to_merge_requests(db):
    for lane in ("!1", "docs"):
        await record_usage(await create_limiter(db, lane), tokens=50_000_000)
    assert (await get_budget_error(await create_limiter(db, "!1"))).violation.scope == "merge_request"
    assert not await get_budget_error(await create_limiter(db, "docs"))
    assert not await get_budget_error(await create_limiter(db, "!1", project=2))


async def test_spec_limit_covers_all_descendants(db):
    budget = {"spec": {"usd": 5}}
    for lane in ("!1", "!2"):
        await record_usage(await create_limiter(db, lane, spec="shop"), 2.5)
    assert (
        await get_budget_error(await create_limiter(db, "!3", spec="shop", budget=budget))
    ).violation.scope == "spec"
    assert not await get_budget_error(await create_limiter(db, "!4", spec="other", budget=budget))


async def test_daily_limit_applies_before_admission_and_resets_at_midnight(db):
    await record_usage(await create_limiter(db, clock=lambda: get_time_after(3600)), 3)
    budget = Budget(day={"usd": 3})
    violation = await run_in_transaction(
        db, spend.find_limit_violation, 1, "!2", get_time_after(86_399), CEILINGS, budget
    )
    assert (violation.scope, violation.until) == ("project_day", NOW + timedelta(days=1))
    assert not await run_in_transaction(db, spend.find_limit_violation, 1, "!2", violation.until, CEILINGS, budget)
    assert not await run_in_transaction(db, spend.find_limit_violation, 2, "!2", NOW, CEILINGS, budget)


async def test_daily_limit_overrun_is_bounded_by_one_request_per_worker(db):
    ceilings = BudgetSettings(budget_installation_day_tokens=2000)
    limiters = [await create_limiter(db, project=project, ceilings=ceilings) for project in range(1, 6)]

    async def spend_until_stopped(limiter):
        while not (error := await get_budget_error(limiter)):
            await record_usage(limiter, tokens=100)
        return error.violation.scope

    assert set(await asyncio.gather(*map(spend_until_stopped, limiters))) == {"installation_day"}
    total = await run_in_transaction(db, spend.get_usage_total)
    assert 2000 <= total.tokens < 2000 + 5 * 100
    assert total.has_unpriced_tokens


async def test_grant_raises_only_its_lane_limit_by_its_amount(db):
    budget = {"day": {"usd": 20}}
    limiter, other_limiter = await create_limiter(db, budget=budget), await create_limiter(db, "!2", budget=budget)
    await record_usage(limiter, 31)
    for _ in range(2):
        grant = await run_in_transaction(db, spend.save_grant, 1, "!1", CEILINGS, "$4")
    assert (grant.usd, grant.tokens) == (4, 6_000_000)
    await record_usage(limiter, 3.9)
    assert not await get_budget_error(limiter)
    assert await get_budget_error(other_limiter)
    await record_usage(limiter, 0.2)
    assert (await get_budget_error(limiter)).violation.scope == "merge_request"


async def test_grant_bounds_unpriced_tokens_and_keeps_installation_limit(db):
    limiter = await create_limiter(db)
    await record_usage(limiter, tokens=15_000_000)
    await run_in_transaction(db, spend.save_grant, 1, "!1", CEILINGS, "$1")
    assert not await get_budget_error(limiter)
    await record_usage(limiter, tokens=1_500_000)
    assert await get_budget_error(limiter)
    await record_usage(await create_limiter(db, project=2), 300)
    await run_in_transaction(db, spend.save_grant, 1, "!1", CEILINGS)
    assert "KIT_BUDGET_INSTALLATION_DAY_USD" in str(await get_budget_error(limiter))


@pytest.mark.parametrize(
    ("amount", "usd"),
    [("", 2), ("$10", 10), (" 2.50 USD.", 2.5), ("30", 30), ("3M tokens", 2), ("1,500,000 tokens", 1)],
)
def test_grant_amount_is_parsed(amount, usd):
    assert parse_grant(amount, CEILINGS, Budget(job={"usd": 2})).usd == pytest.approx(usd)


@pytest.mark.parametrize("amount", ["lots", "$0", "-5", "nan", "1e9", "€5", "2,50", "$31", "51M tokens"])
def test_invalid_grant_amount_is_rejected(amount):
    with pytest.raises(KitError, match="grant"):
        parse_grant(amount, CEILINGS, Budget())


async def test_a_rate_limit_pauses_the_provider_for_every_worker(db):
    await (await create_limiter(db)).record_rate_limit(MODEL, 60)
    await (await create_limiter(db)).record_rate_limit(MODEL, 1)
    other_limiter = await create_limiter(db, project=2, clock=lambda: get_time_after(20))
    with pytest.raises(TransientError) as raised:
        await other_limiter.check_limits("anthropic/claude-haiku-4-5")
    assert raised.value.retry_after == 40
    await other_limiter.check_limits("openai/any")
    await (await create_limiter(db, clock=lambda: get_time_after(60))).check_limits(MODEL)


async def test_a_session_belongs_to_its_lane_and_outlives_its_job(db):
    async def create_writer(lane="!1", project=1):
        job = await create_running_job(db, lane, project=project)
        return job, PostgresTranscriptWriter(db, job, lambda: NOW, ["hunter2hunter2"])

    job, first = await create_writer()
    for data in (b"old", b"\0\xff hunter2hunter2"):
        await first.save_session("developer", AgentSession("builtin", "1", data))
    await end_job(db, job)
    assert await (await create_writer())[1].load_session("developer") == AgentSession(
        "builtin", "1", b"\0\xff [redacted]"
    )
    assert await (await create_writer("!2"))[1].load_session("developer") is None
    assert await (await create_writer(project=2))[1].load_session("developer") is None


async def test_the_transcript_keeps_any_output_but_no_secret(db):
    job = await create_running_job(db)
    writer = PostgresTranscriptWriter(db, job, lambda: NOW, ["hunter2hunter2"])
    await writer.write_entry("build", "output", "a\0\ud800 hunter2hunter2", {"k\0": ["hunter2hunter2", float("nan")]})
    await writer.write_entry("build", "output", "x" * 1_000_000)
    sanitized_entry, long_entry = await run_in_transaction(db, transcript.list_transcript_entries, job.id)
    assert (sanitized_entry.text, sanitized_entry.data) == ("a? [redacted]", {"k": ["[redacted]", "nan"]})
    assert len(long_entry.text) < MAX_TRANSCRIPT_ENTRY_LENGTH + 100
    assert await run_in_transaction(db, transcript.list_transcript_entries, job.id, after=sanitized_entry.id) == [
        long_entry
    ]


async def test_fenced_worker_writes_only_usage(db):
    job = await create_running_job(db)
    writer = PostgresTranscriptWriter(db, job, lambda: NOW, [])
    await end_job(db, job)
    with pytest.raises(LeaseLostError):
        await writer.save_session("developer", AgentSession("builtin", "1", b""))
    with pytest.raises(LeaseLostError):
        await writer.write_entry("build", "text", "late")
    await record_usage(PostgresUsageLimiter(db, job, lambda: NOW, CEILINGS, Budget()), 1.0, 5)
    assert await run_in_transaction(db, spend.get_usage_total, job_id=job.id) == UsageTotal(1.0, 5, False, 1)
