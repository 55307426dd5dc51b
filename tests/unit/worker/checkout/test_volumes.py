"""Selection of volumes for garbage collection."""

from datetime import UTC, datetime, timedelta

from kit_worker.checkout import CheckoutSettings
from kit_worker.checkout.volumes import select_garbage_volumes

NOW = datetime(2030, 1, 10, tzinfo=UTC)


def build_prepared_name(project_id, age_days):
    return f"p-{project_id}-{'a' * 16}-{int((NOW - timedelta(days=age_days)).timestamp()):08x}"


SUPERSEDED_NAME = build_prepared_name(1, age_days=2)
CURRENT_NAME = build_prepared_name(1, age_days=1)
EXPIRED_NAME = build_prepared_name(2, age_days=8)
IDLE_HOURS = {SUPERSEDED_NAME: 1, CURRENT_NAME: 1, EXPIRED_NAME: 1, "l-1-a": 100}
IDLE_HOURS |= {"t-1-a": 13, "t-1-b": 1, "draft-old": 13, "draft-new": 0}
LAST_USE_TIMES = {name: NOW - timedelta(hours=hours) for name, hours in IDLE_HOURS.items()}


def test_orphaned_and_outdated_prepared_volumes_are_garbage():
    garbage = select_garbage_volumes(LAST_USE_TIMES, NOW, (), CheckoutSettings())
    assert set(garbage) == {SUPERSEDED_NAME, EXPIRED_NAME, "t-1-a", "draft-old"}


def test_count_limit_does_not_apply_to_recent_temporary_volumes():
    garbage = select_garbage_volumes(LAST_USE_TIMES, NOW, (), CheckoutSettings(checkout_keep_count=1))
    assert LAST_USE_TIMES.keys() - garbage == {"t-1-b", "draft-new"}
