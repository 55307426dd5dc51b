"""Only one installation serves a project."""

import pytest

from kit_core.operations.ownership import OtherInstallationError, claim_project
from kit_core.store.db import Database


def test_second_installation_is_refused_until_takeover_which_stops_first(system, create_database):
    dependencies = system.installation.dependencies

    async def claim_with_database(database_url, *, should_take_over=False):
        db, project = Database(database_url), await dependencies.gitlab.find_project(system.project.id)
        try:
            await claim_project(db, dependencies.gitlab, project, should_take_over=should_take_over)
        finally:
            await db.close()

    with create_database() as second_database_url:
        with pytest.raises(OtherInstallationError, match="kit reindex group/project"):
            system.run_coroutine(claim_with_database(second_database_url))
        system.run_coroutine(claim_with_database(system.database_url))
        system.run_coroutine(claim_with_database(second_database_url, should_take_over=True))

    dependencies.invalidate_cache(system.project.id)
    merge_request = system.open_merge_request()
    merge_request.post_note("@kit-reviewer Is this safe?")
    system.drain_queue()
    assert system.list_turns() == []
    assert merge_request.bot_notes == []
    # The cause is deleted, so that a later `kit reindex` finds the mention unanswered.
    assert system.execute_sql("SELECT key FROM causes WHERE key LIKE 'note:%'") == []
