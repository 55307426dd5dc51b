"""Shell completion of the REFERENCE argument."""

lazy import asyncio

from kit_core.errors import KitError
lazy from kit_console.database import open_database
lazy from kit_console.terminal.output import sanitize_completion_text
lazy from kit_core.views.completions import list_reference_completions

_QUERY_TIMEOUT_SECONDS = 3


def complete_references(incomplete: str) -> list[tuple[str, str]]:
    """Return the references that start with `incomplete`, each with a description.

    Returns an empty list if the database is unavailable, because an error would corrupt the user's command line.
    """
    try:
        return asyncio.run(asyncio.wait_for(_fetch_completions(incomplete), _QUERY_TIMEOUT_SECONDS))
    except KitError, TimeoutError:
        return []


async def _fetch_completions(prefix: str) -> list[tuple[str, str]]:
    async with open_database() as db, db.begin() as conn:
        completions = await list_reference_completions(conn, prefix)
    # Some shells evaluate the script that contains the descriptions, and any GitLab user can write a title.
    return [(reference, sanitize_completion_text(description)) for reference, description in completions]
