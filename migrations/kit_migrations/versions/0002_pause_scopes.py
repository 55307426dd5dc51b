"""Record the scope of each pause.

Revision 0001 stored only that a job or a project is paused, so the scope is recovered from the event that recorded the
pause. A pause with no such event gets a narrow scope, which `kit resume --all` does not lift.
"""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0002"
down_revision = "0001"

# "Pause everything" set the flag of every project. It is still in force only if no project has run since.
_PAUSE_INSTALLATION = """
    INSERT INTO marks (project_id, name, value)
    SELECT 0, 'paused', 'true'
    WHERE NOT EXISTS (SELECT FROM projects WHERE NOT paused) AND 'Pause everything' = (
        SELECT summary FROM events
        WHERE source = 'person' AND project_id IS NULL AND summary IN ('Pause everything', 'Resume everything')
        ORDER BY id DESC LIMIT 1
    )
"""
_CLEAR_INHERITED_PROJECT_PAUSES = """
    UPDATE projects SET paused = false
    WHERE EXISTS (SELECT FROM marks WHERE project_id = 0 AND name = 'paused') AND 'Pause the project' IS DISTINCT FROM (
        SELECT summary FROM events
        WHERE source = 'person' AND lane IS NULL AND (project_id = projects.id OR project_id IS NULL)
            AND summary IN ('Pause the project', 'Resume the project', 'Resume everything')
        ORDER BY id DESC LIMIT 1
    )
"""
_SET_JOB_PAUSES = """
    UPDATE jobs SET pauses = jsonb_build_object(
        CASE
            WHEN starts_with(paused_job.summary, 'Pause job ') THEN 'job'
            WHEN paused_job.summary = 'Pause everything'
                AND EXISTS (SELECT FROM marks WHERE project_id = 0 AND name = 'paused') THEN 'installation'
            WHEN paused_job.summary IN ('Pause everything', 'Pause the project')
                AND EXISTS (SELECT FROM projects WHERE id = jobs.project_id AND paused) THEN 'project'
            WHEN lane ~ '^[!#][0-9]+$' THEN 'lane'
            ELSE 'job'
        END,
        reason
    )
    FROM (
        SELECT id, (
            SELECT summary FROM events
            WHERE (project_id, lane) = (job.project_id, job.lane) AND source = 'person'
                AND starts_with(summary, 'Pause ') AND job.id = ANY(events.jobs)
            ORDER BY id DESC LIMIT 1
        ) AS summary
        FROM jobs AS job WHERE state = 'paused' OR (state = 'running' AND stop = 'pause')
    ) paused_job
    WHERE jobs.id = paused_job.id
"""


def upgrade() -> None:
    op.add_column("jobs", sa.Column("pauses", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False))
    for statement in (_PAUSE_INSTALLATION, _CLEAR_INHERITED_PROJECT_PAUSES, _SET_JOB_PAUSES):
        op.execute(statement)
