"""Alembic's entry point. It runs on the connection that `kit_migrations.upgrade_database` opened."""

from alembic import context

from kit_core.store.schema import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
context.run_migrations()
