"""Treat the CI variables of existing projects as checked, and flag the events of internal notes."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# Revision 0001 did not record whether a bot's note or a repeated delivery was internal, so those are flagged too.
_FLAG_INTERNAL_EVENTS = """
    UPDATE events SET is_internal = true
    WHERE starts_with(summary, 'note ') AND reason ~ 'internal note|is a bot$|our own bot|was received before'
"""


def upgrade() -> None:
    op.execute("INSERT INTO marks (project_id, name, value) SELECT id, 'accepted_variables', '[]' FROM projects")
    op.add_column("events", sa.Column("is_internal", sa.Boolean(), server_default=sa.text("false"), nullable=False))
    op.execute(_FLAG_INTERNAL_EVENTS)
