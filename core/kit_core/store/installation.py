"""The installation's identity: its random id, and the GitLab accounts that it has used."""

import secrets

from kit_core.store.db import Connection
from kit_core.store.key_value import INSTALLATION_SCOPE, get_value, put_value
from kit_core.store.keys import FORMER_ACCOUNT_IDS_KEY, INSTALLATION_ID_KEY, OWN_ACCOUNT_IDS_KEY
from kit_core.store.lanes import lock_projects


async def get_installation_id(conn: Connection) -> str:
    """Return this database's random id, which the first caller generates."""
    while (installation_id := await get_value(conn, INSTALLATION_SCOPE, INSTALLATION_ID_KEY)) is None:
        await put_value(conn, INSTALLATION_SCOPE, INSTALLATION_ID_KEY, secrets.token_hex(8), should_overwrite=False)
    return installation_id


async def register_account(conn: Connection, user_id: int) -> frozenset[int]:
    """Record `user_id` as the account that workers use. Returns the ids of all earlier ones."""
    await lock_projects(conn, [INSTALLATION_SCOPE])  # workers with different tokens can start at once
    known_ids = {
        account_id
        for key in (OWN_ACCOUNT_IDS_KEY, FORMER_ACCOUNT_IDS_KEY)
        for account_id in await get_value(conn, INSTALLATION_SCOPE, key) or ()
    }
    former_ids = frozenset(known_ids - {user_id})
    await put_value(conn, INSTALLATION_SCOPE, OWN_ACCOUNT_IDS_KEY, [user_id])
    await put_value(conn, INSTALLATION_SCOPE, FORMER_ACCOUNT_IDS_KEY, sorted(former_ids))
    return former_ids
